"""Finds a mistyped `monitor` before training, rather than hours into it."""

import difflib
import logging
from collections.abc import Callable

from jaxtrain.core.compile import CustomStep, TrainStep
from jaxtrain.core.loss import Batch
from jaxtrain.core.optimizers import logged_rates
from jaxtrain.core.states import States
from jaxtrain.errors import ConfigError, did_you_mean, one_line
from jaxtrain.training.callbacks.functions import FunctionCallback
from jaxtrain.training.callbacks.handler import CallbackHandler
from jaxtrain.training.callbacks.monitor import Monitor
from jaxtrain.training.directions import known_mode
from jaxtrain.training.evaluation import Evaluator
from jaxtrain.training.iterables.loader import Loader

logger = logging.getLogger(__name__)


def default_key(evaluator: Evaluator | None) -> str:
    """What a `Monitor` follows when it is given no key."""
    return "val/loss" if evaluator else "train/epoch_loss"


def check_monitors(
    callbacks: CallbackHandler, evaluator: Evaluator | None, find_keys: Callable[[], list[str]]
) -> None:
    """Raises a ConfigError for a monitored key that nothing will log.

    `find_keys` gives the loop's `logged_keys`. It traces the loss, so it runs only if needed.
    """
    usual = default_key(evaluator)
    wanted = [monitor for monitor in callbacks.of_type(Monitor) if monitor.monitor != usual]
    if not wanted:
        return
    keys = find_keys() + [key for callback in callbacks for key in callback.logs]
    # A host-side metric may give several figures, whose names only `compute` knows.
    families = tuple(f"val/{name}/" for name in getattr(evaluator, "metrics", ()))
    has_user_callbacks = any(
        not type(c).__module__.startswith("jaxtrain.training") or isinstance(c, FunctionCallback)
        for c in callbacks
    )
    for monitor in wanted:
        key = str(monitor.monitor)
        if monitor.mode == "min" and known_mode(key) == "max":
            logger.warning(
                "%s takes the lowest %s as the best. If higher is better, set its mode to max.",
                type(monitor).__name__,
                key,
            )
        if key in keys or key.startswith(families):
            _require_mode(monitor)
            continue
        problem = f"{type(monitor).__name__} monitors {key!r}, which this run does not log."
        is_near = difflib.get_close_matches(key, keys, cutoff=0.8) or f"train/{key}" in keys
        if has_user_callbacks and not is_near and key != "val/loss":
            _require_mode(monitor)
            logger.warning("%s If a callback of yours does, list it in its `logs`.", problem)
            continue
        if key.startswith("val/") and not evaluator:
            problem += " It has no validation data."
        choices = one_line(", ".join(keys))
        raise ConfigError(f"{problem}{did_you_mean(key, keys)} The choices: {choices}.")


def _require_mode(monitor: Monitor) -> None:
    if monitor.mode is None:
        raise ConfigError(
            f"{type(monitor).__name__} cannot tell whether a lower or a higher "
            f"{monitor.monitor!r} is better. Set its mode to min or max."
        )


def logged_keys(
    state: States,
    step: int,
    train_step: TrainStep | CustomStep,
    loader: Loader,
    evaluator: Evaluator | None,
    prepare: Callable[[Batch], Batch],
) -> list[str]:
    """The keys that the loop itself logs, and that are worth monitoring.

    `prepare` gives a loader's batch the shapes that the loss gets.
    """

    def by_task(prefix: str, names: list[str], tasks: list[str]) -> list[str]:
        suffixes = ["", *(f"/{task}" for task in tasks)]
        return [f"{prefix}/{name}{suffix}" for name in ["loss", *names] for suffix in suffixes]

    names = train_step.metric_names(state, prepare(loader.batch(step)))
    if isinstance(train_step, CustomStep):
        keys = [f"train/{name}" for name in names]
    else:
        keys = by_task("train", names, loader.task_names)
        keys += [f"train/{name}" for name in ("grad_norm", *logged_rates(state.opt_state))]
    keys += ["train/epoch_loss"] if "train/loss" in keys else []
    if evaluator:
        keys += by_task("val", evaluator.metric_names(state, prepare), evaluator.task_names())
        keys += [f"val/{name}" for name in evaluator.metrics]
        keys += ["val/perplexity"] if evaluator.with_perplexity else []
    return keys
