"""`TrackerLogger`: hands what a run logs to a process that talks to the tracker."""

import base64
import importlib.util
import json
import logging
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.errors import ConfigError, Interrupted
from jaxtrain.storage.paths import as_path, is_remote
from jaxtrain.training.callbacks.callback import Logger
from jaxtrain.training.callbacks.samples import png_bytes
from jaxtrain.training.callbacks.view import TrainerView
from jaxtrain.training.metrics_file import read_curves
from jaxtrain.training.run_folder import write_file
from jaxtrain.training.trackers.relay_process import RelayProcess
from jaxtrain.training.trackers.tracker import TRACKERS, StepLog, TrackedRun

logger = logging.getLogger(__name__)

ID_FILE = "tracked.json"
# How long the end of `fit` waits for the last rows to be taken.
_PATIENCE_S, _PATIENCE_AFTER_SIGNAL_S = 30, 3


class TrackerLogger(Logger):
    """Sends `trainer.config`, and all numbers, texts and images that are logged, to a tracker.

    The tracker's client runs in a process of its own, so it can neither hold up nor end training.
    A resume goes on under the same id, and first sends what the tracker lacks of `metrics.jsonl`.

    Args:
        tracker: `wandb` or `mlflow`. Each takes its settings from its own environment variables.
    """

    def __init__(self, tracker: str) -> None:
        if tracker not in TRACKERS:
            raise ConfigError(f"The tracker is {tracker!r}. Choose one of: {', '.join(TRACKERS)}.")
        if not importlib.util.find_spec(tracker):
            raise ConfigError(
                f"The tracker {tracker} is not installed. Run pip install 'jaxtrain[{tracker}]', "
                "or leave it out of train.trackers."
            )
        self.tracker, self.callback_name = tracker, f"TrackerLogger({tracker})"
        self._id = uuid.uuid4().hex[:12]
        self._relay: RelayProcess | None = None
        self._row: StepLog | None = None  # More may yet be logged at its step.

    def on_train_begin(self, trainer: TrainerView) -> None:
        if not trainer.is_main_process:
            return
        folder, config = trainer.run_dir, _plain(trainer.config)
        if folder:
            self._id = _tracked_id(folder, config, is_resume=trainer.step > 0)
        on_disk = str(folder) if folder and not is_remote(folder) else None
        name = folder.name if folder else None
        self._relay = RelayProcess(self.tracker)
        self._relay.send(TrackedRun(self._id, name, config, on_disk, trainer.step))
        self._row = None
        for step, numbers in _logged_before(trainer):
            self._row_at(step).numbers.update(numbers)

    def log(self, trainer: TrainerView, values: Mapping[str, float]) -> None:
        if self._relay:
            self._row_at(trainer.step).numbers.update(values)

    def log_text(self, trainer: TrainerView, tag: str, text: str) -> None:
        if self._relay:
            self._row_at(trainer.step).texts[tag] = text.encode(errors="replace").decode()

    def log_image(self, trainer: TrainerView, tag: str, image: np.ndarray) -> None:
        if self._relay:
            self._row_at(trainer.step).images[tag] = base64.b64encode(png_bytes(image)).decode()

    def on_train_batch_end(self, trainer: TrainerView, metrics: dict[str, Any]) -> None:
        if self._row and self._row.step < trainer.step:
            self._send_row()

    def on_train_end(self, trainer: TrainerView) -> None:
        if self._relay is None:
            return
        is_interrupted = isinstance(trainer.exception, Interrupted)
        if not trainer.progress.pending:  # Or else a resume will log more at this step.
            self._send_row()
        outcome = "killed" if is_interrupted else "failed" if trainer.exception else "finished"
        self._relay.close(outcome, _PATIENCE_AFTER_SIGNAL_S if is_interrupted else _PATIENCE_S)
        self._relay = self._row = None

    def _row_at(self, step: int) -> StepLog:
        if self._row is None or self._row.step != step:
            self._send_row()
            self._row = StepLog(step)
        return self._row

    def _send_row(self) -> None:
        if self._relay and self._row:
            self._relay.send(self._row)
        self._row = None


def _plain(config: Any) -> dict[str, Any]:
    """A pydantic model, a mapping, or an object with attributes, as values that JSON can hold."""
    if hasattr(config, "model_dump"):
        config = config.model_dump()
    elif not isinstance(config, Mapping):
        config = getattr(config, "__dict__", {})
    return json.loads(json.dumps(dict(config), default=str))


def _tracked_id(folder: Path, config: dict[str, Any], *, is_resume: bool) -> str:
    """The folder's own id. A copy of a run, or another run begun in its place, gets a new one."""
    stored = _read_id_file(folder)
    origin = as_path(stored.get("folder", folder))
    is_elsewhere = not _is_same_place(origin, folder)
    is_copy = is_elsewhere and _read_id_file(origin).get("id") == stored["id"]
    # A start that died before its first checkpoint is taken again, step for step.
    is_same_run = is_resume or (bool(config) and stored.get("config") == config)
    tracked_id = stored["id"] if stored and is_same_run and not is_copy else uuid.uuid4().hex[:12]
    record = {"id": tracked_id, "folder": str(folder), "config": config}
    if record != stored:
        write_file(folder / ID_FILE, json.dumps(record) + "\n")
    return tracked_id


def _is_same_place(a: Path, b: Path) -> bool:
    return str(a) == str(b) if is_remote(a) or is_remote(b) else a.resolve() == b.resolve()


def _read_id_file(folder: Path) -> dict[str, Any]:
    try:
        stored = json.loads((folder / ID_FILE).read_bytes())
        if stored["id"].isalnum() and isinstance(stored["folder"], str):
            return stored
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return {}
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    logger.warning("%s is damaged, so trackers get this run anew.", folder / ID_FILE)
    return {}


def _logged_before(trainer: TrainerView) -> list[tuple[int, dict[str, float]]]:
    """The numbers of the steps that a resumed run has taken, in order."""
    by_step: dict[int, dict[str, float]] = {}
    if trainer.run_dir and trainer.step:
        for key, curve in read_curves(trainer.run_dir).items():
            for step, value in curve.items():
                by_step.setdefault(int(step), {})[key] = value
    return [(step, by_step[step]) for step in sorted(by_step) if step <= trainer.step]
