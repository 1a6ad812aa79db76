"""`JSONLLogger`: `metrics.jsonl`, in which each step stands once however often a run resumes."""

from __future__ import annotations

import json
import math
import mmap
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from jaxtrain.errors import ConfigError
from jaxtrain.training.callbacks.callback import Logger
from jaxtrain.training.run_folder import sync, unused_name

if TYPE_CHECKING:
    from jaxtrain.training.progress import Progress
    from jaxtrain.training.trainer import Trainer


class JSONLLogger(Logger):
    """Appends a JSON object for each call of `trainer.log`. NaN and infinity become null.

    Args:
        path: by default `metrics.jsonl` in the run folder.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = None if path is None else Path(path).absolute()
        self._file: Path | None = None
        # Loading a checkpoint replaces `trainer.progress`. Lines wait until the file matches it.
        self._matches: Progress | None = None
        self._waiting: list[tuple[Progress, str]] = []

    def on_train_begin(self, trainer: Trainer) -> None:
        file = self.path or (trainer.run_dir and trainer.run_dir / "metrics.jsonl")
        if not file:
            raise ConfigError("JSONLLogger needs a path, or a Trainer with a run_dir.")
        early = [line for progress, line in self._waiting if progress is trainer.progress]
        if trainer.is_main_process:
            file.parent.mkdir(parents=True, exist_ok=True)
            if self._matches is not trainer.progress and file.exists() and file.stat().st_size:
                if trainer.step == 0:  # No checkpoint can give these lines back, so keep them.
                    file.rename(unused_name(file.with_name(f"{file.name}.abandoned")))
                else:
                    keys = {key for line in early for key in json.loads(line)}
                    _rewind(file, trainer.step, set(trainer.progress.logged) - keys)
            self._file, self._matches = file, trainer.progress
            self._append(early)
        self._waiting = []

    def log(self, trainer: Trainer, values: Mapping[str, float]) -> None:
        finite = {key: value if math.isfinite(value) else None for key, value in values.items()}
        line = json.dumps({"step": trainer.step, **finite}) + "\n"
        if self._matches is trainer.progress:
            self._append([line])
        elif trainer.is_main_process:
            self._waiting.append((trainer.progress, line))

    def on_save_model(self, trainer: Trainer) -> None:
        # A checkpoint must not reach the disk ahead of the lines that lead up to it.
        if self._file:
            sync(self._file)

    def _append(self, lines: list[str]) -> None:
        with open(str(self._file), "a", encoding="utf-8") as file:
            file.writelines(lines)


def _rewind(path: Path, step: int, logged: Collection[str]) -> None:
    """Cuts off what came after the checkpoint of `step`, at which `logged` had been written."""

    def is_kept(line: bytes) -> bool:
        try:
            values = json.loads(line)
            at = values.pop("step")
            return line.endswith(b"\n") and (
                at < step or (at == step and values.keys() <= {*logged})
            )
        except (ValueError, LookupError, TypeError, AttributeError):
            return False

    # Reading from the end costs the same however long the run has been.
    with path.open("r+b") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            end = len(text)
            while end and not is_kept(text[(start := text.rfind(b"\n", 0, end - 1) + 1) : end]):
                end = start
        file.truncate(end)
