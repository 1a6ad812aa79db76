"""`TensorBoardLogger`: event files in which each step stands once however often a run resumes."""

from __future__ import annotations

import functools
import html
import importlib.util
import io
import os
import re
import struct
import sys
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxtrain.errors import ConfigError
from jaxtrain.training.callbacks.callback import Logger
from jaxtrain.training.run_folder import sync

if TYPE_CHECKING:
    from jaxtrain.training.progress import Progress
    from jaxtrain.training.trainer import Trainer

_NAME = re.compile(r"events\.out\.tfevents\.(\d+)\..*")
_OWN_NAME = re.compile(r"events\.out\.tfevents\.\d+\.from-(\d+)(\.jaxtrain.*)")


class TensorBoardLogger(Logger):
    """Writes all that is logged: numbers, text and images.

    tensorboardX's own writer queues events, so a kill loses some from before the last checkpoint.
    This one writes its records at once, and a resume cuts the file back to the checkpoint.

    Args:
        log_dir: by default `tensorboard/` in the run folder.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None = None) -> None:
        self.log_dir = None if log_dir is None else Path(log_dir).absolute()
        self._sizes: dict[str, int] = {}
        self._file: Path | None = None
        # Loading a checkpoint replaces `trainer.progress`. Events wait until the files match it.
        self._matches: Progress | None = None
        self._waiting: list[tuple[Progress, int, list[dict[str, Any]]]] = []

    def _folder(self, trainer: Trainer) -> Path:
        folder = self.log_dir or (trainer.run_dir and trainer.run_dir / "tensorboard")
        if not folder:
            raise ConfigError("TensorBoardLogger needs a log_dir, or a Trainer with a run_dir.")
        return folder

    def on_after_trainer_initialized(self, trainer: Trainer) -> None:
        self._folder(trainer)

    def on_train_begin(self, trainer: Trainer) -> None:
        if trainer.is_main_process and self._matches is not trainer.progress:
            self._rewind(trainer)
            self._file, self._matches = None, trainer.progress

    def _rewind(self, trainer: Trainer) -> None:
        """Removes the events of the steps that this run is about to take again."""
        for path in self._folder(trainer).glob("events.out.tfevents.*"):
            name = _OWN_NAME.fullmatch(path.name)
            is_own = trainer.run_dir and name and name[2] == self._suffix(trainer)
            if path.name in self._sizes:
                os.truncate(path, min(self._sizes[path.name], path.stat().st_size))
            elif name and is_own and int(name[1]) >= trainer.step:
                path.unlink()

    def _suffix(self, trainer: Trainer) -> str:
        """Tells this run's files from others' in a `log_dir` that several runs share."""
        owner = zlib.crc32(os.fsencode(trainer.run_dir or ""))
        return f".jaxtrain-{owner:08x}" if self.log_dir else ".jaxtrain"

    def log(self, trainer: Trainer, values: Mapping[str, float]) -> None:
        self._write(trainer, [{"tag": key, "simple_value": value} for key, value in values.items()])

    def log_text(self, trainer: Trainer, tag: str, text: str) -> None:
        # TensorBoard reads text as Markdown, but leaves the inside of a <pre> alone.
        shown = f"<pre>{html.escape(text, quote=False)}</pre>".encode(errors="replace")
        tensor = {
            "dtype": "DT_STRING",
            "string_val": [shown],
            "tensor_shape": {"dim": [{"size": 1}]},
        }
        metadata = {"plugin_data": {"plugin_name": "text"}}
        # Text alone, such as the config, is not worth the slower start that a first write costs.
        values = [{"tag": tag, "tensor": tensor, "metadata": metadata}]
        self._write(trainer, values, at_once=self._file is not None)

    def log_image(self, trainer: Trainer, tag: str, image: np.ndarray) -> None:
        from PIL import Image

        png = io.BytesIO()
        Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image).save(png, "PNG")
        fields = {
            "height": len(image),
            "width": image.shape[1],
            "encoded_image_string": png.getvalue(),
        }
        self._write(trainer, [{"tag": tag, "image": fields}])

    def _write(self, trainer: Trainer, values: list[dict[str, Any]], at_once: bool = True) -> None:
        if trainer.is_main_process:
            self._waiting.append((trainer.progress, trainer.step, values))
        if at_once:
            self._flush(trainer)

    def _flush(self, trainer: Trainer) -> None:
        if self._matches is not trainer.progress:
            return
        events: list[dict[str, Any]] = [
            {"step": step, "summary": {"value": values}}
            for progress, step, values in self._waiting
            if progress is trainer.progress
        ]
        self._waiting = []
        if not events:
            return
        if self._file is None:
            self._file = self._new_file(trainer)
            events.insert(0, {"file_version": "brain.Event:2"})
        with self._file.open("ab") as file:
            file.write(b"".join(map(_record, events)))
            self._sizes[self._file.name] = file.tell()

    def _new_file(self, trainer: Trainer) -> Path:
        """A name that sorts last, as TensorBoard needs, even within one second of the last."""
        folder = self._folder(trainer)
        folder.mkdir(parents=True, exist_ok=True)
        times = [int(m[1]) + 1 for path in folder.iterdir() if (m := _NAME.fullmatch(path.name))]
        second = max([int(time.time()), *times])
        return folder / f"events.out.tfevents.{second}.from-{trainer.step}{self._suffix(trainer)}"

    def on_train_end(self, trainer: Trainer) -> None:
        self._flush(trainer)

    def on_save_checkpoint(self, trainer: Trainer) -> dict[str, int]:
        self._flush(trainer)
        if self._file:
            sync(self._file)
        return self._sizes

    def on_load_checkpoint(self, trainer: Trainer, state: Any) -> None:
        self._sizes = state


def _record(fields: Mapping[str, Any]) -> bytes:
    """An event as a TFRecord. tensorboardX's `RecordWriter` cannot append to a file."""
    event, masked_crc32c = _file_format()
    data = event(wall_time=time.time(), **fields).SerializeToString()
    parts = struct.pack("<Q", len(data)), data
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in parts)


@functools.cache
def _file_format() -> tuple[Any, Any]:
    """tensorboardX's `Event` and checksum, without running the package's `__init__`.

    That imports PyTorch if it is installed, which takes seconds and 200 MB.
    """
    spec = None if "tensorboardX" in sys.modules else importlib.util.find_spec("tensorboardX")
    if spec:
        sys.modules["tensorboardX"] = importlib.util.module_from_spec(spec)
    try:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c
    finally:
        if spec:  # The user's own import must find the whole package.
            for name in [name for name in sys.modules if name.split(".")[0] == "tensorboardX"]:
                del sys.modules[name]
    return Event, masked_crc32c
