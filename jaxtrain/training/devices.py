"""Which devices a trainer uses, and how it takes a state onto them."""

import contextlib
import logging
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxtrain.core.sharding import check_batch_size, make_mesh, mesh_of, state_shardings
from jaxtrain.core.states import States, joined
from jaxtrain.errors import ConfigError

logger = logging.getLogger(__name__)


def choose_mesh(mesh: Mesh | None, state: States, batch_size: int, accumulation: int) -> Mesh:
    """The given mesh, else the state's, else data parallelism over all that the batch allows."""
    mesh = mesh or mesh_of(joined(state)) or data_parallel_mesh(batch_size, accumulation)
    check_batch_size(batch_size, max(accumulation, 1), mesh)
    return mesh


def data_parallel_mesh(batch_size: int, accumulation: int) -> Mesh:
    """Data parallelism over as many devices as divide a microbatch."""
    available, rows = jax.device_count(), batch_size // max(accumulation, 1)
    mesh = make_mesh() if jax.process_count() > 1 else _largest_mesh(rows, available)
    if mesh.size < available:
        logger.warning(
            "Using %d of %d devices. To use all, make batch_size a multiple of %d.",
            *(mesh.size, available, available * accumulation),
        )
    return mesh


def _largest_mesh(rows: int, available: int) -> Mesh:
    for count in range(available, 1, -1):
        if rows % count == 0:
            with contextlib.suppress(ConfigError):  # Not every count of TPU chips makes a mesh.
                return make_mesh(data=count)
    return make_mesh(data=1)


def adopt_state(state: States, mesh: Mesh, placed: States | None) -> States:
    """The state laid out on `mesh` and safe to donate: no array in it stands twice.

    `placed` is an earlier result, whose layout is reused: a callback may do this on every step.
    """
    seen: set[int] = set()

    def adopt(leaf: Any, sharding: Any) -> jax.Array:
        if getattr(leaf, "sharding", None) != sharding:
            if jax.process_count() > 1 and getattr(leaf, "is_fully_addressable", True):
                value = np.asarray(leaf)  # Every process has the same, so none need be sent.
                return jax.make_array_from_callback(value.shape, sharding, lambda i: value[i])
            # Even with `may_alias=False`, one replica would share the caller's buffer.
            return jax.device_put(jnp.copy(leaf), sharding)
        if id(leaf) in seen:
            return jnp.copy(leaf)
        seen.add(id(leaf))
        return leaf

    structure: Any = jax.tree.structure(state)
    if structure == jax.tree.structure(placed):
        return jax.tree.map(lambda leaf, old: adopt(leaf, old.sharding), state, placed)
    return jax.tree.map(adopt, state, state_shardings(state, mesh))
