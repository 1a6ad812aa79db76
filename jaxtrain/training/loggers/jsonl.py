"""`JSONLLogger`: `metrics.jsonl`, in which each step stands once however often a run resumes."""

from __future__ import annotations

import itertools
import json
import logging
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jaxtrain.errors import ConfigError
from jaxtrain.storage.paths import as_path
from jaxtrain.training.callbacks.view import TrainerView
from jaxtrain.training.loggers.log_file import LogFile, read_log, starts_with
from jaxtrain.training.loggers.rewinding import RewindingLogger
from jaxtrain.training.run_folder import unused_name, write_file

logger = logging.getLogger(__name__)


class JSONLLogger(RewindingLogger[str]):
    """Appends a JSON object for each call of `trainer.log`. NaN and infinity become null.

    Args:
        path: by default `metrics.jsonl` in the run folder.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        super().__init__()
        self.path = None if path is None else as_path(path).absolute()
        self._saved: dict[str, Any] | None = None

    def _path(self, trainer: TrainerView) -> Path:
        path = self.path or (trainer.run_dir and trainer.run_dir / "metrics.jsonl")
        if not path:
            raise ConfigError("JSONLLogger needs a path, or a Trainer with a run_dir.")
        return path

    def on_train_begin(self, trainer: TrainerView) -> None:
        self._path(trainer)
        super().on_train_begin(trainer)
        self._flush(trainer)

    def _rewind(self, trainer: TrainerView) -> None:
        path = self._path(trainer)
        found, kept = read_log(path), b""
        if trainer.step:
            kept, is_whole = self._until_checkpoint(trainer, found)
            if not is_whole:
                _report_damage(path, found, trainer.step)
        elif found:  # No checkpoint can give these lines back, so keep them.
            write_file(unused_name(path.with_name(f"{path.name}.abandoned")), found)
        self._file, self._saved = LogFile(path, found, kept), None

    def _until_checkpoint(self, trainer: TrainerView, found: bytes) -> tuple[bytes, bool]:
        """The lines from before the checkpoint, and whether they are all there as written."""
        step, saved = trainer.step, self._saved
        unwritten = {key for line in self._queued(trainer) for key in json.loads(line)}
        logged = set(trainer.progress.logged) - unwritten
        if saved and starts_with(found, saved["checksum"]):
            # Hooks may have logged more during the save, after the checksum was taken.
            size, late = saved["checksum"][0], logged - set(saved["logged"])
            rest = map(_Line.parse, found[size:].splitlines(keepends=True))
            more = itertools.takewhile(lambda line: line.step == step and line.keys <= late, rest)
            return found[:size] + b"".join(line.text for line in more), True

        lines = [
            line
            for line in map(_Line.parse, found.splitlines(keepends=True))
            if 0 <= line.step < step or (line.step == step and line.keys <= logged)
        ]
        kept, steps = b"".join(line.text for line in lines), [line.step for line in lines]
        # Format 1 has no checksum, so only damage that shows in the lines can be found.
        is_in_order = found.startswith(kept) and steps == sorted(steps)
        is_complete = logged <= {key for line in lines if line.step == step for key in line.keys}
        is_expected = self._is_resuming(trainer)
        return kept, is_in_order and not (is_expected and (saved or not is_complete))

    def log(self, trainer: TrainerView, values: Mapping[str, float]) -> None:
        finite = {key: value if math.isfinite(value) else None for key, value in values.items()}
        self._queue(trainer, json.dumps({"step": trainer.step, **finite}) + "\n")
        self._flush(trainer)

    def _append(self, trainer: TrainerView, entries: list[str]) -> None:
        assert self._file is not None
        self._file.append("".join(entries).encode())

    def on_save_checkpoint(self, trainer: TrainerView) -> dict[str, Any] | None:
        if self._file is None or self._rewound_for is not trainer.progress:
            return None
        return {"checksum": self._file.checksum, "logged": trainer.progress.logged}

    def on_load_checkpoint(self, trainer: TrainerView, state: Any) -> None:
        self._saved = state


class _Line(NamedTuple):
    text: bytes
    step: int
    keys: set[str]

    @classmethod
    def parse(cls, text: bytes) -> _Line:
        """The step is -1 for a line that is cut short or is none of ours."""
        try:
            values = json.loads(text)
            step = values.pop("step")
            if isinstance(step, int) and text.endswith(b"\n"):
                return cls(text, step, set(values))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            pass
        return cls(text, -1, set())


def _report_damage(path: Path, found: bytes, step: int) -> None:
    """Leaves the file as it was found beside the new one, as a lasting sign."""
    copy = unused_name(path.with_name(f"{path.name}.damaged"))
    write_file(copy, found)
    logger.warning(
        "%s is damaged: it is not what was written up to step %d, so figures up to that step may "
        "be missing or wrong. It is kept as %s, and the run goes on after its readable lines. The "
        "weights are not affected.",
        *(path, step, copy.name),
    )
