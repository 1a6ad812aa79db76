"""Puts the weights of a model's folder, or of an adapter and its base, into a state."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtrain.core.state import TrainState
from jaxtrain.errors import ConfigError, DataError
from jaxtrain.models.lora import adapted_layers
from jaxtrain.models.packed_layers import packed_paths, with_rounding
from jaxtrain.models.weights import Read, fill_state, shapes_in, token_tables, with_new_rows
from jaxtrain.pretrained import hub
from jaxtrain.pretrained.adapter import Adapter, read_adapter
from jaxtrain.pretrained.source import ModelSource
from jaxtrain.pretrained.tokenizer_files import tokenizer_in
from jaxtrain.pretrained.weights import read_model

logger = logging.getLogger(__name__)


def fill_from_folder(state: TrainState, source: ModelSource) -> TrainState:
    """An adapter goes into the model's own adapters, or is merged if the model has none."""
    base = read_model(source)
    if unused := source.unused_settings():
        listed = ", ".join(f"{key}={value!r:.30}" for key, value in unused.items())
        logger.warning("jaxtrain does not use these settings of the model: %.600s", listed)
    if parts := source.unused_towers:
        logger.warning("Only the language model is used, and not: %s", ", ".join(parts))
    if not source.is_adapter:
        return fill(state, source, base)
    if source.wide_layers is not None:  # The adapter was trained on the base's 4-bit values.
        base = with_rounding(
            base, packed_paths(source.architecture.linear_layers(), source.wide_layers)
        )
    adapter = read_adapter(source.folder, source.architecture)
    shapes = shapes_in(source.architecture.bare_model())
    for path, (a, b) in adapter.layers.items():
        if (len(a), b.shape[1]) != shapes[f"{path}/kernel"]:
            raise DataError(
                f"The adapter {source.name} does not fit its base at {path}. Check "
                f"base_model_name_or_path in its {hub.ADAPTER_CONFIG}."
            )
    layers = adapted_layers(state.model)

    def read(path: str) -> np.ndarray:
        value = base(path)
        if path in adapter.token_rows:
            return _with_token_rows(value, shapes[path], adapter, path)
        if value.shape != shapes[path]:
            raise DataError(f"The adapter {source.name} adds tokens, but has no rows for {path}.")
        if layers or (factors := adapter.layers.get(path.removesuffix("/kernel"))) is None:
            return value
        return value.astype(np.float32) + adapter.scale * factors.a @ factors.b

    factors = _factors_for(layers, adapter) if layers else None
    return fill(state, source, read, factors, max(adapter.new_tokens, default=-1) + 1)


def fill(
    state: TrainState,
    source: ModelSource,
    read: Read,
    adapters: Mapping[str, np.ndarray] | None = None,
    trained_rows: int = 0,
) -> TrainState:
    """`state` with what `read` gives, and with rows for the tokens that the source lacks."""
    if tables := token_tables(state.model):
        theirs = tokenizer_in(source.folder)
        read = with_new_rows(read, tables, max(theirs.vocab_size, trained_rows) if theirs else None)
    return fill_state(state, read, adapters)


def _with_token_rows(
    table: np.ndarray, shape: tuple[int, ...], adapter: Adapter, path: str
) -> np.ndarray:
    """An embedding or a head, grown to `shape`, with the adapter's rows in it."""
    grown = np.zeros(shape, np.float32)
    grown[: table.shape[0], : table.shape[1]] = table
    by_token = grown.T if path.endswith("/kernel") else grown
    by_token[list(adapter.new_tokens)] = adapter.token_rows[path]
    return grown


def _factors_for(layers: dict[str, Any], adapter: Adapter) -> dict[str, np.ndarray]:
    """The adapter as parameters by path. Where its rank is lower, the rest starts as new."""
    random, arrays = np.random.default_rng(0), {}
    for path, (a, b) in adapter.layers.items():
        if path not in layers or layers[path].lora_b.shape[0] < len(b):
            raise ConfigError(
                f"model.pretrained has an adapter of rank {len(b)} on {path}, which model.lora "
                "leaves no place for. Leave model.lora out: the adapter brings its own."
            )
        spare = layers[path].lora_b.shape[0] - len(b)
        noise = random.uniform(-1, 1, (len(a), spare)) * len(a) ** -0.5
        b = b * (adapter.scale / layers[path].lora_scale)
        arrays[f"{path}/lora_a"] = np.hstack([a, noise])
        arrays[f"{path}/lora_b"] = np.pad(b, ((0, spare), (0, 0)))
    return arrays
