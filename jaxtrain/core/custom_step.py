"""Gives a step of the user's own what the loop relies on in `train_step`: sums, and skipping."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain.core.loss import RESERVED, Batch, RowSums, count_rows
from jaxtrain.core.model_def import named_leaves
from jaxtrain.core.optimizers import is_rate, logged_rates
from jaxtrain.core.state import TrainState
from jaxtrain.core.states import States, map_states, named_states, within
from jaxtrain.core.step import Metrics, within_one_step
from jaxtrain.core.target import shapes_of
from jaxtrain.errors import ConfigError

StepFn = Callable[[States, Batch], tuple[States, Mapping[str, Any]]]
"""`step_fn(states, batch)`: pure; gives the next states and a dict of metrics."""

_NO_MEANS = ("weight", "grad_norm", "skipped", "skip_streak")


def custom_step(states: States, batch: Batch, *, step_fn: StepFn) -> tuple[States, Metrics]:
    """Runs `step_fn`, and gives metrics of the form that `train_step` has with `per_row`.

    If anything in it is not finite, all of it is skipped: only the states' `step`s advance.
    """
    rows = count_rows(batch)
    # New containers, since `states["g"] = ...` must not reach the states to fall back on.
    with within_one_step(True):
        result = step_fn(jax.tree.map(lambda leaf: leaf, states), batch)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise ConfigError(
            f"step_fn returned a {type(result).__name__} that is not the states and a dict of "
            'metrics. End it with `return states, {"loss": loss}`.'
        )
    moved, metrics = result[0], _scalars(result[1], rows)
    _check_same_form(states, moved)

    before, after = named_states(states), named_states(moved)
    failures = [_has_failed(before[name], after[name]) for name in before]
    failures += [~jnp.isfinite(metrics.get("loss", 0)), metrics.get("skipped", 0) != 0]
    skipped = jnp.array(failures).any()
    longest = jnp.array([state.skip_streak for state in before.values()]).max()
    streak = jnp.where(skipped, longest + 1, 0)

    def settle(old: TrainState, new: TrainState) -> TrainState:
        kept = jax.tree.map(lambda a, b: a if a is b else jnp.where(skipped, a, b), old, new)
        return kept.replace(step=new.step, skip_streak=streak)

    weight = metrics.get("weight", jnp.float32(rows))
    rates = {
        within(name, key): rate * state.lr_scale
        for name, state in after.items()
        for key, rate in logged_rates(state.opt_state).items()
        if _is_trained(before[name], state)
    }
    sums = _row_sums(metrics, weight, rows)
    own = {"weight": weight, "skipped": skipped, "skip_streak": streak, "rows": sums}
    return map_states(settle, states, moved), {**rates, **metrics, **own}


def _scalars(reported: Mapping[str, Any], rows: int) -> Metrics:
    """The step's metrics as float32 scalars. Those of a nested dict get names like `g/loss`."""
    metrics = {}
    for name, value in named_leaves(dict(reported)).items():
        if name.split("/")[0] in RESERVED - {"loss", "lr", *_NO_MEANS}:
            raise ConfigError(f"step_fn's metric {name!r} has one of jaxtrain's own names.")
        if jnp.shape(value) not in ((), (rows,)):
            raise ConfigError(
                f"step_fn gave the metric {name!r} of shape {jnp.shape(value)}. It must be a "
                f"scalar, or have a value for each of the {rows} rows."
            )
        values = jnp.asarray(value, jnp.float32)
        metrics[name] = values.sum() if name == "weight" else values.mean()
    return metrics


def _row_sums(metrics: Metrics, weight: jax.Array, rows: int) -> RowSums:
    """The metrics that are means, as `RowSums`. Not being known by row, each goes to row 0."""
    weights = jnp.zeros(rows).at[0].set(weight)
    means = [name for name in metrics if name not in _NO_MEANS and not is_rate(name)]
    sums = {name: (jnp.zeros(rows).at[0].set(metrics[name] * weight), weights) for name in means}
    # The meter counts rows by these, so a step without metrics gets one that has no weight.
    return RowSums(sums or {"loss": (jnp.zeros(rows), jnp.zeros(rows))}, None)


def _check_same_form(given: States, returned: States) -> None:
    def forms(states: States) -> dict[str, str]:
        arrays = named_leaves(states).items()
        return {name: f"{jnp.result_type(x)}{list(jnp.shape(x))}" for name, x in arrays}

    old, new = forms(given), forms(returned)
    for name in old | new:
        if old.get(name) != new.get(name):
            raise ConfigError(
                f"step_fn must return states like those that it got, but {name} was "
                f"{old.get(name, 'absent')} and is {new.get(name, 'absent')}."
            )
    structure: Any = jax.tree.structure(given)
    if structure != jax.tree.structure(returned):
        raise ConfigError(
            "step_fn must return the states in the containers and the places that it got them in, "
            "each with its own optimizer and model."
        )


def _has_failed(old: TrainState, new: TrainState) -> jax.Array:
    """Whether `train_step` skipped its update, or one by hand made a parameter non-finite."""
    pairs = zip(jax.tree.leaves(old.params), jax.tree.leaves(new.params), strict=True)
    finite = [jnp.isfinite(after).all() for before, after in pairs if after is not before]
    return (new.skip_streak > old.skip_streak) | ~jnp.array(finite, bool).all()


def _is_trained(old: TrainState, new: TrainState) -> bool:
    """Whether the traced step updates this state's optimizer. A frozen teacher's is not updated."""
    pairs = zip(jax.tree.leaves(old.opt_state), jax.tree.leaves(new.opt_state), strict=True)
    return any(after is not before for before, after in pairs)


def ignoring_lr_scale(states: States, batch: Batch, step_fn: StepFn) -> list[str]:
    """The names of the states whose `lr_scale` the step never computes with."""

    def ignores(state: TrainState) -> bool:
        without = map_states(lambda s: s.replace(lr_scale=None) if s is state else s, states)
        try:
            shapes_of(step_fn, without, batch)
        except (TypeError, ValueError):  # It has tried to compute with None.
            return False
        return True

    return [name for name, state in named_states(states).items() if ignores(state)]
