"""`TensorBoardLogger`: event files in which each step stands once however often a run resumes."""

from __future__ import annotations

import html
import io
import os
import re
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
    from jaxtrain.training.trainer import Trainer

_NAME = re.compile(r"events\.out\.tfevents\.(\d+)\..*")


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
        self._is_restored = False
        self._file: Path | None = None
        self._writer: Any = None
        self._unwritten: list[tuple[int, list[dict[str, Any]]]] = []

    def _folder(self, trainer: Trainer) -> Path:
        folder = self.log_dir or (trainer.run_dir and trainer.run_dir / "tensorboard")
        if not folder:
            raise ConfigError("TensorBoardLogger needs a log_dir, or a Trainer with a run_dir.")
        return folder

    def on_after_trainer_initialized(self, trainer: Trainer) -> None:
        self._folder(trainer)

    def on_train_begin(self, trainer: Trainer) -> None:
        self._rewind(trainer)

    def _rewind(self, trainer: Trainer) -> None:
        """Removes the events of the steps that this run is about to take again."""
        if self._writer or not trainer.is_main_process:
            return
        is_replaying = trainer.run_dir is not None and (self._is_restored or not trainer.step)
        for path in self._folder(trainer).glob("events.out.tfevents.*"):
            if path.name in self._sizes:
                os.truncate(path, min(self._sizes[path.name], path.stat().st_size))
            elif is_replaying and path.suffix == self._suffix(trainer):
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
        self._unwritten.append(
            (trainer.step, [{"tag": tag, "tensor": tensor, "metadata": metadata}])
        )
        if self._writer:  # Text alone, such as the config, is not worth a slower start.
            self._flush(trainer)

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

    def _write(self, trainer: Trainer, values: list[dict[str, Any]]) -> None:
        self._unwritten.append((trainer.step, values))
        self._flush(trainer)

    def _flush(self, trainer: Trainer) -> None:
        events: list[dict[str, Any]] = [
            {"step": step, "summary": {"value": values}} for step, values in self._unwritten
        ]
        self._unwritten = []
        if not events or not trainer.is_main_process:
            return
        # Not at the top: tensorboardX imports PyTorch if that is installed, which takes seconds.
        from tensorboardX import RecordWriter
        from tensorboardX.proto.event_pb2 import Event

        if self._writer is None:
            self._rewind(trainer)
            self._file = self._new_file(trainer)
            self._writer = RecordWriter(str(self._file))
            events.insert(0, {"file_version": "brain.Event:2"})
        for fields in events:
            event = Event(wall_time=time.time(), **fields)
            self._writer.write(event.SerializeToString())
        self._writer.flush()
        assert self._file
        self._sizes[self._file.name] = self._file.stat().st_size

    def _new_file(self, trainer: Trainer) -> Path:
        """A name that sorts last, as TensorBoard needs, even within one second of the last."""
        folder = self._folder(trainer)
        folder.mkdir(parents=True, exist_ok=True)
        times = [int(m[1]) + 1 for path in folder.iterdir() if (m := _NAME.fullmatch(path.name))]
        second = max([int(time.time()), *times])
        return folder / f"events.out.tfevents.{second}{self._suffix(trainer)}"

    def on_train_end(self, trainer: Trainer) -> None:
        self._flush(trainer)
        if self._writer:
            self._writer.close()
        self._writer = None

    def on_save_checkpoint(self, trainer: Trainer) -> dict[str, int]:
        self._flush(trainer)
        if self._file:
            sync(self._file.parent)
        return self._sizes

    def on_load_checkpoint(self, trainer: Trainer, state: Any) -> None:
        self._sizes, self._is_restored = state, True
