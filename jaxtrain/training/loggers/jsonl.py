"""`JSONLLogger`: `metrics.jsonl`, in which each step stands once however often a run resumes."""

from __future__ import annotations

import json
import math
import mmap
import os
from collections.abc import Mapping
from pathlib import Path

from jaxtrain.errors import ConfigError
from jaxtrain.storage import as_path
from jaxtrain.training.callbacks.view import TrainerView
from jaxtrain.training.loggers.rewinding import RewindingLogger
from jaxtrain.training.run_folder import sync, unused_name


class JSONLLogger(RewindingLogger[str]):
    """Appends a JSON object for each call of `trainer.log`. NaN and infinity become null.

    Args:
        path: by default `metrics.jsonl` in the run folder.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self.path = None if path is None else as_path(path).absolute()
        self._file: Path | None = None

    def _path(self, trainer: TrainerView) -> Path:
        path = self.path or (trainer.run_dir and trainer.run_dir / "metrics.jsonl")
        if not path:
            raise ConfigError("JSONLLogger needs a path, or a Trainer with a run_dir.")
        return path

    def on_train_begin(self, trainer: TrainerView) -> None:
        path = self._path(trainer)
        super().on_train_begin(trainer)
        if trainer.is_main_process:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            self._file = path
        self._flush(trainer)

    def _rewind(self, trainer: TrainerView) -> None:
        path = self._path(trainer)
        if not path.exists() or not path.stat().st_size:
            return
        if trainer.step == 0:  # No checkpoint can give these lines back, so keep them.
            path.rename(unused_name(path.with_name(f"{path.name}.abandoned")))
        else:
            unwritten = {key for line in self._queued(trainer) for key in json.loads(line)}
            _truncate(path, trainer.step, set(trainer.progress.logged) - unwritten)

    def log(self, trainer: TrainerView, values: Mapping[str, float]) -> None:
        finite = {key: value if math.isfinite(value) else None for key, value in values.items()}
        self._queue(trainer, json.dumps({"step": trainer.step, **finite}) + "\n")
        self._flush(trainer)

    def on_save_model(self, trainer: TrainerView) -> None:
        # A checkpoint must not reach the disk ahead of the lines that lead up to it.
        if self._file:
            sync(self._file)

    def _append(self, trainer: TrainerView, entries: list[str]) -> None:
        with open(str(self._file), "a", encoding="utf-8") as file:
            file.writelines(entries)


def _truncate(path: Path, step: int, logged: set[str]) -> None:
    """Cuts off what came after the checkpoint of `step`, at which `logged` had been written."""

    def is_kept(line: bytes) -> bool:
        try:
            values = json.loads(line)
            line_step = values.pop("step")
            is_older = line_step < step or (line_step == step and values.keys() <= logged)
            return is_older and line.endswith(b"\n")
        except (ValueError, LookupError, TypeError, AttributeError):
            return False

    # Reading from the end costs the same however long the run has been.
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            end = len(text)
            while end:
                start = text.rfind(b"\n", 0, end - 1) + 1
                if is_kept(text[start:end]):
                    break
                end = start
        file.truncate(end)
