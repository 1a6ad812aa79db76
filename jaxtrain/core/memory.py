"""How much device memory training needs, and what to do when there is too little."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from jaxtrain.core.loss import Batch, LossFn, to_sums
from jaxtrain.core.model_def import Parts, Tree, cast_floats
from jaxtrain.core.sharding import state_shardings
from jaxtrain.core.state import TrainState
from jaxtrain.core.step import call_loss
from jaxtrain.core.target import shapes_of

ADVICE = (
    "The device ran out of memory. In order of cost: raise train.accumulation (the same batch in "
    "smaller parts); set model.remat=true; split the state over devices with mesh.fsdp; lower "
    "data.seq_len. `jaxtrain inspect --card NAME` shows what would fit."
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


def state_memory(state: TrainState, mesh: Any, compute_dtype: DTypeLike | None) -> dict[str, int]:
    """The exact bytes on each device of all that is shaped like the parameters.

    It works from shapes alone: the state and the mesh may be abstract.
    """
    layout = state_shardings(state, mesh)

    def bytes_of(field: str, itemsize: int | None = None) -> int:
        arrays = jax.tree.leaves(getattr(state, field))
        shardings = jax.tree.leaves(getattr(layout, field))
        return sum(
            math.prod(sharding.shard_shape(x.shape)) * (itemsize or x.dtype.itemsize)
            for x, sharding in zip(arrays, shardings, strict=True)
        )

    copy = bytes_of("params", np.dtype(compute_dtype).itemsize) if compute_dtype else 0
    return {
        "parameters": bytes_of("params") + bytes_of("frozen") + bytes_of("model_state"),
        "optimizer": bytes_of("opt_state"),
        "ema": bytes_of("ema"),
        "gradients": bytes_of("params"),
        "compute_copy": copy,
    }


def activation_bytes(
    state: TrainState, loss_fn: LossFn, batch: Batch, compute_dtype: DTypeLike | None
) -> int:
    """What the forward pass keeps for the backward pass, for one row like those of `batch`.

    It is an estimate for where no compiler can be asked, as for a TPU that is not there. A compiler
    fuses some of it away, a tensor axis splits some, and scratch space comes on top.
    """

    def residuals(state: TrainState, batch: Batch) -> Any:
        params, frozen = cast_floats((state.params, state.frozen), compute_dtype)

        def objective(params: Tree) -> jax.Array:
            parts = Parts(params, frozen, state.model_state)
            _, result = call_loss(state, parts, batch, jax.random.key(0), loss_fn, train=True)
            return to_sums(result, batch)[0]

        return jax.vjp(objective, params)[1]

    def kept_for(rows: int) -> int:
        some = jax.tree.map(lambda x: np.repeat(x[:1], rows, 0) if np.ndim(x) else x, batch)
        saved = jax.tree.leaves(shapes_of(residuals, state, some))
        return sum(x.size * x.dtype.itemsize for x in saved)

    return kept_for(2) - kept_for(1)  # The difference leaves out the weights, which are kept too.
