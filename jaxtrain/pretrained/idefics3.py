"""Idefics3, which SmolVLM belongs to: a SigLIP encoder, a connector and a Llama. Imports no JAX."""

import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from PIL import Image

from jaxtrain.errors import ConfigError
from jaxtrain.models.transformer_config import TransformerConfig, VisionShape, block_config
from jaxtrain.pretrained import llama
from jaxtrain.pretrained.family import (
    PROCESSOR,
    Family,
    Files,
    PictureLimits,
    Tensor,
    Vision,
    check_common_settings,
    picture_settings,
    pixel_statistics,
    require,
    with_picture_settings,
)

_BORDER, _WHOLE = "<fake_token_around_image>", "<global-img>"
_LARGEST_SIDE = 4096  # The processor's own limit, whatever its settings say.

# What `transformers` assumes for a key that is absent.
_ENCODER_DEFAULTS = {
    "hidden_size": 1152, "intermediate_size": 3072, "num_hidden_layers": 12,
    "num_attention_heads": 16, "num_channels": 3, "image_size": 224, "patch_size": 32,
    "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6,
}  # fmt: skip
_PICTURE_DEFAULTS = {
    "size": {"longest_edge": 1456}, "max_image_size": {"longest_edge": 364},
    "do_image_splitting": True, "resample": 1, "rescale_factor": 1 / 255,
    "image_mean": [0.5] * 3, "image_std": [0.5] * 3,
}  # fmt: skip
_ACTIVATIONS: dict[str, Any] = {"gelu_pytorch_tanh": "gelu_tanh", "gelu": "gelu"}

