"""A model's weights as host arrays by path, fetched one at a time."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils

from jaxtrain.core.model_def import named_leaves, path_name
from jaxtrain.core.state import TrainState
from jaxtrain.errors import ConfigError
from jaxtrain.models import nf4
from jaxtrain.models.lora import adapted_layers, is_adapter, linear_layers, with_new_tokens

Read = Callable[[str], np.ndarray]
"""Gives the parameter at a path."""

_SCALES = "_scales"  # Follows the path of a packed kernel.


def shapes_in(model: nnx.Module) -> dict[str, tuple[int, ...]]:
    """The paths and shapes of any model's parameters, unpacked and without its adapters."""
    packed = packed_shapes(model)
    scales = {path + _SCALES for path in packed}
    return {
        path: packed.get(path, leaf.shape)
        for path, leaf in _arrays(model).items()
        if not is_adapter(path) and path not in scales
    }


def packed_shapes(model: nnx.Module) -> dict[str, tuple[int, ...]]:
    """The shapes of the kernels that are held at 4 bits, by path."""
    shapes = {path: getattr(x, "packed_shape", None) for path, x in linear_layers(model).items()}
    return {f"{path}/kernel": shape for path, shape in shapes.items() if shape}


def _arrays(model: nnx.Module) -> dict[str, Any]:
    return named_leaves(nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.RngState))))


def stored_weights(model: nnx.Module) -> Read:
    """Any model's parameters in float32, adapters among them. The model may be sharded."""
    arrays, packed = _arrays(model), packed_shapes(model)

    def read(path: str) -> np.ndarray:
        if path not in arrays:
            raise ConfigError(f"The pretrained model has no {path}, which this model needs.")
        if path in packed:
            codes, scales = on_host(arrays[path]), on_host(arrays[path + _SCALES])
            return np.array(nf4.unpack(packed[path], codes, scales, np.float32)).T
        return on_host(arrays[path]).astype(np.float32)

    return read


def on_host(array: Any) -> np.ndarray:
    """All of an array. If it spans processes, each of them must ask."""
    if not getattr(array, "is_fully_addressable", True):
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def merged_weights(model: nnx.Module) -> Read:
    """Any model's weights in float32, with its adapters merged in. The model may be sharded."""
    fetch, layers, tables = stored_weights(model), adapted_layers(model), token_tables(model)

    def read(path: str) -> np.ndarray:
        if layers and (table := tables.get(path)):
            merged = fetch(path)
            table.by_token(merged)[table.ids] += fetch(table.adapter)
            return merged
        layer, slash, leaf = path.rpartition("/")
        if leaf != "kernel" or layer not in layers:
            return fetch(path)
        kernel = fetch(path)
        change = fetch(f"{layer}{slash}lora_a") @ fetch(f"{layer}{slash}lora_b")
        return kernel + layers[layer].lora_scale * change.reshape(kernel.shape)

    return read


class TokenTable(NamedTuple):
    """An embedding or a head that has new tokens: their ids, and the path of their adapter."""

    ids: list[int]
    adapter: str
    vocab_size: int
    is_head: bool

    def by_token(self, array: np.ndarray) -> np.ndarray:
        """A view of the parameter as `[tokens, d_model]`, or of that as the parameter."""
        return array.T if self.is_head else array


def token_tables(model: nnx.Module) -> dict[str, TokenTable]:
    """Any model's parameters that have rows for `new_tokens`, by path."""
    tables = {}
    for prefix, module in with_new_tokens(model).items():
        ids, size = list(module.new_tokens), module.config.vocab_size
        tables[f"{prefix}embed_tokens"] = TokenTable(ids, f"{prefix}lora_tokens", size, False)
        if module.head is not None:
            tables[f"{prefix}head/kernel"] = TokenTable(ids, f"{prefix}lora_head", size, True)
    return tables


def with_new_rows(read: Read, tables: Mapping[str, TokenTable], known: int | None) -> Read:
    """`read`, grown to the `tables`. A token past the `known` ones starts as their mean."""

    def grown(path: str) -> np.ndarray:
        if (table := tables.get(path)) is None:
            return read(path)
        old = table.by_token(read(path)).astype(np.float32)
        mean = old[:known].mean(0, np.float64).astype(np.float32)
        rows = np.vstack([old, np.tile(mean, (max(table.vocab_size - len(old), 0), 1))])
        rows[[id_ for id_ in table.ids if id_ >= (known or len(old))]] = mean
        return table.by_token(rows)

    return grown


def fill_state(
    state: TrainState, read: Read, adapters: Mapping[str, np.ndarray] | None = None
) -> TrainState:
    """`state` with what `read` gives in place of its parameters and their average.

    Its adapters stay, except for those that `adapters` has by path.

    Each tensor goes straight to the devices that hold its shards, and the array that it replaces
    is deleted, so `state` cannot be used afterwards. Its leaves may also be bare shapes.
    """
    params, frozen = (fill_tree(tree, read, adapters) for tree in (state.params, state.frozen))
    ema = None if state.ema is None else jax.tree.map(jnp.copy, params)
    return state.replace(params=params, frozen=frozen, ema=ema)


def fill_tree(tree: Any, read: Read, adapters: Mapping[str, np.ndarray] | None = None) -> Any:
    """As `fill_state`, for one of a state's trees."""
    names = set(named_leaves(tree))
    packed = functools.lru_cache(1)(lambda name: jax.device_get(nf4.quantize(read(name))))

    def value_of(name: str) -> np.ndarray | None:
        if is_adapter(name):
            return (adapters or {}).get(name)
        if (kernel := name.removesuffix(_SCALES)).endswith("kernel") and kernel + _SCALES in names:
            return packed(kernel)[name != kernel]
        return read(name)

    def fill(path: Any, old: Any) -> Any:
        name = path_name(path)
        value = value_of(name)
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

    return jax.tree.map_with_path(fill, tree)
