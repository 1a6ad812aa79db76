"""`Monitor`, which follows one logged key, and `EarlyStopping`."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from typing import Any

from jaxtrain.errors import ConfigError
from jaxtrain.training.callbacks.callback import Logger
from jaxtrain.training.callbacks.view import TrainerView
from jaxtrain.training.directions import known_mode

logger = logging.getLogger(__name__)


class Monitor(Logger):
    """Calls `observe` whenever `monitor` is logged, and remembers its best value.

    Args:
        monitor: any logged key. By default `val/loss`, or without validation `train/epoch_loss`.
        mode: `min` or `max`. By default the key's name tells, as with a loss or an accuracy.
        min_delta: how much a value must beat the best by to count as better.

    Attributes:
        best: the best value so far, or None. A non-finite value never counts.
        since_best: how many values have come since.
    """

    def __init__(self, monitor: str | None, mode: str | None, min_delta: float = 0.0) -> None:
        if mode not in ("min", "max", None):
            raise ConfigError(f"{type(self).__name__}: mode is {mode!r}. Choose min or max.")
        self.monitor, self.min_delta, self._given_mode = monitor, abs(min_delta), mode
        self.mode = mode or known_mode(monitor or "loss")
        self.best: float | None = None
        self.since_best = 0

    def cost(self, value: float) -> float:
        """`value` with the sign that makes lower better."""
        return value if self.mode == "min" else -value

    def observe(self, trainer: TrainerView, value: float) -> None:
        """Reacts to a value. `best` and `since_best` take it into account already."""

    def log(self, trainer: TrainerView, values: Mapping[str, float]) -> None:
        if (value := values.get(str(self.monitor))) is None:
            return
        bar = math.inf if self.best is None else self.cost(self.best) - self.min_delta
        if math.isfinite(value) and self.cost(value) < bar:
            self.best, self.since_best = value, 0
        else:
            self.since_best += 1
        self.observe(trainer, value)

    def on_save_checkpoint(self, trainer: TrainerView) -> dict[str, Any]:
        return {"watching": [self.monitor, self.mode], "best": self.best, "since": self.since_best}

    def on_load_checkpoint(self, trainer: TrainerView, state: Any) -> None:
        if self._given_mode is None and state["watching"][0] == self.monitor:
            self.mode = state["watching"][1]  # A stored run ranks as it did.
        if self.watches_same(state):
            self.best, self.since_best = state["best"], state["since"]
        else:
            name = type(self).__name__
            logger.warning("%s now follows %s (%s), from scratch.", name, self.monitor, self.mode)

    def watches_same(self, state: Mapping[str, Any]) -> bool:
        """Whether a saved state is about the same key and mode."""
        return state["watching"] == [self.monitor, self.mode]


class EarlyStopping(Monitor):
    """Stops the run once `patience` values in a row have not beaten the best. See `Monitor`."""

    def __init__(
        self,
        monitor: str | None = None,
        mode: str | None = None,
        patience: int = 10,
        min_delta: float = 0.0,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        self.patience = patience

    def observe(self, trainer: TrainerView, value: float) -> None:
        self._stop_if_out_of_patience(trainer)

    def on_train_begin(self, trainer: TrainerView) -> None:
        # A run that stopped early stays stopped, unless it is given more patience.
        self._stop_if_out_of_patience(trainer)

    def _stop_if_out_of_patience(self, trainer: TrainerView) -> None:
        if self.since_best >= max(self.patience, 1):
            trainer.stop(
                f"early stopping, as {self.monitor} has not improved on {self.best} "
                f"in {self.since_best} checks"
            )
