"""A `batch_fn`: the user's function that prepares each batch on the host."""

import inspect
from collections.abc import Callable
from typing import Any

import jax

from jaxtrain.core.states import States, joined

BatchFn = Callable[..., Any]
"""`batch_fn(state, batch)` gives the batch that a step is to get. It may also take a `key`."""

# A step's keys fold in 0 or 1 first, and the initial weights' 2.
TRAINING, EVALUATION = 3, 4


def with_key(batch_fn: BatchFn) -> Callable[[States, Any, Callable[[], jax.Array]], Any]:
    """`batch_fn`, with a third argument that is called for the key only if it takes one."""
    if "key" in inspect.signature(batch_fn).parameters:
        return lambda states, batch, make_key: batch_fn(states, batch, key=make_key())
    return lambda states, batch, _: batch_fn(states, batch)


def batch_key(states: States, purpose: int, number: int) -> jax.Array:
    """The key of a step's batch, or of an evaluation's batch `number`. All processes agree."""
    key = jax.random.wrap_key_data(jax.device_get(joined(states).key))
    return jax.random.fold_in(jax.random.fold_in(key, purpose), number)
