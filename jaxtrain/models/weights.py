"""A model's weights as host arrays by path, fetched one at a time."""

import dataclasses
from collections.abc import Callable, Mapping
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
from jaxtrain.models.lora import adapted_layers, is_adapter

Read = Callable[[str], np.ndarray]
"""Gives the parameter at a path."""


@dataclasses.dataclass(frozen=True)
class Weights:
    """A model's shape, and `read(path)`, which gives one of its parameters. It has no adapters."""

    shape: TransformerConfig
    read: Read


def parameter_shapes(shape: TransformerConfig) -> dict[str, tuple[int, ...]]:
    """The paths and shapes of a transformer's parameters. Nothing is allocated."""
    model = nnx.eval_shape(lambda: Transformer(shape, jax.random.key(0)))
    return {path: leaf.shape for path, leaf in _arrays(model).items()}


def _arrays(model: nnx.Module) -> dict[str, Any]:
    return named_leaves(nnx.to_pure_dict(nnx.state(model)))


def weights_of(model: Transformer) -> Weights:
    """A transformer's shape, and its `merged_weights`."""
    return Weights(model.config, merged_weights(model))


def stored_weights(model: nnx.Module) -> Read:
    """Any model's parameters in float32, adapters among them. The model may be sharded."""
    arrays = _arrays(model)

    def read(path: str) -> np.ndarray:
        if path not in arrays:
            raise ConfigError(f"The pretrained model has no {path}, which this model needs.")
        array = arrays[path]
        if not getattr(array, "is_fully_addressable", True):
            array = multihost_utils.process_allgather(array, tiled=True)
        return np.asarray(array).astype(np.float32)

    return read


def merged_weights(model: nnx.Module) -> Read:
    """Any model's weights in float32, with its adapters merged in. The model may be sharded."""
    fetch, layers = stored_weights(model), adapted_layers(model)

    def read(path: str) -> np.ndarray:
        layer, slash, leaf = path.rpartition("/")
        if leaf != "kernel" or layer not in layers:
            return fetch(path)
        kernel = fetch(path)
        change = fetch(f"{layer}{slash}lora_a") @ fetch(f"{layer}{slash}lora_b")
        return kernel + layers[layer].lora_scale * change.reshape(kernel.shape)

    return read


def fill_state(
    state: TrainState, read: Read, adapters: Mapping[str, np.ndarray] | None = None
) -> TrainState:
    """`state` with what `read` gives in place of its parameters and their average.

    Its adapters stay, except for those that `adapters` has by path.

    Each tensor goes straight to the devices that hold its shards, and the array that it replaces
    is deleted, so `state` cannot be used afterwards. Its leaves may also be bare shapes.
    """

    def fill(path: Any, old: Any) -> Any:
        name = path_name(path)
        value = (adapters or {}).get(name) if is_adapter(name) else read(name)
        if value is None:
            return old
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