_LANGUAGE_MODULES = {
    ours: theirs.replace("model.", "model.text_model.") for ours, theirs in llama.MODULES.items()
}
_ENCODER_MODULES = {
    "encoder": "model.vision_model",
    "blocks": "encoder.layers",
    "attention_norm": "layer_norm1",
    **{name: f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")},
    "mlp_norm": "layer_norm2",
    "up": "mlp.fc1",
    "down": "mlp.fc2",
    "final_norm": "post_layernorm",
    "patches": "embeddings.patch_embedding",
    "positions": "embeddings.position_embedding",
    "connector": "model.connector",
    "projection": "modality_projection.proj",
}


@dataclasses.dataclass(frozen=True)
class _Tiling:
    """A picture is scaled to `longest` and stretched to whole tiles. One more shows it whole."""

    longest: int
    tile: int
    tokens_per_tile: int
    is_split: bool
    resample: int
    token: str = "<image>"

    def text(self, height: int, width: int) -> str:
        rows, columns = self._grid(height, width)
        tokens = self.token * self.tokens_per_tile
        whole = f"{_BORDER}{_WHOLE}{tokens}{_BORDER}"
        if rows * columns == 1:
            return whole
        lines = (
            "".join(f"{_BORDER}<row_{row + 1}_col_{at + 1}>{tokens}" for at in range(columns))
            for row in range(rows)
        )
        return "\n".join([*lines, "", whole])

    def tiles(self, pixels: np.ndarray) -> np.ndarray:
        def resized(image: Image.Image, height: int, width: int) -> Image.Image:
            return image.resize((width, height), self.resample)

        size, side = pixels.shape[:2], self.tile
        rows, columns = self._grid(*size)
        scaled = resized(Image.fromarray(pixels), *self._scaled(*size))
        stretched = resized(scaled, rows * side, columns * side)
        tiles = np.asarray(stretched).reshape(rows, side, columns, side, 3).swapaxes(1, 2)
        tiles = tiles.reshape(-1, side, side, 3)
        if len(tiles) == 1:
            return tiles
        return np.concatenate([tiles, np.asarray(resized(stretched, side, side))[None]])

    def _scaled(self, height: int, width: int) -> tuple[int, int]:
        """The processor rounds at each of these steps, and so must this."""
        is_wide = width >= height
        height, width = _with_longest(height, width, self.longest)
        if is_wide:
            height = max(height + height % 2, 1)
        else:
            width = max(width + width % 2, 1)
        if max(height, width) > _LARGEST_SIDE:
            height, width = _with_longest(height, width, _LARGEST_SIDE)
        return max(height, 1), max(width, 1)

    def _grid(self, height: int, width: int) -> tuple[int, int]:
        """The rows and columns of tiles."""
        if not self.is_split:
            return 1, 1
        scaled = self._scaled(height, width)
        height, width = _with_longest(*scaled, math.ceil(max(scaled) / self.tile) * self.tile)
        return max(math.ceil(height / self.tile), 1), max(math.ceil(width / self.tile), 1)


def _with_longest(height: int, width: int, longest: int) -> tuple[int, int]:
    ratio = width / height
    return (int(longest / ratio), longest) if width >= height else (longest, int(longest * ratio))


def _read_config(config: Mapping[str, Any]) -> TransformerConfig:
    check_common_settings(config)
    text = config["text_config"]
    kind = text.get("model_type", "llama")
    require(kind == "llama", "text_config.model_type", kind)
    for key in ("qk_layer_norms", "use_resampler"):
        require(not text.get(key), f"text_config.{key}", text.get(key))
    tied = {"tie_word_embeddings": config.get("tie_word_embeddings", False)}
    return llama.FAMILY.read_config(text | tied)


def _read_shape(files: Files) -> VisionShape:
    config, pictures = files["config.json"], picture_settings(files, _PICTURE_DEFAULTS)
    vision = _ENCODER_DEFAULTS | config["vision_config"]
    require(vision["num_channels"] == 3, "vision_config.num_channels", vision["num_channels"])
    require(vision["hidden_act"] in _ACTIVATIONS, "vision_config.hidden_act", vision["hidden_act"])
    blocks = block_config(
        d_model=vision["hidden_size"],
        num_heads=vision["num_attention_heads"],
        num_layers=vision["num_hidden_layers"],
        d_ff=vision["intermediate_size"],
        norm="layernorm",
        activation=_ACTIVATIONS[vision["hidden_act"]],
        bias=True,
        norm_eps=vision["layer_norm_eps"],
    )
    sides = vision["image_size"], vision["patch_size"], config.get("scale_factor", 2)
    return VisionShape(
        blocks, *sides, *pixel_statistics(pictures), config.get("image_token_id", 128257)
    )


def _read_tiling(files: Files) -> _Tiling:
    shape, pictures = _read_shape(files), picture_settings(files, _PICTURE_DEFAULTS)
    side, tokens = pictures["max_image_size"]["longest_edge"], shape.tokens_per_tile
    stated = files[PROCESSOR].get("image_seq_len", tokens)
    if (side, stated) != (shape.tile, tokens):
        raise ConfigError(
            f"its processor has tiles of {side} pixels and {stated} tokens, but its encoder "
            f"{shape.tile} and {tokens}. Set max_image_size and image_seq_len to the encoder's."
        )
    longest = pictures["size"]["longest_edge"]
    return _Tiling(longest, side, tokens, pictures["do_image_splitting"], pictures["resample"])


def _capped(files: Files, limits: PictureLimits) -> Files:
    pictures, sides = (
        picture_settings(files, _PICTURE_DEFAULTS),
        [limits.size] if limits.size else [],
    )
    if limits.tiles:  # A square picture takes the most: a square of tiles, and the whole.
        sides.append(max(math.isqrt(limits.tiles - 1), 1) * _read_tiling(files).tile)
    if not (sides and limits.may_grow):
        sides.append(pictures["size"]["longest_edge"])
    pictures["size"] = {"longest_edge": min(sides)}
    return with_picture_settings(files, pictures)


def _write_config(shape: TransformerConfig) -> dict[str, Any]:
    shared = {"vocab_size": shape.vocab_size, "tie_word_embeddings": shape.tie_embeddings}
    return shared | {"text_config": shared | {"max_position_embeddings": shape.max_len}}


def _tensors(paths: Iterable[str]) -> dict[str, Tensor]:
    tensors = {}
    for path in paths:
        own = path.removeprefix("language/")
        modules = _ENCODER_MODULES if own == path else _LANGUAGE_MODULES
        [(name, tensor)] = llama.tensors([own], modules).items()
        tensors[name] = Tensor([path], tensor.transposed)
    return tensors


FAMILY = Family(
    model_type="idefics3",
    can_store=lambda shape: False,
    read_config=_read_config,
    write_config=_write_config,
    tensors=_tensors,
    vision=Vision(_read_shape, _read_tiling, _capped),
)
