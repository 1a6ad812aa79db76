"""The rotary settings of a `config.json`, read and written. Imports no JAX."""

import math
from collections.abc import Mapping
from typing import Any

from jaxtrain.models.transformer_config import Rotary
from jaxtrain.pretrained.family import require

_LENGTH = "original_max_position_embeddings"
# In the order of `TransformerConfig.rope_scaling`.
_SCALING_KEYS = {
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", _LENGTH),
    "linear": ("factor",),
    "yarn": ("factor", "beta_slow", "beta_fast", _LENGTH, "attention_factor"),
}
_KNOWN_KEYS = {
    *(key for keys in _SCALING_KEYS.values() for key in keys),
    *("rope_type", "type", "rope_theta", "partial_rotary_factor", "mscale", "mscale_all_dim"),
    *("mrope_section", "mrope_interleaved"),  # For text, a position's three axes are the same.
}


def rotary_settings(source: Mapping[str, Any], own: Mapping[str, Any] | None) -> dict[str, Any]:
    """The settings `own` of a kind of layer, with what older files have at the top of `source`."""
    given = {key: value for key, value in (own or {}).items() if value is not None}
    for key, value in given.items():
        require(
            key in _KNOWN_KEYS or (key, value) == ("truncate", True), f"the rotary {key}", value
        )
    above = {key: source[key] for key in ("rope_theta", "partial_rotary_factor") if source.get(key)}
    settings = {"rope_theta": 10000.0, "rope_type": given.pop("type", "default"), **above, **given}
    if settings["rope_type"] in ("llama3", "yarn"):
        length = source.get(_LENGTH) or given.get(_LENGTH) or source["max_position_embeddings"]
        settings[_LENGTH] = length
    return settings


def read_rotary(settings: Mapping[str, Any], head_dim: int) -> Rotary:
    """What `rotary_settings` come to for heads of `head_dim`."""
    kind, theta = settings["rope_type"], float(settings["rope_theta"])
    width = int(head_dim * settings.get("partial_rotary_factor", 1))
    require(kind in ("default", "proportional", *_SCALING_KEYS), "rope_scaling's rope_type", kind)
    if (
        kind == "proportional"
    ):  # Gemma 4 keeps the whole head's frequencies, and stops the low ones.
        return Rotary(head_dim, theta, (float(settings.get("factor", 1)),), "linear", width // 2)
    require(0 < width <= head_dim and width % 2 == 0, "partial_rotary_factor", width / head_dim)
    if kind == "default":
        require(settings.get("factor", 1) == 1, "a rotary factor without a rope_type", settings)
        return Rotary(width, theta)
    if kind == "yarn":
        settings = {
            "beta_slow": 1,
            "beta_fast": 32,
            "attention_factor": _gain(settings),
            **settings,
        }
    return Rotary(width, theta, tuple(float(settings[key]) for key in _SCALING_KEYS[kind]), kind)


def write_scaling(rotary: Rotary) -> dict[str, Any] | None:
    """The value of `rope_scaling`."""
    if rotary.scaling is None:
        return None
    pairs = zip(_SCALING_KEYS[rotary.kind], rotary.scaling, strict=True)
    return {"rope_type": rotary.kind, **{key: int(x) if key == _LENGTH else x for key, x in pairs}}


def _gain(settings: Mapping[str, Any]) -> float:
    """YaRN's gain on queries and keys, where the file does not state it."""
    growth = 0.1 * math.log(max(settings["factor"], 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return (1 + growth * settings["mscale"]) / (1 + growth * settings["mscale_all_dim"])
    return 1 + growth
