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
from typing import Any

import numpy as np

from jaxtrain.errors import ConfigError
from jaxtrain.storage import as_path
from jaxtrain.training.callbacks.view import TrainerView
from jaxtrain.training.loggers.rewinding import RewindingLogger
from jaxtrain.training.run_folder import sync

_NAME = re.compile(r"events\.out\.tfevents\.(?P<second>\d+)\..*")
_OWN_NAME = re.compile(r"events\.out\.tfevents\.\d+\.from-(?P<step>\d+)(?P<suffix>\.jaxtrain.*)")


class TensorBoardLogger(RewindingLogger[dict[str, Any]]):
    """Writes all that is logged: numbers, text and images.

    The usual writers queue events, so a kill loses some from before the last checkpoint.
    This one writes its records at once, and a resume cuts the file back to the checkpoint.

    Args:
        log_dir: by default `tensorboard/` in the run folder.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self.log_dir = None if log_dir is None else as_path(log_dir).absolute()
        self._sizes: dict[str, int] = {}
        self._file: Path | None = None

    def _folder(self, trainer: TrainerView) -> Path:
        folder = self.log_dir or (trainer.run_dir and trainer.run_dir / "tensorboard")
        if not folder:
            raise ConfigError("TensorBoardLogger needs a log_dir, or a Trainer with a run_dir.")
        return folder

    def on_after_trainer_initialized(self, trainer: TrainerView) -> None:
        self._folder(trainer)

    def _rewind(self, trainer: TrainerView) -> None:
        """Removes the events of the steps that this run is about to take again."""
        self._file = None
        for path in self._folder(trainer).glob("events.out.tfevents.*"):
            name = _OWN_NAME.fullmatch(path.name)
            is_own = trainer.run_dir and name and name["suffix"] == self._suffix(trainer)
            if path.name in self._sizes:
                os.truncate(path, min(self._sizes[path.name], path.stat().st_size))
            elif name and is_own and int(name["step"]) >= trainer.step:
                path.unlink()

    def _suffix(self, trainer: TrainerView) -> str:
        """Tells this run's files from others' in a `log_dir` that several runs share."""
        owner = zlib.crc32(os.fsencode(trainer.run_dir or ""))
        return f".jaxtrain-{owner:08x}" if self.log_dir else ".jaxtrain"

    def log(self, trainer: TrainerView, values: Mapping[str, float]) -> None:
        self._write(trainer, [{"tag": key, "simple_value": value} for key, value in values.items()])

    def log_text(self, trainer: TrainerView, tag: str, text: str) -> None:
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

    def log_image(self, trainer: TrainerView, tag: str, image: np.ndarray) -> None:
        from PIL import Image

        png = io.BytesIO()
        Image.fromarray(image[..., 0] if image.shape[2:] == (1,) else image).save(png, "PNG")
        fields = {
            "height": len(image),
            "width": image.shape[1],
            "encoded_image_string": png.getvalue(),
        }
        self._write(trainer, [{"tag": tag, "image": fields}])

    def _write(
        self, trainer: TrainerView, values: list[dict[str, Any]], at_once: bool = True
    ) -> None:
        self._queue(trainer, {"step": trainer.step, "summary": {"value": values}})
        if at_once:
            self._flush(trainer)

    def _append(self, trainer: TrainerView, entries: list[dict[str, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        if self._file is None:
            self._file = self._new_file(trainer)
            entries = [{"file_version": "brain.Event:2"}, *entries]
        with self._file.open("ab") as file:
            records = RecordWriter(file)
            for fields in entries:
                records.write(Event(wall_time=time.time(), **fields).SerializeToString())
            self._sizes[self._file.name] = file.tell()

    def _new_file(self, trainer: TrainerView) -> Path:
        """A name that sorts last, as TensorBoard needs, even within one second of the last."""
        folder = self._folder(trainer)
        folder.mkdir(parents=True, exist_ok=True)
        times = [
            int(m["second"]) + 1 for path in folder.iterdir() if (m := _NAME.fullmatch(path.name))
        ]
        second = max([int(time.time()), *times])
        return folder / f"events.out.tfevents.{second}.from-{trainer.step}{self._suffix(trainer)}"

    def on_train_end(self, trainer: TrainerView) -> None:
        self._flush(trainer)

    def on_save_checkpoint(self, trainer: TrainerView) -> dict[str, int]:
        self._flush(trainer)
        if self._file:
            sync(self._file)
        return self._sizes

    def on_load_checkpoint(self, trainer: TrainerView, state: Any) -> None:
        self._sizes = state
