"""A transformer's weights as host arrays by path, fetched one at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils

from jaxtrain.core.model_def import named_leaves, path_name
from jaxtrain.core.state import TrainState
from jaxtrain.errors import ConfigError
from jaxtrain.models.lm.transformer import Transformer, TransformerConfig
from jaxtrain.models.lora import linear_layers


@dataclasses.dataclass(frozen=True)
class Weights:
    """A model's shape, and `read(path)`, which gives one of its parameters. It has no adapters."""

    shape: TransformerConfig
    read: Callable[[str], np.ndarray]


def parameter_shapes(shape: TransformerConfig) -> dict[str, tuple[int, ...]]:
    """The paths and shapes of a transformer's parameters. Nothing is allocated."""
    model = nnx.eval_shape(lambda: Transformer(shape, jax.random.key(0)))
    return {path: leaf.shape for path, leaf in _arrays(model).items()}


def _arrays(model: Transformer) -> dict[str, Any]:
    return named_leaves(nnx.to_pure_dict(nnx.state(model)))


def weights_of(model: Transformer) -> Weights:
    """A model's weights in float32, with its adapters merged in. The model may be sharded."""
    arrays, layers = _arrays(model), linear_layers(model)

    def fetch(path: str) -> np.ndarray:
        array = arrays[path]
        if not getattr(array, "is_fully_addressable", True):
            array = multihost_utils.process_allgather(array, tiled=True)
        return np.asarray(array).astype(np.float32)

    def read(path: str) -> np.ndarray:
        layer, _, leaf = path.rpartition("/")
        if leaf != "kernel" or f"{layer}/lora_a" not in arrays:
            return fetch(path)
        change = fetch(f"{layer}/lora_a") @ fetch(f"{layer}/lora_b")
        return fetch(path) + layers[layer].lora_scale * change

    return Weights(model.config, read)


def fill_state(state: TrainState, weights: Weights) -> TrainState:
    """`state` with `weights` in place of its parameters and their average; adapters stay.

    Each tensor goes straight to the devices that hold its shards, and the array that it replaces
    is deleted, so `state` cannot be used afterwards. Its leaves may also be bare shapes.
    """

    def fill(path: Any, old: Any) -> Any:
        name = path_name(path)
        if name.endswith(("/lora_a", "/lora_b")):
            return old
        value = weights.read(name)
        if name == "embed_positions":  # A shorter context uses the first positions.
            value = value[: old.shape[0]]
        if value.shape != old.shape:
            raise ConfigError(
                f"The pretrained {name} is {value.shape}, but the model's is {old.shape}."
            )
        sharding, dtype = old.sharding, old.dtype
        if isinstance(old, jax.Array):
            old.delete()
        return jax.make_array_from_callback(
            value.shape, sharding, lambda index: value[index].astype(dtype, order="C")
        )

    params, frozen = (jax.tree.map_with_path(fill, tree) for tree in (state.params, state.frozen))
    ema = None if state.ema is None else jax.tree.map(jnp.copy, params)
    return state.replace(params=params, frozen=frozen, ema=ema)
