"""Turns the steps' metrics into the figures that are logged, without making the host wait."""

import logging
import time
from typing import Any

import jax
import numpy as np

from jaxtrain.data.loader.loader import TaskLoader
from jaxtrain.errors import NonFiniteError
from jaxtrain.training.run import Run
from jaxtrain.training.tally import Tally

logger = logging.getLogger(__name__)


class Meter:
    """Queues each step's metrics on the device, and later adds them to `run.progress`.

    Attributes:
        skip_streak: how many steps in a row, up to the latest one read, were not finite.
    """

    def __init__(self, run: Run, loader: TaskLoader, max_skipped: int) -> None:
        self._run, self._loader, self._max_skipped = run, loader, max_skipped
        self._unread: list[tuple[int, dict[str, Any]]] = []
        self.skip_streak = 0
        self._start_clock()

    def add(self, step: int, metrics: dict[str, Any]) -> None:
        """Queues the metrics of a step that may still be running."""
        self._unread.append((step, metrics))

    def read(self, leave: int = 0) -> None:
        """Waits for all queued steps but the newest `leave`, and adds up their metrics."""
        while len(self._unread) > leave:
            step, metrics = self._unread.pop(0)
            self._record(step, jax.device_get(metrics))

    def _record(self, step: int, metrics: dict[str, Any]) -> None:
        progress, task_names = self._run.progress, self._loader.task_names
        task_ids = metrics["rows"].task_id
        if task_ids is None:
            task_ids, _ = self._loader.sampler.draw(step - 1)
        drawn = np.bincount(task_ids[task_ids >= 0], minlength=len(task_names))
        for name, count in zip(task_names, drawn.tolist(), strict=True):
            progress.count(f"train/examples/{name}", count)

        shown = ["lr"] if metrics["skipped"] else ["grad_norm", "lr"]
        progress.last = {f"train/{name}": float(metrics[name]) for name in shown if name in metrics}
        self.skip_streak = int(metrics["skip_streak"])
        if metrics["skipped"]:
            logger.warning("Step %d was skipped: its loss or gradient is not finite.", step)
            progress.count("train/skipped", 1)
            self.check_finite(step, limit=self._max_skipped)
        else:
            sums = Tally.of(metrics["rows"], task_names)
            progress.window.add(sums)
            progress.epoch.add(sums)
            self._run.recent_loss = float(metrics["loss"])

    def check_finite(self, step: int, limit: int) -> None:
        """Raises a NonFiniteError if the `limit` steps up to `step` were all skipped."""
        if self.skip_streak and self.skip_streak >= limit:
            raise NonFiniteError(
                f"The loss or gradient was not finite on {self.skip_streak} step(s) in a row, from "
                f"step {step - self.skip_streak + 1} to step {step}. None of them changed the "
                "weights. Check the data of those steps, as for a label out of range, or lower "
                "the learning rate."
            )

    def close_window(self) -> dict[str, float]:
        """The `train/` and `perf/` figures since the last call; none if no step was taken."""
        progress = self._run.progress
        if not progress.has_unlogged_steps:
            return {}
        values = {
            **progress.window.means("train"),
            **progress.last,
            **dict(sorted(progress.counts.items())),
            **progress.window.weights("train"),
        }
        if steps := progress.step - self._start_step:
            seconds = time.perf_counter() - self._start_time
            tokens = progress.window.weight - self._start_tokens
            values["perf/step_ms"] = 1000 * seconds / steps
            values["perf/tokens_per_second"] = tokens / seconds
        progress.window, progress.counts = Tally(), {}
        self._start_clock()
        return values

    def close_epoch(self) -> dict[str, float]:
        """The `train/` means since the last call."""
        progress = self._run.progress
        means, progress.epoch = progress.epoch.means("train"), Tally()
        if "train/loss" in means:
            means["train/epoch_loss"] = means["train/loss"]
        return means

    def _start_clock(self) -> None:
        self._start_time = time.perf_counter()
        self._start_step = self._run.progress.step
        # After a resume the window holds tokens that this process did not spend its time on.
        self._start_tokens = self._run.progress.window.weight
