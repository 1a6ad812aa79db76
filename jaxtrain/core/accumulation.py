"""Takes a batch in microbatches, to save memory."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxtrain.core.loss import Batch, count_rows
from jaxtrain.core.model_def import Tree
from jaxtrain.errors import ConfigError

Microbatch = Callable[[Tree, Batch, Any], tuple[Tree, Tree, Tree]]
"""`(model_state, rows, index) -> (summed gradients, model_state, [rows, ...] arrays)`."""


def accumulate(
    microbatch: Microbatch, params: Tree, model_state: Tree, batch: Batch, count: int
) -> tuple[Tree, Tree, Tree]:
    """Runs `microbatch` on `count` parts of `batch`, and gives what one call on all of it would.

    Part `i` holds the rows `i, i + count, ...`, so that a batch sharded by rows splits without
    any row changing its device. Rows left over when `count` does not divide them run last.
    """
    if count < 1:
        raise ConfigError(f"accumulation is {count}. It must be at least 1.")
    rows = count_rows(batch)
    count = min(count, rows)
    if count <= 1:
        return microbatch(model_state, batch, 0)
    even = rows - rows % count

    def select(choose: Callable[[Any], Any]) -> Batch:
        return jax.tree.map(lambda x: choose(jnp.asarray(x)) if jnp.ndim(x) else x, batch)

    def add(carry: tuple[Tree, Tree], index: jax.Array) -> tuple[tuple[Tree, Tree], Tree]:
        part = select(lambda x: x[:even].reshape(even // count, count, *x.shape[1:])[:, index])
        earlier_grads, model_state = carry
        grads, model_state, sums = microbatch(model_state, part, index)
        return (optax.tree.add(earlier_grads, grads), model_state), sums

    zeros = jax.tree.map(lambda p: jnp.zeros_like(p, jnp.promote_types(p.dtype, "float32")), params)
    (grads, model_state), sums = jax.lax.scan(add, (zeros, model_state), jnp.arange(count))
    sums = jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(even, *x.shape[2:]), sums)
    if even < rows:
        more, model_state, more_sums = microbatch(model_state, select(lambda x: x[even:]), count)
        grads = optax.tree.add(grads, more)
        sums = jax.tree.map(lambda *both: jnp.concatenate(both), sums, more_sums)
    return grads, model_state, sums


def map_microbatches(function: Callable[[Batch, Any], Tree], batch: Batch, count: int) -> Tree:
    """The `[rows, ...]` results of `function(rows, index)` on the parts that `accumulate` takes."""

    def microbatch(_: None, rows: Batch, index: Any) -> tuple[None, None, Tree]:
        return None, None, function(rows, index)

    return accumulate(microbatch, None, None, batch, count)[2]
