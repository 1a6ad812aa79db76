"""The language model of a checkpoint that also holds towers for pictures or sound. No JAX."""

import re
from collections.abc import Mapping
from typing import Any

from jaxtrain.pretrained import hub

WRAPPER = "jaxtrain_wrapper"
"""In the `text_config`: the `model_type` of the model around it."""

_LANGUAGE = re.compile(r"^(model\.)?language_model\.(model\.)?")
_TOWERS = re.compile(
    r"(?:model\.)?(vision_tower|multi_modal_projector|visual|audio_tower|embed_vision|embed_audio"
    r"|mtp)\."
)
_SHARED_KEYS = (*hub.TOKEN_IDS, "tie_word_embeddings", "quantization_config", "auto_map")


def text_config(config: Mapping[str, Any], model_type: str) -> dict[str, Any]:
    """The `config.json` that the language model, usually a `model_type`, would have alone."""
    text = config.get("text_config")
    shared = {key: config[key] for key in _SHARED_KEYS if config.get(key) is not None}
    own = text if isinstance(text, dict) else {}
    return {"model_type": model_type, **own, **shared, WRAPPER: config["model_type"]}


def text_name(name: str) -> str:
    """What a tensor's name would be in that model alone.

    >>> text_name("language_model.model.norm.weight"), text_name("language_model.lm_head.weight")
    ('model.norm.weight', 'lm_head.weight')
    """
    if not _LANGUAGE.match(name):
        return name
    rest = _LANGUAGE.sub("", name)
    return rest if rest.startswith("lm_head.") else f"model.{rest}"


def tower_of(name: str) -> str | None:
    """The part outside the language model that a tensor belongs to, if any."""
    return found[1] if (found := _TOWERS.match(name)) else None
