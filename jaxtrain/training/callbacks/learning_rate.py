"""Callbacks that steer the learning rate from the host, through `state.lr_scale`.

That is an array, so nothing recompiles. Their factors multiply each other and the optimizer's
own schedule.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable
from typing import Any

from jaxtrain.core.states import map_states
from jaxtrain.errors import ConfigError
from jaxtrain.training.callbacks.callback import Callback
from jaxtrain.training.callbacks.monitor import Monitor
from jaxtrain.training.callbacks.view import TrainerView

logger = logging.getLogger(__name__)


class RateScaler(Callback):
    """Has a factor. The product of all such callbacks' factors is every state's `lr_scale`."""

    scale = 1.0

    def set_scale(self, trainer: TrainerView, scale: float) -> None:
        if not 0 <= scale < math.inf:
            raise ConfigError(
                f"{type(self).__name__} got the factor {scale} at step {trainer.step}."
            )
        if scale != self.scale:
            self.scale = scale
            product = math.prod(other.scale for other in trainer.callbacks.of_type(RateScaler))
            trainer.state = map_states(lambda state: state.replace(lr_scale=product), trainer.state)


class LearningRateScheduler(RateScaler):
    """Multiplies the rate by `factor_fn(n)`, like PyTorch's `LambdaLR`.

    Args:
        factor_fn: any Python function of the number of steps, or epochs, already done.
        per: `step` or `epoch`.
    """

    def __init__(self, factor_fn: Callable[[int], float], per: str = "step") -> None:
        if per not in ("step", "epoch"):
            raise ConfigError(f"LearningRateScheduler: per is {per!r}. Choose step or epoch.")
        self.factor_fn, self.per = factor_fn, per

    def on_train_epoch_begin(self, trainer: TrainerView) -> None:
        if self.per == "epoch":
            self.set_scale(trainer, float(self.factor_fn(trainer.epoch)))

    def on_train_batch_begin(self, trainer: TrainerView, batch: dict[str, Any]) -> None:
        if self.per == "step":
            self.set_scale(trainer, float(self.factor_fn(trainer.step)))

    def on_save_checkpoint(self, trainer: TrainerView) -> float:
        return self.scale

    def on_load_checkpoint(self, trainer: TrainerView, state: Any) -> None:
        self.scale = state


class ReduceLROnPlateau(Monitor, RateScaler):
    """Lowers the rate when more than `patience` values in a row are no better, as PyTorch's does.

    Args:
        monitor, mode, min_delta: see `Monitor`.
        factor: what each reduction multiplies the rate by.
        cooldown: how many values after a reduction do not count against the patience.
        min_scale: the product of the reductions never falls below this.
    """

    def __init__(
        self,
        monitor: str | None = None,
        mode: str | None = None,
        factor: float = 0.1,
        patience: int = 10,
        min_delta: float = 0.0,
        cooldown: int = 0,
        min_scale: float = 0.0,
    ) -> None:
        super().__init__(monitor, mode, min_delta)
        if not 0 < factor < 1:
            raise ConfigError(f"ReduceLROnPlateau: factor is {factor}. It must be between 0 and 1.")
        self.factor, self.patience = factor, patience
        self.cooldown, self.min_scale = cooldown, min_scale
        self._cooling = 0

    def observe(self, trainer: TrainerView, value: float) -> None:
        if self._cooling:
            self._cooling, self.since_best = self._cooling - 1, 0
        if self.since_best > self.patience:
            self._cooling, self.since_best = self.cooldown, 0
            self.set_scale(trainer, max(self.scale * self.factor, self.min_scale))
            logger.info("%s has stalled: the rate is now scaled by %g.", self.monitor, self.scale)

    def on_save_checkpoint(self, trainer: TrainerView) -> dict[str, Any]:
        return super().on_save_checkpoint(trainer) | {"scale": self.scale, "cooling": self._cooling}

    def on_load_checkpoint(self, trainer: TrainerView, state: Any) -> None:
        super().on_load_checkpoint(trainer, state)
        self.scale, self._cooling = state["scale"], state["cooling"]
