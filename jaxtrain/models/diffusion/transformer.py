"""A diffusion transformer, made of the same blocks as the language model."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain.core import tuning
from jaxtrain.core.sharding import keep_rows_split
from jaxtrain.errors import ConfigError
from jaxtrain.models import wide_sums
from jaxtrain.models.blocks import (
    Block,
    BlockKeys,
    check_mesh,
    dropout_keys,
    make_attend,
    run_blocks,
)
from jaxtrain.models.hashed_random import key_stream, normal
from jaxtrain.models.layers import Linear, Norm
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.mixers import Attend
from jaxtrain.models.rotation import Rotation, make_rotation
from jaxtrain.models.transformer_config import TransformerConfig

_TIME_FREQUENCIES = np.geomspace(1, 200, 32, dtype=np.float32)
# A side has tens of patches where a text has thousands of tokens.
_ROPE_THETA = 100.0


def _dense(key: jax.Array, inputs: int, outputs: int) -> Linear:
    return Linear(normal(key, (inputs, outputs), inputs**-0.5), bias=True)


def _zeros(inputs: int, outputs: int) -> Linear:
    return Linear(jnp.zeros((inputs, outputs)), bias=True)


def _modulation(layer: Linear, condition: jax.Array, count: int) -> list[jax.Array]:
    """`count` arrays `[batch, 1, d_model]`, in float32 since their gradients sum over patches."""
    return jnp.split(wide_sums.widen(layer(condition))[:, None], count, axis=-1)


class ModulatedBlock(nnx.Module):
    """A `Block` whose input is scaled and shifted, and whose change is gated, row by row."""

    def __init__(self, config: TransformerConfig, keys: Iterator[jax.Array]) -> None:
        self.block = Block(config, keys)
        self.modulation = _zeros(config.d_model, 3 * config.d_model)

    def __call__(
        self,
        x: jax.Array,
        condition: jax.Array,
        attend: Attend,
        rotation: Rotation,
        *,
        keys: BlockKeys,
    ) -> jax.Array:
        """`x` is `[batch, length, d_model]`, and `condition` `[batch, d_model]`."""
        if tuning.gathers_weights():  # Else all blocks' modulations are gathered at the very end.
            x, condition = jax.lax.optimization_barrier((x, condition))
        scale, shift, gate = _modulation(self.modulation, condition, 3)
        # `h` stays in float32: a small change would not survive being added and taken off again.
        h = x * (1 + scale) + shift
        change = self.block(h, attend, rotation, keys=keys, dtype=x.dtype) - h
        return (x + (1 + gate) * change).astype(x.dtype)


class DiffusionTransformer(nnx.Module):
    """A `denoiser(x, t, context)` for images or latents, conditioned on text.

    Patches and text embeddings form one sequence with full attention. The time and the mean text
    embedding also modulate each block. A context holds `text_mask`, bool `[batch, length]`, and
    either `text_embeddings`, `[batch, length, text_width]`, or `text_tokens`, `[batch, length]`.

    Args:
        config: sizes the blocks. Its `max_len` is the text's length.
        shape: `(height, width, channels)` of one example.
        patch_size: the side of a patch.
        text_width: that of precomputed embeddings. Without it, the model has a text encoder: a
            causal `Transformer` of `text_layers` blocks, with the config's `vocab_size`.
        unconditional: the context that says nothing, without the batch axis. It is kept with the
            weights, so that guidance needs no other file.
    """

    def __init__(
        self,
        config: TransformerConfig,
        key: jax.Array,
        *,
        shape: tuple[int, int, int],
        patch_size: int,
        unconditional: Mapping[str, Any],
        text_width: int | None = None,
        text_layers: int = 1,
    ) -> None:
        check_patches(shape, patch_size)
        check_mesh(config)
        self.config, self.shape, self.patch_size = config, shape, patch_size
        self.deterministic = False
        keys = key_stream(key)
        width, patch_width = config.d_model, patch_size**2 * shape[2]
        patches = shape[0] * shape[1] // patch_size**2
        norm = functools.partial(
            Norm, width, centred=config.norm == "layernorm", bias=False, eps=config.norm_eps
        )

        self.empty_context = nnx.Dict(
            {name: nnx.Variable(jnp.asarray(value)) for name, value in unconditional.items()}
        )
        encoder = dataclasses.replace(config, num_layers=text_layers, attention="portable")
        self.text_encoder = None if text_width else Transformer(encoder, next(keys))
        self.embed_text = _dense(next(keys), text_width or width, width)
        self.text_norm = norm()
        self.embed_time = _dense(next(keys), 2 * len(_TIME_FREQUENCIES), width)
        self.mix = _dense(next(keys), width, width)
        self.embed_patches = _dense(next(keys), patch_width, width)
        self.embed_positions = nnx.Param(normal(next(keys), (patches, width), 0.3))
        self.blocks = nnx.List([ModulatedBlock(config, keys) for _ in range(config.num_layers)])
        self.final_norm = norm()
        self.final_modulation = _zeros(width, 2 * width)
        self.head = _zeros(width, patch_width)

    @property
    def unconditional(self) -> dict[str, jax.Array]:
        """For `diffusion_loss` and `guided_sample`."""
        return {name: self.empty_context[name][...] for name in self.empty_context}

    def __call__(
        self, x: jax.Array, t: jax.Array, context: Mapping[str, Any], key: jax.Array | None = None
    ) -> jax.Array:
        """The prediction for `x [batch, height, width, channels]` at `t [batch]`, shaped like `x`.

        `key` draws the dropout masks.
        """
        dtype, size = self.head.kernel[...].dtype, self.patch_size
        rows, columns, channels = self.shape[0] // size, self.shape[1] // size, self.shape[2]
        keys = dropout_keys(self.config, None if self.deterministic else key)

        mask = jnp.asarray(context["text_mask"], bool)
        if self.text_encoder is None:
            text = jnp.where(mask[..., None], context["text_embeddings"], 0).astype(dtype)
        else:
            text = self.text_encoder.hidden(context["text_tokens"], key=next(keys))
        text = self.text_norm(self.embed_text(text)) * mask[..., None]
        pooled = text.sum(1) / jnp.maximum(mask.sum(1, keepdims=True), 1).astype(dtype)
        angles = t[:, None] * _TIME_FREQUENCIES
        time = jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1).astype(dtype)
        condition = jax.nn.silu(self.mix(jax.nn.silu(self.embed_time(time) + pooled)))

        h = x.astype(dtype).reshape(-1, rows, size, columns, size * channels).swapaxes(2, 3)
        h = self.embed_patches(h.reshape(len(x), rows * columns, -1))
        h = wide_sums.add(h, self.embed_positions[...])
        h = keep_rows_split(jnp.concatenate([h, text], 1))
        # Padding is a segment of its own, which the rest cannot see.
        segments = jnp.pad(mask, [(0, 0), (rows * columns, 0)], constant_values=True)
        rotation = _grid_rotation(rows, columns, mask.shape[1], self.config.head_width)
        attend = make_attend(causal=False, segment_ids=segments.astype(jnp.int32))
        h = run_blocks(self.config, self.blocks, h, condition, attend, rotation, keys=keys)

        scale, shift = _modulation(self.final_modulation, condition, 2)
        h = self.head((self.final_norm(h[:, : rows * columns]) * (1 + scale) + shift).astype(dtype))
        return h.reshape(-1, rows, columns, size, size * channels).swapaxes(2, 3).reshape(x.shape)


def check_patches(shape: tuple[int, int, int], patch_size: int) -> None:
    """Raises a ConfigError unless patches of this size tile an example."""
    height, width, _ = shape
    if height % patch_size or width % patch_size:
        sizes = [str(n) for n in range(1, 33) if height % n == width % n == 0]
        raise ConfigError(
            f"model.patch_size is {patch_size}, which does not divide examples of {height} x "
            f"{width}. Use one of {', '.join(sizes)}."
        )


def _grid_rotation(rows: int, columns: int, text_length: int, head_width: int) -> Rotation:
    """Even frequencies rotate by a patch's row, and odd ones by its column. Text is not rotated."""
    positions = np.pad(np.indices((rows, columns)).reshape(2, -1), [(0, 0), (0, text_length)])
    cos, sin = make_rotation(jnp.asarray(positions), head_width, _ROPE_THETA)
    by_row = np.arange(head_width // 2) % 2 == 0
    return jnp.where(by_row, cos[:1], cos[1:]), jnp.where(by_row, sin[:1], sin[1:])
