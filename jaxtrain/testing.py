"""Callbacks for your own tests. Those that check something raise AssertionError from `fit`."""

import math
import statistics
from collections.abc import Callable, Mapping
from typing import Any

from jaxtrain.training.callbacks.callback import GRADIENT_HOOKS, HOOKS, Callback
from jaxtrain.training.callbacks.handler import check_hook_name
from jaxtrain.training.callbacks.monitor import Monitor
from jaxtrain.training.callbacks.view import TrainerView

__all__ = ["RecordEvents", "RecordLoss", "RecordMetric"]


class RecordLoss(Callback):
    """Fails unless the training loss fell, and ended under `threshold`.

    The start and the end are each the mean of a tenth of the steps, since batches differ.

    Attributes:
        losses: each step's loss, from before a resume too.
    """

    def __init__(self, threshold: float = math.inf) -> None:
        self.threshold = threshold
        self.losses: list[float] = []

    def on_train_batch_end(self, trainer: TrainerView, metrics: dict[str, Any]) -> None:
        if float(metrics["weight"]):
            self.losses.append(float(metrics["loss"]))

    def on_train_end(self, trainer: TrainerView) -> None:
        if trainer.exception is not None:
            return
        _require(len(self.losses) > 1, f"{len(self.losses)} step(s) ran: too few to see a fall.")
        count = max(len(self.losses) // 10, 1)
        first, last = statistics.fmean(self.losses[:count]), statistics.fmean(self.losses[-count:])
        _require(last < first, f"The loss did not fall: it went from {first:g} to {last:g}.")
        _require(
            last < self.threshold, f"The loss ended at {last:g}, not under {self.threshold:g}."
        )

    def on_save_checkpoint(self, trainer: TrainerView) -> list[float]:
        return self.losses

    def on_load_checkpoint(self, trainer: TrainerView, state: Any) -> None:
        self.losses = state


class RecordMetric(Monitor):
    """Fails unless the last value of `monitor` is better than its first, and reaches `threshold`.

    Attributes:
        values: each logged value, from before a resume too.
    """

    def __init__(
        self, monitor: str = "val/loss", threshold: float | None = None, mode: str = "min"
    ) -> None:
        super().__init__(monitor, mode)
        self.threshold = threshold
        self.values: list[float] = []

    def on_after_trainer_initialized(self, trainer: TrainerView) -> None:
        can_run = trainer.evaluator is not None or not str(self.monitor).startswith("val/")
        _require(can_run, f"There is no val_loader, so no evaluation can give {self.monitor}.")

    def observe(self, trainer: TrainerView, value: float) -> None:
        self.values.append(value)

    def on_train_end(self, trainer: TrainerView) -> None:
        if trainer.exception is not None:
            return
        name, values = self.monitor, self.values
        _require(bool(values), f"{name} was never logged: no evaluation ran that gives it.")
        _require(len(values) > 1, f"{name} was logged only once. Evaluate more often.")
        _require(
            self.cost(values[-1]) < self.cost(values[0]),
            f"{name} did not improve: it went from {values[0]:g} to {values[-1]:g}.",
        )
        _require(
            self.threshold is None or self.cost(values[-1]) <= self.cost(self.threshold),
            f"{name} ended at {values[-1]:g}, short of the threshold {self.threshold}.",
        )

    def on_save_checkpoint(self, trainer: TrainerView) -> dict[str, Any]:
        return super().on_save_checkpoint(trainer) | {"values": self.values}

    def on_load_checkpoint(self, trainer: TrainerView, state: Mapping[str, Any]) -> None:
        super().on_load_checkpoint(trainer, state)
        self.values = state["values"]


class RecordEvents(Callback):
    """Records the hooks as they fire, and can raise an error from one of them.

    Args:
        raise_at: the hook to raise from, once.
        step: raises only when `trainer.step` is this.
        error: what to raise; by default a RuntimeError.
        gradient_hooks: False leaves them out, so that the step stays one fused call.

    Attributes:
        events: the hooks' names, in order.
        steps: `trainer.step` at each of them.
    """

    def __init__(
        self,
        raise_at: str | None = None,
        *,
        step: int | None = None,
        error: BaseException | None = None,
        gradient_hooks: bool = True,
    ) -> None:
        if raise_at is not None:
            check_hook_name(raise_at, "RecordEvents")
        self.events: list[str] = []
        self.steps: list[int] = []
        self._raise_at, self._step = raise_at, step
        self._error = error or RuntimeError(f"RecordEvents raised this in {raise_at}.")
        for hook in HOOKS:
            if gradient_hooks or hook not in GRADIENT_HOOKS or hook == raise_at:
                setattr(self, hook, self._recorder(hook))

    def _recorder(self, hook: str) -> Callable[..., None]:
        def record(trainer: TrainerView, *arguments: Any) -> None:
            self.events.append(hook)
            self.steps.append(trainer.step)
            if hook == self._raise_at and self._step in (None, trainer.step):
                self._raise_at = None
                raise self._error

        return record


def _require(holds: bool, message: str) -> None:
    # Not `assert`, which `python -O` removes.
    if not holds:
        raise AssertionError(message)
