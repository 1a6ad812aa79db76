"""The list of families, and the way between a `config.json` and a shape. Imports no JAX."""

from collections.abc import Mapping
from typing import Any

from jaxtrain.errors import ConfigError
from jaxtrain.models.pretrained import gpt2, llama, own, qwen2, qwen3
from jaxtrain.models.pretrained.family import IMPLEMENTED, Family
from jaxtrain.models.pretrained.own import RUN_SETTINGS as RUN_SETTINGS
from jaxtrain.models.pretrained.own import shape_keys as shape_keys
from jaxtrain.models.transformer_config import TransformerConfig

FAMILIES = (gpt2.FAMILY, llama.FAMILY, qwen2.FAMILY, qwen3.FAMILY, own.FAMILY)
"""A shape is written in the first that can store it. The last stores any."""

OWN_FAMILY = own.FAMILY.model_type
"""The `model_type` of a shape that `transformers` has no class for."""


# Keys of a `config.json` that are checked but never written, or that change no output.
_UNDERSTOOD = (
    "model_type", "attention_bias", "mlp_bias", "layer_types", "rope_parameters", "sliding_window",
    "max_window_layers", "dtype", "torch_dtype", "transformers_version", "transformers.js_config",
    "initializer_range", "pretraining_tp", "is_llama_config", "n_ctx", "id2label", "label2id",
    "task_specific_params", "reorder_and_upcast_attn",
)  # fmt: skip


def family_named_in(source: Mapping[str, Any], name: str) -> Family:
    """The family of a `config.json`. `name` names the model in errors."""
    model_type = source.get("model_type")
    for family in FAMILIES:
        if family.model_type == model_type:
            return family
    known = ", ".join(family.model_type for family in FAMILIES if family is not own.FAMILY)
    advice = " To train it on pictures, set recipe=vlm." if "vision_config" in source else ""
    raise ConfigError(f"{name} has model_type {model_type!r}. jaxtrain opens: {known}.{advice}")


def read_shape(source: Mapping[str, Any], name: str) -> TransformerConfig:
    """The shape that a `config.json` describes. `name` names the model in errors.

    Raises:
        ConfigError: for another family, or a setting that is not implemented.
    """
    family = family_named_in(source, name)
    try:
        return family.read_config(source)
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None
    except (KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"{name}: config.json has a missing or malformed key ({error})."
        ) from None


def unread_settings(source: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a `config.json` that are on and that no shape holds, such as dropout."""
    family = family_named_in(source, "The model")
    read = {*family.write_config(family.read_config(source)), *IMPLEMENTED, *_UNDERSTOOD}
    return {
        key: value
        for key, value in source.items()
        if value
        and (key not in read or key.endswith("_pdrop"))
        and not key.startswith(("_", "summary_", "jaxtrain_"))
    }


def family_of(shape: TransformerConfig) -> Family:
    """The family in which a shape is written."""
    return next(family for family in FAMILIES if family.can_store(shape))


def write_shape(shape: TransformerConfig) -> dict[str, Any]:
    """The `config.json` of a shape."""
    family = family_of(shape)
    return {"model_type": family.model_type, **family.write_config(shape)}
