"""`ModelCheckpoint`: when to save, and which checkpoints to keep."""

from __future__ import annotations

import logging
import math
import time
from typing import Any

from jaxtrain.errors import ConfigError
from jaxtrain.intervals import Every, Interval
from jaxtrain.training.callbacks.monitor import Monitor
from jaxtrain.training.callbacks.view import TrainerView

logger = logging.getLogger(__name__)

_CLEARLY_WORSE = 0.05  # A share of the best value. Less may be noise.


class ModelCheckpoint(Monitor):
    """Asks for saves into the run folder. With several, whatever any of them keeps is kept.

    Args:
        every: the interval of regular saves.
        every_minutes: also saves when this long has passed since the last save; 0 for never.
        keep_last: how many of the newest to keep. The very newest always stays, to resume from.
        keep_best: how many of the best to keep. A new one is saved whatever the intervals.
        keep_every: the interval of checkpoints that are kept for good.
        monitor, mode: what is best; see `Monitor`.
        load_best: gives `trainer.state` the best weights when the run ends without an error.
    """

    def __init__(
        self,
        every: Every = "1 epoch",
        *,
        every_minutes: float = 10,
        keep_last: int = 2,
        keep_best: int = 1,
        keep_every: Every = 0,
        monitor: str | None = None,
        mode: str | None = None,
        load_best: bool = False,
    ) -> None:
        super().__init__(monitor, mode)
        if min(keep_last, keep_best) < 0 or (load_best and not keep_best):
            raise ConfigError(
                "keep_last and keep_best cannot be negative, and load_best needs a best."
            )
        self.every = Interval.parse(every, "every")
        self.keep_every = Interval.parse(keep_every, "keep_every")
        self.every_minutes, self.load_best = every_minutes, load_best
        self.keep_last, self.keep_best = keep_last, keep_best
        self._ranking: list[tuple[float, int]] = []
        self._for_good: list[int] = []
        self._saved_at, self._saved_step = time.monotonic(), -1

    @property
    def best_steps(self) -> list[int]:
        """The steps of the best checkpoints, the very best first."""
        return [step for _, step in self._ranking]

    @property
    def kept_steps(self) -> list[int]:
        """The steps that must stay however old they are."""
        return self.best_steps + self._for_good

    def note_save(self, step: int) -> None:
        """Records that the checkpoint of `step` is about to be saved."""
        # A value logged ahead of a step, as in `on_train_batch_begin`, is saved after that step.
        self._ranking = [
            (cost, step if self._is_unsaved(ranked) else ranked) for cost, ranked in self._ranking
        ]
        self._saved_at, self._saved_step = time.monotonic(), step

    def _is_unsaved(self, step: int) -> bool:
        return step > self._saved_step

    def on_after_trainer_initialized(self, trainer: TrainerView) -> None:
        if trainer.run_dir is None:
            raise ConfigError("ModelCheckpoint has nowhere to save. Give the Trainer a run_dir.")

    def on_train_begin(self, trainer: TrainerView) -> None:
        self._saved_at = time.monotonic()
        # An older checkpoint, or another run's, may remember best ones that are not in this folder.
        saved = trainer.saver.saved_steps()
        self._ranking = [
            (cost, step) for cost, step in self._ranking if step in saved or self._is_unsaved(step)
        ]

    def on_train_batch_end(self, trainer: TrainerView, metrics: dict[str, Any]) -> None:
        step, steps_per_epoch = trainer.step, trainer.steps_per_epoch
        if for_good := self.keep_every.due(step, steps_per_epoch):
            self._for_good.append(step)
        if for_good or self.every.due(step, steps_per_epoch):
            trainer.save_is_due = True
        elif (
            self.every_minutes > 0 and time.monotonic() - self._saved_at >= 60 * self.every_minutes
        ):
            trainer.request_save()  # Clocks differ, so the other processes must be told.

    def observe(self, trainer: TrainerView, value: float) -> None:
        if math.isfinite(value):
            entry = (self.cost(value), trainer.step)
            self._ranking = sorted([*self._ranking, entry])[: self.keep_best]
            if entry in self._ranking:
                trainer.request_save()

    def on_train_end(self, trainer: TrainerView) -> None:
        if trainer.exception is not None:
            return
        if self.load_best and self._ranking and trainer.run_dir:
            trainer.load_model(trainer.run_dir, self.best_steps[0])
        elif trainer.is_main_process and self is trainer.callbacks.of_type(ModelCheckpoint)[0]:
            self._warn_if_past_best(trainer)

    def is_past_best(self, trainer: TrainerView) -> bool:
        """Whether the latest evaluation was clearly worse than the best."""
        last, best = trainer.val_results.get(str(self.monitor)), self.best
        if last is None or best is None:
            return False
        # Written with `not`, so that a NaN counts as worse.
        return not self.cost(last) - self.cost(best) <= _CLEARLY_WORSE * abs(best)

    def _warn_if_past_best(self, trainer: TrainerView) -> None:
        """Says so if the last weights, which `fit` and `load` give, are not the ones to use."""
        if not self.is_past_best(trainer):
            return
        advice = "No best checkpoint is kept: set keep_best, or train for fewer steps."
        if self._ranking:
            folder = f"{trainer.run_dir}/checkpoints/{self.best_steps[0]}"
            advice = (
                f'The best checkpoint is {folder}: commands take it, as does load(run, "best").'
            )
        epochs = trainer.step // trainer.steps_per_epoch
        may_overfit = epochs > 1 and "val/loss" in trainer.val_results
        cause = f"after {epochs} epochs, it seems to overfit" if may_overfit else "it has got worse"
        logger.warning(
            "The run's %s ended at %.4g, but its best was %.4g: %s. %s",
            *(self.monitor, trainer.val_results[str(self.monitor)], self.best, cause, advice),
        )

    def on_save_checkpoint(self, trainer: TrainerView) -> dict[str, Any]:
        own = {"ranking": [list(entry) for entry in self._ranking], "for_good": self._for_good}
        return super().on_save_checkpoint(trainer) | own

    def on_load_checkpoint(self, trainer: TrainerView, state: Any) -> None:
        super().on_load_checkpoint(trainer, state)
        self._for_good, self._saved_step = state["for_good"], trainer.step
        if self.watches_same(state):
            self._ranking = [(cost, step) for cost, step in state["ranking"]][: self.keep_best]
        else:  # What was best by the old measure is not ours to throw away.
            self._for_good += [step for _, step in state["ranking"]]
