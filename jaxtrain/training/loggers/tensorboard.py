"""`TensorBoardLogger`: event files in which each step stands once however often a run resumes."""

from __future__ import annotations

import html
import logging
import os
import re
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.errors import ConfigError
from jaxtrain.storage.paths import as_path
from jaxtrain.training.callbacks.samples import png_bytes
from jaxtrain.training.callbacks.view import TrainerView
from jaxtrain.training.loggers.events import event_record, whole_records
from jaxtrain.training.loggers.log_file import LogFile, read_log, starts_with
from jaxtrain.training.loggers.rewinding import RewindingLogger
from jaxtrain.training.run_folder import writing

logger = logging.getLogger(__name__)

_NAME = re.compile(r"events\.out\.tfevents\.(?P<second>\d+)\..*")
_OWN_NAME = re.compile(r"events\.out\.tfevents\.\d+\.from-(?P<step>\d+)(?P<suffix>\.jaxtrain.*)")


class TensorBoardLogger(RewindingLogger[dict[str, Any]]):
    """Writes all that is logged: numbers, text and images.

    tensorboardX's own writer queues events, so a kill loses some from before the last checkpoint.
    This one stores them ahead of each checkpoint, and a resume cuts the file back to it.

    Args:
        log_dir: by default `tensorboard/` in the run folder.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self.log_dir = None if log_dir is None else as_path(log_dir).absolute()
        self._checksums: dict[str, Any] = {}  # By file name. Format 1 has just the length.

    def _folder(self, trainer: TrainerView) -> Path:
        folder = self.log_dir or (trainer.run_dir and trainer.run_dir / "tensorboard")
        if not folder:
            raise ConfigError("TensorBoardLogger needs a log_dir, or a Trainer with a run_dir.")
        return folder

    def on_after_trainer_initialized(self, trainer: TrainerView) -> None:
        self._folder(trainer)

    def _rewind(self, trainer: TrainerView) -> None:
        """Removes the events of the steps that this run is about to take again."""
        folder, saved = self._folder(trainer), self._checksums
        self._file, self._checksums = None, {}
        paths = {path.name: path for path in folder.glob("events.out.tfevents.*")}
        for path in paths.values():
            name = _OWN_NAME.fullmatch(path.name)
            is_own = trainer.run_dir and name and name["suffix"] == self._suffix(trainer)
            if path.name in saved:
                self._checksums[path.name] = _cut_back(path, saved[path.name])
            elif name and is_own and int(name["step"]) >= trainer.step:
                with writing(path):
                    path.unlink()
        if (missing := sorted(saved.keys() - paths.keys())) and self._is_resuming(trainer):
            logger.warning(
                "%s is missing, so TensorBoard lacks figures from before step %d.",
                *(folder / missing[0], trainer.step),
            )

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
        fields = {
            "height": len(image),
            "width": image.shape[1],
            "encoded_image_string": png_bytes(image),
        }
        self._write(trainer, [{"tag": tag, "image": fields}])

    def _write(
        self, trainer: TrainerView, values: list[dict[str, Any]], at_once: bool = True
    ) -> None:
        self._queue(trainer, {"step": trainer.step, "summary": {"value": values}})
        if at_once:
            self._flush(trainer)

    def _append(self, trainer: TrainerView, entries: list[dict[str, Any]]) -> None:
        if self._file is None:
            self._file = LogFile(self._new_path(trainer))
        if not self._file.checksum[0]:
            entries = [{"file_version": "brain.Event:2"}, *entries]
        self._file.append(b"".join(map(event_record, entries)))
        self._checksums[self._file.path.name] = self._file.checksum

    def _new_path(self, trainer: TrainerView) -> Path:
        """A name that sorts last, as TensorBoard needs, even within one second of the last."""
        folder = self._folder(trainer)
        times = [
            int(m["second"]) + 1 for path in folder.glob("*") if (m := _NAME.fullmatch(path.name))
        ]
        second = max([int(time.time()), *times])
        return folder / f"events.out.tfevents.{second}.from-{trainer.step}{self._suffix(trainer)}"

    def on_save_checkpoint(self, trainer: TrainerView) -> dict[str, Any]:
        self._flush(trainer)
        return self._checksums

    def on_load_checkpoint(self, trainer: TrainerView, state: Any) -> None:
        self._checksums = state


def _cut_back(path: Path, checksum: int | list[int]) -> list[int]:
    """Cuts a file back to where it had `checksum`, and gives the checksum of what is left."""
    found = read_log(path)
    size = checksum if isinstance(checksum, int) else checksum[0]
    kept = found[:size]
    if isinstance(checksum, int) or not starts_with(found, checksum):
        kept = b"".join(whole_records(kept))
    if len(kept) < size:
        logger.warning(
            "%s is damaged, so TensorBoard lacks some figures. Its whole events are kept.", path
        )
    return LogFile(path, found, kept).checksum
