"""The encoder's output for tiles. That of a frozen encoder is computed once, and then cached."""

import functools
import hashlib
import logging
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jaxtrain.core.sharding import ROW_AXES, make_mesh, use_mesh
from jaxtrain.core.state import TrainState
from jaxtrain.data import cache_items
from jaxtrain.data.cache import cache_root, digest
from jaxtrain.models.attention.attend import attention
from jaxtrain.models.weights import on_host
from jaxtrain.recipes.vlm.model import Encoder
from jaxtrain.training.callbacks.callback import Callback

logger = logging.getLogger(__name__)

_KIND = "features"


class Features:
    """Runs a copy of `encoder` in `dtype`, on this process's devices alone, a tile on each.

    So a tile's features do not depend on its batch, and no process waits for another's cache.
    Every process must construct it, since the encoder may be spread over them.
    """

    def __init__(self, encoder: Encoder, dtype: Any, *, is_cached: bool) -> None:
        self._dtype, shape = np.dtype(dtype), encoder.shape
        self._shape = (shape.tile // shape.patch) ** 2, shape.blocks.d_model
        self._encoder = jax.tree.map(lambda x: on_host(x).astype(self._dtype), encoder)
        self._mesh = make_mesh(devices=jax.local_devices())
        self._is_cached = self._can_keep = is_cached
        weights = hashlib.sha256()
        for leaf in jax.tree.leaves(self._encoder) if is_cached else ():
            weights.update(leaf.tobytes())
        # The last bits depend on all of these, and a run must not depend on who filled the cache.
        machine = [jax.__version__, jax.local_devices()[0].device_kind, self._mesh.size]
        precision = [self._dtype.name, str(jax.default_matmul_precision.value)]
        self._key = digest([weights.hexdigest(), repr(shape), machine, precision])

    def of(self, tiles: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """`[rows, count, patches, width]`, of the first `counts[row]` of each row's `tiles`."""
        features = np.zeros((*tiles.shape[:2], *self._shape), self._dtype)
        places: dict[str, list[tuple[int, int]]] = {}
        for row, count in enumerate(counts):
            for number in range(count):
                name = hashlib.sha256(tiles[row, number].tobytes()).hexdigest()
                places.setdefault(name, []).append((row, number))

        found = {name: kept for name in places if (kept := self._recall(name)) is not None}
        missing = [name for name in places if name not in found]
        for first in range(0, len(missing), self._mesh.size):
            names = missing[first : first + self._mesh.size]
            encoded = self._encode([tiles[places[name][0]] for name in names])
            for name, one in zip(names, encoded, strict=True):
                found[name] = one
                self._keep(name, one)
        for name, one in found.items():
            for place in places[name]:
                features[place] = one
        return features

    def _encode(self, tiles: list[np.ndarray]) -> np.ndarray:
        mesh = self._mesh
        self._encoder = jax.device_put(self._encoder, NamedSharding(mesh, PartitionSpec()))
        padded = np.stack(tiles + tiles[:1] * (mesh.size - len(tiles)))
        placed = jax.device_put(padded, NamedSharding(mesh, PartitionSpec(ROW_AXES)))
        return np.asarray(_encode(mesh, self._encoder, placed))[: len(tiles)]

    def _recall(self, name: str) -> np.ndarray | None:
        kept = cache_items.recall(_KIND, [self._key, name]) if self._is_cached else None
        return None if kept is None else np.frombuffer(kept, self._dtype).reshape(self._shape)

    def _keep(self, name: str, features: np.ndarray) -> None:
        try:
            if self._can_keep:
                cache_items.keep(_KIND, [self._key, name], features.tobytes())
        except OSError as error:
            self._can_keep = False
            logger.warning(
                "Pictures are encoded again at each use, as the cache in %s cannot be written: %s",
                *(cache_root(), error.strerror or error),
            )


@functools.partial(jax.jit, static_argnums=0)
def _encode(mesh: jax.sharding.Mesh, encoder: Encoder, tiles: jax.Array) -> jax.Array:
    # Choosing a fused kernel would need all processes at once. One tile's scores are small, and
    # taking them whole is nearly three times as quick on a CPU as taking them in blocks.
    patches = (encoder.shape.tile // encoder.shape.patch) ** 2
    with use_mesh(mesh):
        return encoder(tiles, functools.partial(attention, causal=False, block=patches))


class FrozenEncoder(Callback):
    """Its `batch_fn` gives the step `features` for `tiles`, if nothing in the encoder trains."""

    def __init__(self, dtype: Any) -> None:
        self._dtype = dtype
        self._features: Features | None = None

    def on_after_trainer_initialized(self, trainer: Any) -> None:
        self._features = None

    def on_load_model(self, trainer: Any) -> None:
        self._features = None

    def batch_fn(self, state: TrainState, batch: dict[str, Any]) -> dict[str, Any]:
        if "encoder" in state.params:
            return batch
        if self._features is None:
            self._features = Features(state.model.encoder, self._dtype, is_cached=True)
        return _with_features(batch, self._features.of(batch["tiles"], batch["tile_count"]))

    def batch_shapes_fn(self, state: TrainState, batch: dict[str, Any]) -> dict[str, Any]:
        if "encoder" in state.params:
            return batch
        shape = *batch["tiles"].shape[:2], *state.frozen["encoder"]["positions"]["weight"].shape
        return _with_features(batch, np.broadcast_to(np.zeros((), self._dtype), shape))


def _with_features(batch: dict[str, Any], features: np.ndarray) -> dict[str, Any]:
    return {name: x for name, x in batch.items() if name != "tiles"} | {"features": features}
