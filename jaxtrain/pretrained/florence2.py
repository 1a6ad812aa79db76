"""Florence-2: a DaViT, a projector, and BART's encoder and decoder. Imports no JAX."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from jaxtrain.errors import ConfigError
from jaxtrain.models.transformer_config import (
    DavitShape,
    DavitStage,
    TransformerConfig,
    block_config,
)
from jaxtrain.pretrained.family import (
    Family,
    Files,
    PictureLimits,
    Tensor,
    Vision,
    check_common_settings,
    layer_paths,
    picture_settings,
    pixel_statistics,
    require,
    torch_name,
    with_picture_settings,
)

# What `transformers` assumes for a key that is absent.
_TEXT_DEFAULTS = {
    "vocab_size": 50265, "max_position_embeddings": 1024, "d_model": 1024, "encoder_layers": 12,
    "encoder_ffn_dim": 4096, "encoder_attention_heads": 16, "decoder_layers": 12,
    "decoder_ffn_dim": 4096, "decoder_attention_heads": 16, "bos_token_id": 0,
    "decoder_start_token_id": 2,
}  # fmt: skip
_STAGE_DEFAULTS = {  # In the order of `DavitStage`.
    "embed_dim": (128, 256, 512, 1024), "depths": (1, 1, 9, 1), "num_heads": (4, 8, 16, 32),
    "num_groups": (4, 8, 16, 32), "patch_size": (7, 3, 3, 3), "patch_stride": (4, 2, 2, 2),
    "patch_padding": (3, 1, 1, 1), "patch_prenorm": (False, True, True, True),
}  # fmt: skip
_PICTURE_DEFAULTS = {
    "resample": 3, "rescale_factor": 1 / 255, "do_center_crop": True,
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}  # fmt: skip
_IMPLEMENTED_TEXT = {
    "model_type": "bart", "activation_function": "gelu", "scale_embedding": False,
    "normalize_before": False, "add_final_layer_norm": False, "tie_word_embeddings": True,
}  # fmt: skip
_IMPLEMENTED_VISION = {"in_channels": 3, "activation_function": "gelu"}

_LANGUAGE = {
    "language": "model.language_model",
    "embed_tokens": "shared",
    "positions": "embed_positions",
    "norm": "layernorm_embedding",
    "blocks": "layers",
    **{name: f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")},
    **{f"cross_{name}": f"encoder_attn.{name}_proj" for name in ("q", "k", "v", "out")},
    "attention_norm": "self_attn_layer_norm",
    "cross_norm": "encoder_attn_layer_norm",
    "mlp_norm": "final_layer_norm",
    "up": "fc1",
    "down": "fc2",
}
_CONNECTOR = {
    "connector": "model.multi_modal_projector",
    "rows": "image_position_embed.row_embeddings",
    "columns": "image_position_embed.column_embeddings",
    "frames": "visual_temporal_embed.pos_idx_to_embed!",
    "projection": "image_projection",
    "norm": "image_proj_norm",
}
_DAVIT_BLOCK = {
    "attention_conv": "conv1", "attention_norm": "norm1", "mlp_conv": "conv2", "mlp_norm": "norm2",
    "up": "ffn.fc1", "down": "ffn.fc2",
}  # fmt: skip
_IN_STAGE = re.compile(r"encoder/stages/(\d+)/(?:downsampling|blocks/(\d+))/(.*)")


@dataclasses.dataclass(frozen=True)
class _Stretching:
    """A picture is stretched to one tile."""

    tile: int
    tokens_per_tile: int
    resample: int
    token: str = "<image>"

    def text(self, height: int, width: int) -> str:
        return self.token * self.tokens_per_tile

    def tiles(self, pixels: np.ndarray) -> np.ndarray:
        return np.asarray(Image.fromarray(pixels).resize((self.tile,) * 2, self.resample))[None]


def _check(section: str, settings: Mapping[str, Any], implemented: Mapping[str, Any]) -> None:
    for key, value in implemented.items():
        require(settings.get(key, value) == value, section + key, settings.get(key))


def _read_config(config: Mapping[str, Any]) -> TransformerConfig:
    if "dim_embed" in config["vision_config"]:
        raise ConfigError(
            "it has Florence-2's older layout, which needs remote code. Use "
            "florence-community/Florence-2-base, or that publisher's -large, -base-ft or -large-ft."
        )
    check_common_settings(config)
    _check("", config, {"tie_word_embeddings": True})
    _check("text_config.", text := _TEXT_DEFAULTS | config["text_config"], _IMPLEMENTED_TEXT)

    def sizes(half: str) -> dict[str, Any]:
        keys = {"num_layers": "layers", "num_heads": "attention_heads", "d_ff": "ffn_dim"}
        return {ours: text[f"{half}_{theirs}"] for ours, theirs in keys.items()}

    start_ids = [text["decoder_start_token_id"], text["bos_token_id"]]
    return TransformerConfig(
        text["vocab_size"],
        text["max_position_embeddings"],
        text["d_model"],
        **sizes("decoder"),
        positions="learned",
        norm="layernorm",
        activation="gelu",
        bias=True,
        variant=sizes("encoder") | {"start_ids": start_ids},
    )


def _read_shape(files: Files) -> DavitShape:
    config, pictures = files["config.json"], picture_settings(files, _PICTURE_DEFAULTS)
    _check(
        "vision_config.", vision := _STAGE_DEFAULTS | config["vision_config"], _IMPLEMENTED_VISION
    )
    size, ratio = pictures["size"], vision.get("mlp_ratio", 4)
    if pictures["do_center_crop"] or size["height"] != size["width"]:
        raise ConfigError(
            "its processor crops, or has no square size. jaxtrain implements neither."
        )
    columns = zip(*(vision[key] for key in _STAGE_DEFAULTS), strict=True)
    stages = tuple(DavitStage._make([*own, int(own[0] * ratio)]) for own in columns)
    return DavitShape(
        block_config(d_model=1, num_heads=1, num_layers=1, d_ff=1),
        stages,
        size["height"],
        *pixel_statistics(pictures),
        token_id=config.get("image_token_id", 51289),
        window=vision.get("window_size", 12),
        qkv_bias=vision.get("qkv_bias", True),
        places=vision.get("max_position_embeddings", 50),
        frames=vision.get("max_temporal_embeddings", 100),
    )


def _read_tiling(files: Files) -> _Stretching:
    shape, pictures = _read_shape(files), picture_settings(files, _PICTURE_DEFAULTS)
    if (stated := pictures.get("image_seq_length")) != shape.tokens_per_tile:
        raise ConfigError(
            f"its processor has an image_seq_length of {stated}, but pictures of {shape.tile} "
            f"pixels give {shape.tokens_per_tile} tokens. Correct it."
        )
    return _Stretching(shape.tile, shape.tokens_per_tile, pictures["resample"])


def _capped(files: Files, limits: PictureLimits) -> Files:
    pictures, shape = picture_settings(files, _PICTURE_DEFAULTS), _read_shape(files)
    if limits.size and (limits.size < shape.tile or limits.may_grow):
        pictures["size"] = {"height": limits.size, "width": limits.size}
        pictures["image_seq_length"] = dataclasses.replace(shape, tile=limits.size).tokens_per_tile
    return with_picture_settings(files, pictures)


def _tensors(paths: Iterable[str]) -> dict[str, Tensor]:
    return {_name(path): Tensor([path], path.endswith("/kernel")) for path in paths}


def _name(path: str) -> str:
    if path == "language/embed_tokens":
        return "model.language_model.shared.weight"
    if not (found := _IN_STAGE.fullmatch(path)):
        modules = _CONNECTOR if path.startswith("connector/") else _LANGUAGE
        return torch_name(path, modules).removesuffix("!.weight")
    stage, block, rest = found.groups()
    if block is None:
        return f"model.vision_tower.convs.{stage}.{torch_name(rest, {})}"
    pair, (kind, attention) = (
        int(block) // 2,
        [("spatial", "window"), ("channel",) * 2][int(block) % 2],
    )
    modules = _DAVIT_BLOCK | {"qkv": f"{attention}_attn.qkv", "out": f"{attention}_attn.proj"}
    return f"model.vision_tower.blocks.{stage}.{pair}.{kind}_block.{torch_name(rest, modules)}"


def _linear_layers(shape: TransformerConfig) -> list[str]:
    names, depth = ["q", "k", "v", "out", "up", "down"], (shape.variant or {})["num_layers"]
    crossing = [*names, *(f"cross_{name}" for name in names[:4])]
    halves = {"encoder": [names] * depth, "decoder": [crossing] * shape.num_layers}
    return [f"{half}/{path}" for half, blocks in halves.items() for path in layer_paths(blocks)]


FAMILY = Family(
    model_type="florence2",
    can_store=lambda shape: False,
    read_config=_read_config,
    write_config=lambda shape: {"text_config": {"vocab_size": shape.vocab_size}},
    tensors=_tensors,
    linear_layers=_linear_layers,
    ignored_suffixes=("coder.embed_tokens.weight",),  # Copies of the shared table.
    vision=Vision(_read_shape, _read_tiling, _capped),
    has_encoder=True,
)
