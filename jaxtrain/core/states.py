"""Several `TrainState`s in one pytree, as a step of the user's own has them.

A lone state is such a tree too. Its name is empty, and these functions leave it as it is.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxtrain.core.model_def import GroupDef, path_name
from jaxtrain.core.optimizers import logged_rates
from jaxtrain.core.state import TrainState, check_state
from jaxtrain.errors import ConfigError

States = Any
"""A `TrainState`, or any pytree of them."""


def is_state(node: Any) -> bool:
    """Whether a node is a `TrainState`, as the `is_leaf` of tree functions."""
    return isinstance(node, TrainState)


def named_states(states: States) -> dict[str, TrainState]:
    """The states by their paths, such as `g` or `critics/0`."""
    return {path_name(path): state for path, state in jax.tree.leaves_with_path(states, is_state)}


def map_states(change: Callable[..., Any], *trees: States) -> Any:
    """`jax.tree.map` that stops at each state."""
    return jax.tree.map(change, *trees, is_leaf=is_state)


def within(name: str, path: str) -> str:
    """`FIRST/REST` as `FIRST/NAME/REST`: how several states' arrays and rates are told apart."""
    first, _, rest = path.partition("/")
    return "/".join(part for part in (first, name, rest) if part) if name else path


def check_states(states: States) -> None:
    """Raises an error unless every leaf is a live `TrainState`."""
    for name, state in (named_states(states) or {"": states}).items():
        if not is_state(state):
            raise ConfigError(
                f"The states hold a {type(state).__name__} at {name or 'their root'}. Give a "
                "TrainState, or a pytree of them; other arrays belong in a state's model."
            )
        check_state(state)


def only_rate(states: States) -> float | None:
    """The rate of the last update times `lr_scale`, if the optimizers tell just one."""
    rates = [
        float(np.asarray(rate) * np.asarray(state.lr_scale))
        for state in named_states(states).values()
        for rate in logged_rates(state.opt_state).values()
    ]
    return rates[0] if len(rates) == 1 else None


def joined(states: States) -> TrainState:
    """One state to evaluate or to sample from, whose `ema_model` is the tree of all of theirs."""
    if is_state(states):
        return states
    members, structure = jax.tree.flatten(states, is_state)
    return members[0].replace(
        params=[state.params if state.ema is None else state.ema for state in members],
        frozen=[state.frozen for state in members],
        model_state=[state.model_state for state in members],
        model_def=GroupDef(structure, tuple(state.model_def for state in members)),
        opt_state=(),
        ema=None,
    )
