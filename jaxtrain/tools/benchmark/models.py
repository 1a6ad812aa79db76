"""Writes a built-in model for PyTorch: for `transformers`, or for the models in `pytorch/`.

Each function gives the keys of `job.json` that tell PyTorch's side what to open.
"""

from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

from jaxtrain.config.schema import Config
from jaxtrain.core.model_def import named_leaves
from jaxtrain.core.state import TrainState
from jaxtrain.errors import ConfigError
from jaxtrain.models.diffusion.transformer import DiffusionTransformer
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.lora import adapted_layers
from jaxtrain.models.weights import packed_shapes, stored_weights
from jaxtrain.pretrained import hub, own
from jaxtrain.pretrained.adapter import write_adapter
from jaxtrain.pretrained.export import adapter_of
from jaxtrain.pretrained.families import Architecture
from jaxtrain.pretrained.family import is_plain
from jaxtrain.pretrained.source import open_source
from jaxtrain.pretrained.weights import write_model


def fits_transformers(config: Config, model: Any, dropout: float) -> bool:
    """Whether `transformers` has a class that trains the very same parameters in the same way."""
    if not isinstance(model, Transformer) or dropout or config.model.freeze or model.new_tokens:
        return False
    shape, family = model.config, Architecture(model.config).family
    if family is own.FAMILY or family.stored_shape(shape) != shape:
        return False
    # Where three matrices are stored as one, neither Muon nor adapters would treat them apart.
    is_joined = len(next(iter(family.tensors(["blocks/0/q/kernel"]).values())).parts) > 1
    return not (is_joined and (config.optimizer.name == "muon" or config.model.lora))


def for_transformers(
    config: Config, model: Transformer, folder: Path, is_bfloat16: bool
) -> dict[str, Any]:
    """The model as a folder for `transformers`, and its adapters as one for PEFT."""
    adapter = None
    if config.model.lora:
        (adapter := folder / "adapter").mkdir()
        architecture = Architecture(model.config)
        write_adapter(adapter, adapter_of(model), architecture, hub.Source(""), "float32")
    pretrained = {
        "base": str(_base_folder(config, model, folder / "base")),
        "adapter": adapter and str(adapter),
        "dtype": "bfloat16" if config.model.frozen_dtype and is_bfloat16 else "float32",
    }
    library = "transformers with PEFT" if adapter else "transformers"
    return {"library": library, "pretrained": pretrained}


def _base_folder(config: Config, model: Transformer, spare: Path) -> Path:
    """A folder that `transformers` opens: the one that the run read, if it holds these weights."""
    if config.model.pretrained and not config.model.frozen_dtype:
        source = open_source(config.model.pretrained, weights=True)
        if not (source.is_run or source.is_adapter):
            return source.folder
    spare.mkdir()
    dtype = (
        "bfloat16" if config.model.frozen_dtype == "bfloat16" and config.model.lora else "float32"
    )
    write_model(spare, Architecture(model.config), stored_weights(model), dtype)
    return spare


def named_weights(model: nnx.Module) -> dict[str, np.ndarray]:
    """The parameters in float32, by dotted path."""
    flat = nnx.to_flat_state(nnx.state(model, nnx.Param))
    return {".".join(map(str, path)): np.array(value[...], np.float32) for path, value in flat}


def for_hand_written(state: TrainState, folder: Path) -> dict[str, Any]:
    """The model as arrays by name, with what the arrays alone do not say."""
    model = state.model
    shape = model.config
    is_new = shape.activation == "geglu" or shape.rope_kind != "llama3" or packed_shapes(model)
    if is_new or not is_plain(shape):
        raise ConfigError(
            "Only transformers has this model for PyTorch's side. Leave out model.dropout, "
            "model.freeze and tokenizer.add, and keep to the shape of a family that it has."
        )
    np.savez(folder / "weights.npz", allow_pickle=False, **named_weights(model))
    training = {
        "frozen": [path.replace("/", ".") for path in named_leaves(state.frozen)],
        "lora_scale": next((layer.lora_scale for layer in adapted_layers(model).values()), 0),
    }
    if isinstance(model, DiffusionTransformer):
        sizes = {"example": model.shape, "patch_size": model.patch_size}
        return {"library": "written by hand", "denoiser": training | sizes}
    tokens = {"new_tokens": model.new_tokens}
    return {"library": "written by hand", "transformer": training | tokens}
