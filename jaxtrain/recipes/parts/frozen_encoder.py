"""What a frozen part of a model gives for each input: computed once, and then cached."""

import functools
import hashlib
import logging
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxtrain.core.sharding import ROW_AXES, make_mesh, use_mesh
from jaxtrain.models.weights import on_host
from jaxtrain.storage import cache_items
from jaxtrain.storage.cache import cache_root, digest

logger = logging.getLogger(__name__)

_KIND = "features"


class FrozenEncoder:
    """Runs a copy of a module on this process's devices alone, one input on each, for a `batch_fn`.

    So an output does not depend on its batch, and no process waits for another's cache. An entry
    belongs to the input, the weights, the module's program and the devices. Every process must
    construct it, since the module may be spread over them.

    Args:
        module: an NNX module that maps `[count, ...]` to `[count, ...]`.
        dtype: that of its weights and of its outputs; None means float32.
        method: the name of what is called.
        cached: false for weights that are soon out of date.
    """

    def __init__(
        self,
        module: Any,
        dtype: DTypeLike | None = None,
        *,
        method: str = "__call__",
        cached: bool = True,
    ) -> None:
        self._dtype, self._method = np.dtype(dtype or np.float32), method
        self._module = jax.tree.map(lambda x: on_host(x).astype(self._dtype), module)
        self._mesh = make_mesh(devices=jax.local_devices())
        self._is_cached = self._can_keep = cached
        self._weights = hashlib.sha256()
        for leaf in jax.tree.leaves(self._module) if cached else ():
            self._weights.update(leaf.tobytes())
        self._program = functools.cache(self._describe_program)

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """The outputs, `[count, ...]`, of `inputs`, `[count, ...]`."""
        key, shape = self._program(inputs.shape[1:], inputs.dtype)
        names = [hashlib.sha256(one.tobytes()).hexdigest() for one in inputs]
        distinct = dict(zip(names, inputs, strict=True))
        found = {}
        for name in distinct if self._is_cached else ():
            if (kept := cache_items.recall(_KIND, [key, name])) is not None:
                found[name] = np.frombuffer(kept, self._dtype).reshape(shape)
        missing = [name for name in distinct if name not in found]
        for first in range(0, len(missing), self._mesh.size):
            some = missing[first : first + self._mesh.size]
            for name, output in zip(some, self._run([distinct[n] for n in some]), strict=True):
                found[name] = output
                self._keep([key, name], output)
        return np.array([found[name] for name in names], self._dtype).reshape(-1, *shape)

    def _describe_program(
        self, shape: tuple[int, ...], dtype: np.dtype
    ) -> tuple[str, tuple[int, ...]]:
        """The cache's key for inputs of this shape and type, and the shape of an output."""
        inputs = (self._mesh.size, *shape), dtype
        bare = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._module)
        lowered = _apply.lower(self._mesh, self._method, bare, jax.ShapeDtypeStruct(*inputs))
        # The last bits depend on all of these, and a run must not depend on who filled the cache.
        machine = [jax.__version__, jax.local_devices()[0].device_kind, self._mesh.size]
        key = digest([self._weights.hexdigest(), lowered.as_text(), machine])
        return key, lowered.out_info.shape[1:]

    def _run(self, inputs: list[np.ndarray]) -> np.ndarray:
        mesh = self._mesh
        self._module = jax.device_put(self._module, NamedSharding(mesh, PartitionSpec()))
        padded = np.stack(inputs + inputs[:1] * (mesh.size - len(inputs)))
        placed = jax.device_put(padded, NamedSharding(mesh, PartitionSpec(ROW_AXES)))
        return np.asarray(_apply(mesh, self._method, self._module, placed), self._dtype)[
            : len(inputs)
        ]

    def _keep(self, key: object, output: np.ndarray) -> None:
        try:
            if self._can_keep:
                cache_items.keep(_KIND, key, output.tobytes())
        except OSError as error:
            self._can_keep = False
            logger.warning(
                "Inputs are encoded again at each use, as the cache in %s cannot be written: %s",
                *(cache_root(), error.strerror or error),
            )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(mesh: jax.sharding.Mesh, method: str, module: Any, inputs: jax.Array) -> jax.Array:
    with use_mesh(mesh):
        return getattr(module, method)(inputs)
