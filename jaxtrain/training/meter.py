"""Turns the steps' metrics into the figures that are logged, without making the host wait."""

import itertools
import logging
import time
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.core.loss import RowSums
from jaxtrain.core.optimizers import is_rate
from jaxtrain.core.packing import Packed, TableLayout, pack
from jaxtrain.errors import NonFiniteError
from jaxtrain.training.iterables.loader import IterableLoader, Loader
from jaxtrain.training.run import Run
from jaxtrain.training.tally import Tally

logger = logging.getLogger(__name__)

# Summing many steps costs the host hardly more than summing one.
_STEPS_PER_SUM = 64


class _Read(NamedTuple):
    """One step's metrics on the host."""

    step: int
    layout: TableLayout
    table: np.ndarray
    skipped: bool


class Meter:
    """Queues each step's metrics on the device, and later adds them to `run.progress`.

    Attributes:
        skip_streak: how many steps in a row, up to the latest one read, were not finite.
    """

    def __init__(self, run: Run, loader: Loader, max_skipped: int) -> None:
        self._run, self._loader, self._max_skipped = run, loader, max_skipped
        self._unread: list[tuple[int, Packed]] = []
        self._unsummed: list[_Read] = []
        self.skip_streak = 0
        self._start_clock()

    def add(self, step: int, metrics: dict[str, Any]) -> None:
        """Queues the metrics of a step that may still be running."""
        rows = metrics["rows"]
        self._unread.append((step, rows if isinstance(rows, Packed) else pack(metrics)))

    def read(self, leave: int = 0) -> None:
        """Waits for all queued steps but the newest `leave`.

        The sums in `run.progress` are sure to be up to date only if none is left.
        """
        while len(self._unread) > leave:
            self._record(*self._unread.pop(0))
        if not leave or len(self._unsummed) >= _STEPS_PER_SUM:
            self.add_up()

    def _record(self, step: int, packed: Packed) -> None:
        progress = self._run.progress
        table = packed.table.__array__()  # `device_get`, without its walk over a tree.
        scalars = packed.layout.read_scalars(table)
        skipped = bool(scalars["skipped"])
        self._unsummed.append(_Read(step, packed.layout, table, skipped))
        shown = [name for name in scalars if is_rate(name) or (name == "grad_norm" and not skipped)]
        progress.last = {f"train/{name}": scalars[name] for name in shown}
        self.skip_streak = int(scalars["skip_streak"])
        if skipped:
            logger.warning("Step %d was skipped: its loss or gradient is not finite.", step)
            self.add_up()
            self.check_finite(step, limit=self._max_skipped)
        else:
            self._run.recent_loss = scalars.get("loss")

    def add_up(self) -> None:
        """Adds the steps that have been read to `run.progress`. It waits for nothing."""
        progress, task_names = self._run.progress, self._loader.task_names
        unsummed, self._unsummed = self._unsummed, []
        alike = itertools.groupby(unsummed, lambda r: (r.layout, r.table.shape, r.skipped))
        for (layout, _, skipped), group in alike:
            reads = list(group)
            rows = layout.read_rows(np.stack([read.table for read in reads]))
            self._count_rows(rows, [read.step for read in reads])
            if skipped:
                progress.count("train/skipped", len(reads))
            else:
                progress.window.add(rows, task_names)
                progress.epoch.add(rows, task_names)

    def _count_rows(self, rows: RowSums, steps: list[int]) -> None:
        task_ids: Any = rows.task_id
        if isinstance(self._loader, IterableLoader):
            totals, _ = next(iter(rows.sums.values()))
            task_ids = np.zeros(totals.size, int) if task_ids is None else task_ids
        elif task_ids is None:
            draws = self._loader.sampler.draw_together(step - 1 for step in steps)
            task_ids = np.concatenate([tasks for tasks, _ in draws])
        names = self._loader.task_names
        drawn = np.bincount(task_ids[task_ids >= 0], minlength=len(names))
        for name, count in zip(names, drawn.tolist(), strict=True):
            self._run.progress.count(f"train/examples/{name}", count)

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
