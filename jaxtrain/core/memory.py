"""How much device memory training needs, and what to do when there is too little."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from jax.typing import DTypeLike

from jaxtrain.core.loss import Batch, LossFn, to_sums
from jaxtrain.core.model_def import Parts, Tree
from jaxtrain.core.sharding import state_shardings
from jaxtrain.core.state import TrainState
from jaxtrain.core.step import call_loss

ADVICE = (
    "The device ran out of memory. In order of cost: raise train.accumulation (the same batch in "
    "smaller parts); set model.remat=true; split the state over devices with mesh.fsdp; lower "
    "data.seq_len. `jaxtrain inspect` shows what each of these would need."
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` is XLA's report of a failed allocation."""
    signs = ("RESOURCE_EXHAUSTED", "Out of memory")
    return isinstance(error, RuntimeError | ValueError) and any(s in str(error) for s in signs)


@contextlib.contextmanager
def memory_advice() -> Iterator[None]:
    """Adds `ADVICE` to an out-of-memory error, which is still raised as itself."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            error.add_note(ADVICE)
        raise


def plan_memory(
    state: TrainState,
    loss_fn: LossFn,
    batch: Batch,
    mesh: Any,
    *,
    rows: int,
    compute_dtype: DTypeLike | None,
) -> dict[str, int]:
    """Bytes on each device, from shapes alone: the state and the mesh may be abstract.

    The state's parts and the gradients are exact. `activations` is what the forward pass keeps
    for the backward pass, for `rows` rows shaped like those of `batch`. It is an estimate: the
    compiler fuses some of it away, a tensor axis splits some, and scratch space comes on top.
    """
    layout = state_shardings(state, mesh)

    def bytes_of(field: str, itemsize: int | None = None) -> int:
        arrays = jax.tree.leaves(getattr(state, field))
        shardings = jax.tree.leaves(getattr(layout, field))
        return sum(
            math.prod(sharding.shard_shape(x.shape)) * (itemsize or x.dtype.itemsize)
            for x, sharding in zip(arrays, shardings, strict=True)
        )

    def residual_bytes(count: int) -> int:
        def residuals(state: TrainState, batch: Batch) -> Any:
            params, frozen = optax.tree.cast((state.params, state.frozen), compute_dtype)

            def objective(params: Tree) -> jax.Array:
                parts = Parts(params, frozen, state.model_state)
                _, result = call_loss(state, parts, batch, jax.random.key(0), loss_fn, train=True)
                return to_sums(result, batch)[0]

            return jax.vjp(objective, params)[1]

        some = jax.tree.map(lambda x: np.repeat(x[:1], count, 0) if np.ndim(x) else x, batch)
        saved = jax.tree.leaves(jax.eval_shape(residuals, state, some))
        return sum(x.size * x.dtype.itemsize for x in saved)

    return {
        "parameters": bytes_of("params") + bytes_of("frozen") + bytes_of("model_state"),
        "optimizer": bytes_of("opt_state"),
        "ema": bytes_of("ema"),
        "gradients": bytes_of("params"),
        "compute_copy": bytes_of("params", np.dtype(compute_dtype).itemsize)
        if compute_dtype
        else 0,
        # The difference leaves out the weights, which are among what is kept.
        "activations": rows * (residual_bytes(2) - residual_bytes(1)),
    }
