"""An encoder of tiles and a connector, whose vectors stand among a language model's tokens."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.core.products import linear
from jaxtrain.models import wide_sums
from jaxtrain.models.attention.attend import attention
from jaxtrain.models.block_parts import make_norm
from jaxtrain.models.blocks import (
    Block,
    check_mesh,
    make_attend,
    run_blocks,
)
from jaxtrain.models.davit import Davit, Projector
from jaxtrain.models.hashed_random import key_stream, normal
from jaxtrain.models.layers import Linear, Table
from jaxtrain.models.lm.encoder_decoder import EncoderDecoder
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.mixers import Attend
from jaxtrain.models.transformer_config import DavitShape, VisionShape


class Encoder(nnx.Module):
    """A vision transformer, as SigLIP's."""

    def __init__(self, shape: VisionShape, key: jax.Array) -> None:
        self.shape, config = shape, shape.blocks
        check_mesh(config)
        keys = key_stream(key)
        width, patch, std = config.d_model, shape.patch, config.init_std
        count = (shape.tile // patch) ** 2
        self.patches = Table(normal(next(keys), (width, 3, patch, patch), std), bias=True)
        self.positions = Table(normal(next(keys), (count, width), std), bias=False)
        self.blocks = nnx.List([Block(config, keys) for _ in range(config.num_layers)])
        self.final_norm = make_norm(config)

    def __call__(self, tiles: jax.Array, attend: Attend | None = None) -> jax.Array:
        """Maps `uint8[count, tile, tile, 3]` to `[count, patches, width]`."""
        shape, config, weight = self.shape, self.shape.blocks, self.patches.weight[...]
        assert self.patches.bias is not None
        patch, side = shape.patch, shape.tile // shape.patch
        pixels = tiles[:, : side * patch, : side * patch].astype(jnp.float32)
        pixels = (pixels - jnp.array(shape.mean)) / jnp.array(shape.std)
        patches = pixels.reshape(-1, side, patch, side, patch, 3).transpose(0, 1, 3, 5, 2, 4)
        patches = patches.reshape(-1, 3 * patch**2).astype(weight.dtype)
        x = linear(patches, weight.reshape(len(weight), -1).T)
        x = wide_sums.add(x.reshape(len(tiles), side**2, -1), self.patches.bias[...])
        x = wide_sums.add(x, self.positions.weight[...])
        attend = attend or make_attend(causal=False)
        return self.final_norm(run_blocks(config, self.blocks, x, attend))

    def portably(self, tiles: jax.Array) -> jax.Array:
        """As a call, but with portable attention: choosing a fused kernel needs all processes."""
        # Taking a tile's scores whole is nearly three times as quick on a CPU as in blocks.
        patches = (self.shape.tile // self.shape.patch) ** 2
        return self(tiles, lambda _, *qkv: attention(*qkv, causal=False, block=patches))


class Connector(nnx.Module):
    """Joins each square of neighbouring patches into one vector of the language model's width."""

    def __init__(self, shape: VisionShape, d_model: int, key: jax.Array) -> None:
        self.side, self.merge = shape.tile // shape.patch // shape.merge, shape.merge
        inputs = shape.blocks.d_model * shape.merge**2
        self.projection = Linear(normal(key, (inputs, d_model), inputs**-0.5), bias=False)

    def __call__(self, features: jax.Array) -> jax.Array:
        """Maps `[rows, tiles, patches, width]` to `[rows, tokens of all tiles, d_model]`."""
        kernel, side, merge = self.projection.kernel[...], self.side, self.merge
        squares = features.reshape(-1, side, merge, side, merge, features.shape[-1]).swapaxes(2, 3)
        vectors = self.projection(squares.reshape(-1, len(kernel)).astype(kernel.dtype))
        return vectors.reshape(len(features), -1, kernel.shape[1])


class VisionLanguageModel(nnx.Module):
    """An `encoder`, a `connector` and a `language` model, which is a `Transformer`."""

    def __init__(
        self, language: Transformer, shape: VisionShape | DavitShape, key: jax.Array
    ) -> None:
        encoder_key, connector_key = jax.random.split(key)
        parts: Any = (Davit, Projector) if isinstance(shape, DavitShape) else (Encoder, Connector)
        self.language = language
        self.encoder = parts[0](shape, encoder_key)
        self.connector = parts[1](shape, language.config.d_model, connector_key)

    def __call__(self, tokens: jax.Array, tiles: jax.Array, **prompt: jax.Array) -> jax.Array:
        """Logits `[rows, length, vocab_size]`.

        Args:
            tokens: `[rows, length]`, as the model's processor gives them, or the decoder's.
            tiles: `uint8[rows, count, tile, tile, 3]`. Those that no token stands for are unseen.
            prompt: for a language model with an encoder, its `sources` and their `source_mask`.
        """
        seen = self.seen({"inputs": tokens, **prompt}, self.encode(tiles))
        return self.language.logits(self.language.hidden(seen.pop("inputs"), **seen))

    def seen(
        self, batch: Mapping[str, Any], features: jax.Array, key: jax.Array | None = None
    ) -> dict[str, Any]:
        """The language model's `inputs`, and its `soft_tokens` or what it has `encoded`."""
        soft, language = self.connector(features), self.language
        if not isinstance(language, EncoderDecoder):
            return {"inputs": self.numbered(batch["inputs"]), "soft_tokens": soft}
        encoded = language.encode(self.numbered(batch["sources"]), batch["source_mask"], soft, key)
        return {"inputs": batch["inputs"], "encoded": encoded}

    def encode(self, tiles: jax.Array) -> jax.Array:
        """Maps `uint8[rows, count, tile, tile, 3]` to `[rows, count, patches, width]`."""
        features = self.encoder(tiles.reshape(-1, *tiles.shape[2:]))
        return features.reshape(*tiles.shape[:2], *features.shape[1:])

    def numbered(self, tokens: Any) -> Any:
        """`[..., length]` with the pictures' tokens as -1, -2 and so on. NumPy stays NumPy."""
        is_soft = tokens == self.encoder.shape.token_id
        return tokens * ~is_soft - is_soft.cumsum(-1) * is_soft
