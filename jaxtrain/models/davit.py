"""Florence-2's encoder of pictures, DaViT by Ding et al. (2022), and its projector."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain.core import tuning
from jaxtrain.models import wide_sums
from jaxtrain.models.attention.attend import attention
from jaxtrain.models.block_parts import Keys
from jaxtrain.models.blocks import run_blocks
from jaxtrain.models.hashed_random import key_stream, normal
from jaxtrain.models.layers import Linear, Norm, Table, gelu
from jaxtrain.models.transformer_config import DavitShape, DavitStage

_STD = 0.02


def _linear(keys: Keys, inputs: int, outputs: int, bias: bool = True) -> Linear:
    return Linear(normal(next(keys), (inputs, outputs), _STD), bias=bias)


def _norm(width: int) -> Norm:
    return Norm(width, centred=True, bias=True, eps=1e-5)


class Downsampling(nnx.Module):
    """A strided convolution, with a norm before or after it."""

    def __init__(self, stage: DavitStage, inputs: int, keys: Keys) -> None:
        self.stage, size = stage, (stage.width, inputs, stage.patch, stage.patch)
        self.conv = Table(normal(next(keys), size, _STD), bias=True)
        self.norm = _norm(inputs if stage.norm_first else stage.width)

    def __call__(self, x: jax.Array) -> jax.Array:
        stage, weight = self.stage, self.conv.weight[...]
        assert self.conv.bias is not None
        x = jax.lax.conv_general_dilated(
            (self.norm(x) if stage.norm_first else x).astype(weight.dtype),
            weight.transpose(2, 3, 1, 0),
            (stage.stride,) * 2,
            [(stage.padding,) * 2] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        x = wide_sums.add(x, self.conv.bias[...])
        return x if stage.norm_first else self.norm(x)


def _with_neighbours(x: jax.Array, conv: Table) -> jax.Array:
    """`x` plus its depthwise convolution of 3 by 3, as a sum of shifts, which XLA fuses."""
    assert conv.bias is not None
    (_, height, width, _), taps = x.shape, tuning.stored(conv.weight[...][:, 0].transpose(1, 2, 0))
    padded = tuning.stored(jnp.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]))
    # `x` itself is read from the padded copy, or XLA computes it again from the first block on.
    total = wide_sums.widen(conv.bias[...])
    for row, column in np.ndindex(3, 3):
        shifted = wide_sums.widen(padded[:, row : row + height, column : column + width])
        total += shifted * (wide_sums.widen(taps[row, column]) + (row == column == 1))
    return tuning.stored(total.astype(x.dtype))


class DavitBlock(nnx.Module):
    """Attention within square windows, or without a `window` among groups of channels."""

    def __init__(self, stage: DavitStage, window: int | None, qkv_bias: bool, keys: Keys) -> None:
        self.stage, self.window, width = stage, window, stage.width
        self.attention_conv = Table(normal(next(keys), (width, 1, 3, 3), _STD), bias=True)
        self.mlp_conv = Table(normal(next(keys), (width, 1, 3, 3), _STD), bias=True)
        self.attention_norm, self.mlp_norm = _norm(width), _norm(width)
        self.qkv, self.out = _linear(keys, width, 3 * width, qkv_bias), _linear(keys, width, width)
        self.up, self.down = _linear(keys, width, stage.inner), _linear(keys, stage.inner, width)

    def __call__(self, x: jax.Array, keys: Any = None) -> jax.Array:
        """Maps `[count, height, width, channels]` to the same shape."""
        x = _with_neighbours(x, self.attention_conv)
        h = self.attention_norm(x.reshape(-1, x.shape[-1])).reshape(x.shape)
        mixed = self._in_windows(h, self.window) if self.window else self._among_channels(h)
        x = _with_neighbours(
            x + self.out(mixed.reshape(-1, x.shape[-1])).reshape(x.shape), self.mlp_conv
        )
        h = self.mlp_norm(x.reshape(-1, x.shape[-1]))
        return x + self.down(gelu(self.up(h))).reshape(x.shape)

    def _in_windows(self, x: jax.Array, side: int) -> jax.Array:
        """The zeros that fill the last windows are attended to, as they were in training."""
        count, height, width, channels = x.shape
        x = jnp.pad(x, [(0, 0), (0, -height % side), (0, -width % side), (0, 0)])
        windows = x.reshape(count, x.shape[1] // side, side, -1, side, channels).swapaxes(2, 3)
        qkv = self.qkv(tuning.stored(windows).reshape(-1, channels))
        by_head = qkv.reshape(-1, side**2, 3, self.stage.heads, channels // self.stage.heads)
        mixed = attention(*jnp.unstack(by_head, axis=2), causal=False, block=side**2)
        mixed = tuning.stored(mixed).reshape(windows.shape).swapaxes(2, 3)
        return mixed.reshape(x.shape)[:, :height, :width]

    def _among_channels(self, x: jax.Array) -> jax.Array:
        count, groups, channels = len(x), self.stage.groups, x.shape[-1]
        qkv = self.qkv(x.reshape(-1, channels)).reshape(count, -1, 3, groups, channels // groups)
        q, k, v = (tuning.stored(one.swapaxes(1, 2)) for one in jnp.unstack(qkv, axis=2))
        scores = jnp.einsum("bgnc,bgnd->bgcd", q, k, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(scores * q.shape[2] ** -0.5).astype(v.dtype)
        return tuning.stored(v @ tuning.stored(weights.mT)).swapaxes(1, 2)


class Stage(nnx.Module):
    """`downsampling`, and then blocks that attend within windows and among channels in turn."""

    def __init__(self, shape: DavitShape, stage: DavitStage, inputs: int, keys: Keys) -> None:
        self.downsampling = Downsampling(stage, inputs, keys)
        windows = [shape.window, None] * stage.depth
        self.blocks = nnx.List([DavitBlock(stage, one, shape.qkv_bias, keys) for one in windows])


class Davit(nnx.Module):
    """Stages of fewer and fewer positions, with more and more channels."""

    def __init__(self, shape: DavitShape, key: jax.Array) -> None:
        self.shape, keys = shape, key_stream(key)
        inputs = [3, *(stage.width for stage in shape.stages)]
        pairs = zip(shape.stages, inputs, strict=False)
        self.stages = nnx.List([Stage(shape, stage, count, keys) for stage, count in pairs])

    def __call__(self, tiles: jax.Array) -> jax.Array:
        """Maps `uint8[count, tile, tile, 3]` to `[count, patches, width]`."""
        x = (tiles.astype(jnp.float32) - jnp.array(self.shape.mean)) / jnp.array(self.shape.std)
        for stage in self.stages:
            x = run_blocks(self.shape.blocks, stage.blocks, stage.downsampling(x))
        return x.reshape(len(x), -1, x.shape[-1])

    portably = __call__


class Projector(nnx.Module):
    """Adds the patches' places, puts their mean before them, and projects each to `d_model`."""

    def __init__(self, shape: DavitShape, d_model: int, key: jax.Array) -> None:
        self.side, width, keys = shape.side, shape.stages[-1].width, key_stream(key)
        self.rows = Table(normal(next(keys), (shape.places, width // 2), _STD))
        self.columns = Table(normal(next(keys), (shape.places, width - width // 2), _STD))
        # Sines and cosines of a video's frames. A picture is frame 0.
        self.frames = Table(jnp.zeros((shape.frames, width)).at[:, 1::2].set(1), is_frozen=True)
        self.projection, self.norm = _linear(keys, width, d_model, bias=False), _norm(d_model)

    def __call__(self, features: jax.Array) -> jax.Array:
        """Maps `[rows, 1, patches, width]` to `[rows, 1 + patches, d_model]`."""
        rows, columns = (table.weight[...][: self.side] for table in (self.rows, self.columns))
        places = jnp.hstack([jnp.tile(columns, (self.side, 1)), rows.repeat(self.side, axis=0)])
        x = wide_sums.widen(features[:, 0]) + places + self.frames.weight[...][0]
        x = jnp.concatenate([x.mean(1, keepdims=True), x], axis=1).astype(self.norm.scale.dtype)
        return self.norm(self.projection(x.reshape(-1, x.shape[-1]))).reshape(*x.shape[:2], -1)
