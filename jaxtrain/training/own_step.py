"""Checks before training that a `Trainer`'s arguments and callbacks work with a `step_fn`."""

import logging
from typing import Any

from jaxtrain.core.compile import CustomStep
from jaxtrain.core.custom_step import StepFn
from jaxtrain.core.loss import Batch, LossFn
from jaxtrain.core.state import check_state
from jaxtrain.core.states import States, check_states, is_state, named_states
from jaxtrain.errors import ConfigError
from jaxtrain.training.callbacks.callback import GRADIENT_HOOKS
from jaxtrain.training.callbacks.diagnostics import ThroughputMonitor
from jaxtrain.training.callbacks.handler import CallbackHandler, implements
from jaxtrain.training.callbacks.learning_rate import RateScaler
from jaxtrain.training.callbacks.model_checkpoint import ModelCheckpoint
from jaxtrain.training.callbacks.monitor import Monitor

logger = logging.getLogger(__name__)


def check_arguments(
    states: States,
    loss_fn: LossFn | None,
    step_fn: StepFn | None,
    val_loader: Any,
    accumulation: int,
    compute_dtype: Any,
) -> None:
    """Raises an error unless the `Trainer`'s arguments suit its kind of step."""
    if step_fn is None:
        members = list(named_states(states).values())
        if loss_fn is None or (members and all(map(is_state, members)) and not is_state(states)):
            raise ConfigError(
                "Give the Trainer one state and a loss_fn; or, for several states, a step_fn."
            )
        return check_state(states)
    check_states(states)
    has_validation = val_loader is not None
    if accumulation != 1 or compute_dtype is not None:
        raise ConfigError(
            "accumulation and compute_dtype cannot reach into a step_fn. Leave them out, and give "
            "them to jaxtrain.train_step inside it."
        )
    if has_validation and loss_fn is None:
        raise ConfigError(
            "A val_loader needs a loss_fn(models, batch, key) to evaluate with, beside step_fn."
        )
    if loss_fn is not None and not has_validation:
        logger.warning("loss_fn is unused: step_fn trains, and there is no val_loader.")


def check_callbacks(callbacks: CallbackHandler) -> None:
    """Refuses callbacks that cannot work with a `step_fn`, as far as that shows without a trace."""
    for callback in callbacks:
        if hooks := [hook for hook in GRADIENT_HOOKS if implements(callback, hook)]:
            raise ConfigError(
                f"{callback.callback_name or type(callback).__name__} uses {hooks[0]}, which never "
                "fires with a step_fn: the gradients stay inside it. Leave the callback out, and "
                "return what you want to see among the step's metrics."
            )
    if any(not monitor.flops_per_token for monitor in callbacks.of_type(ThroughputMonitor)):
        logger.warning(
            "ThroughputMonitor cannot tell a step_fn's FLOPs. Without flops_per_token, it logs "
            "only perf/rows_per_second."
        )


def check_traced(
    callbacks: CallbackHandler, step: CustomStep, states: States, batch: Batch
) -> None:
    """What only a trace of the step shows: whether it has a loss, and heeds `lr_scale`."""
    names = step.metric_names(states, batch)
    for monitor in callbacks.of_type(Monitor):
        only_saves = isinstance(monitor, ModelCheckpoint) and not monitor.load_best
        if monitor.monitor == "train/epoch_loss" and "loss" not in names and not only_saves:
            raise ConfigError(
                f"{type(monitor).__name__} monitors train/epoch_loss, but step_fn gives no metric "
                "named loss. Add one, or set monitor."
            )
    if scalers := callbacks.of_type(RateScaler):
        ignoring = step.ignoring_lr_scale(states, batch)
        problem = f"{type(scalers[0]).__name__} sets lr_scale, which step_fn never reads"
        if len(ignoring) == len(named_states(states)):
            raise ConfigError(
                f"{problem}. Update with jaxtrain.train_step or apply_gradients, or multiply your "
                "updates by state.lr_scale."
            )
        if ignoring:
            logger.warning("%s for: %s.", problem, ", ".join(ignoring))
