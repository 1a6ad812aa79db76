"""The parts that a family of models chooses its blocks from.

A part holds no arrays. It builds layers, which the block holds under their own names, so that
parameters have short paths such as `blocks/0/q/kernel`. Checkpoints and users' patterns name those.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.core import tuning
from jaxtrain.models.attention.attend import by_kv_head
from jaxtrain.models.hashed_random import normal
from jaxtrain.models.layers import ACTIVATIONS, Linear, Norm, unit_rms
from jaxtrain.models.mixers import Attend, Attention, AttentionToEncoder, OfPrompt
from jaxtrain.models.rotation import Rotation, make_rotation, rotate
from jaxtrain.models.transformer_config import Rotary, TransformerConfig
from jaxtrain.models.wide_sums import widen

Layers = dict[str, nnx.Module | None]
Keys = Iterator[jax.Array]


class EncoderOutput(NamedTuple):
    """An encoder's output, `[batch, positions, d_model]`, and which of it is no padding."""

    vectors: jax.Array
    mask: jax.Array | None = None


class Context(NamedTuple):
    """What a part may need besides its input, which has `length` positions a row.

    Attributes:
        positions: `[batch or 1, length]`, for a layer with a rotation of its own.
        shared: the keys and values that layers leave for later ones, by name.
        layer_input: this layer's own embedding of the tokens, `[batch, length, width]`.
    """

    length: int
    attend: Attend
    rotation: Rotation | None
    encoded: EncoderOutput | None
    positions: jax.Array | None
    shared: dict[str, tuple[jax.Array, jax.Array]]
    layer_input: jax.Array | None


class BlockPart(Protocol):
    """One residual branch of a block. It must be hashable, as a frozen dataclass is."""

    def build(self, config: TransformerConfig, keys: Keys) -> Layers:
        """Its layers, by the names that they get in the block."""

    def __call__(self, block: Any, x: jax.Array, context: Context) -> jax.Array:
        """Maps `[batch * length, d_model]` to the same shape, with the layers of `block`."""


@dataclasses.dataclass(frozen=True)
class SelfAttention:
    """Multi-head attention among a row's positions: `q`, `k`, `v`, `out` and any head norms.

    Attributes:
        window, rotary, head_dim, kv_heads: this layer's own, in place of the config's.
        scale: multiplies the scores, in place of `head_dim ** -0.5`.
        offset_norms: the head norms multiply by `1 + scale`.
        is_gated: `q` is twice as wide, and each head's second half gates its output.
        normal_values: values have a root mean square of 1.
        keys_are_values: there is no `v`; values are the output of `k`.
        leaves, takes: the name under which it leaves its keys and values for later layers, or
            under which it finds an earlier layer's, and has none of its own.
    """

    window: int | None = None
    rotary: Rotary | None = None
    head_dim: int | None = None
    kv_heads: int | None = None
    scale: float | None = None
    offset_norms: bool = False
    is_gated: bool = False
    normal_values: bool = False
    keys_are_values: bool = False
    leaves: str | None = None
    takes: str | None = None

    def build(self, config: TransformerConfig, keys: Keys) -> Layers:
        width = self.head_dim or config.head_width
        heads = {"q": config.num_heads * (1 + self.is_gated)}
        for name in "" if self.takes else "k" if self.keys_are_values else "kv":
            heads[name] = self.kv_heads or config.kv_heads
        layers = _attention_layers(config, keys, "", heads, width)
        for name in "q" if self.takes else "qk":
            norm = _head_norm(config, width, self.offset_norms) if config.qk_norm else None
            layers[f"{name}_norm"] = norm
        return layers

    def __call__(self, block: Any, x: jax.Array, context: Context) -> jax.Array:
        config, rotation = block.config, context.rotation
        width = self.head_dim or config.head_width
        if self.rotary and context.positions is not None:
            rotation = make_rotation(context.positions, *self.rotary)

        def by_head(y: jax.Array, width: int = width) -> jax.Array:
            return y.reshape(len(x) // context.length, context.length, -1, width)

        def placed(y: jax.Array, name: str) -> jax.Array:
            y = getattr(block, f"{name}_norm")(y) if config.qk_norm else y
            return y if rotation is None else rotate(y, rotation)

        q, *gate = jnp.split(
            by_head(block.q(x), width * (1 + self.is_gated)), 1 + self.is_gated, -1
        )
        if self.takes:
            k, v = context.shared[self.takes]
        else:
            k = by_head(block.k(x))
            v = k if self.keys_are_values else by_head(block.v(x))
            k, v = placed(k, "k"), unit_rms(v, config.norm_eps) if self.normal_values else v
        if self.leaves:
            context.shared[self.leaves] = k, v
        q = placed(q, "q") if self.scale is None else placed(q, "q") * (self.scale * width**0.5)
        out = context.attend(Attention(config.attention, self.window or config.window), q, k, v)
        return block.out((out * jax.nn.sigmoid(*gate) if gate else out).reshape(len(x), -1))


@dataclasses.dataclass(frozen=True)
class CrossAttention:
    """Multi-head attention to an encoder's output: `cross_q`, `cross_k`, `cross_v`, `cross_out`."""

    def build(self, config: TransformerConfig, keys: Keys) -> Layers:
        heads = {"q": config.num_heads, "k": config.kv_heads, "v": config.kv_heads}
        return _attention_layers(config, keys, "cross_", heads, config.head_width)

    def __call__(self, block: Any, x: jax.Array, context: Context) -> jax.Array:
        head_width, encoded = block.config.head_width, None
        if context.encoded is not None:
            vectors, mask = context.encoded
            flat, rows = vectors.reshape(-1, vectors.shape[-1]).astype(x.dtype), vectors.shape[:2]
            k, v = (f(flat).reshape(*rows, -1, head_width) for f in (block.cross_k, block.cross_v))
            mask = jnp.ones(rows, bool) if mask is None else mask
            encoded = OfPrompt(by_kv_head(k), by_kv_head(v), mask)
        q = block.cross_q(x).reshape(len(x) // context.length, context.length, -1, head_width)
        return block.cross_out(context.attend(AttentionToEncoder(encoded), q).reshape(len(x), -1))


@dataclasses.dataclass(frozen=True)
class FeedForward:
    """`up`, the config's activation, any `gate`, and `down`. `width` replaces `d_ff`."""

    width: int | None = None

    def build(self, config: TransformerConfig, keys: Keys) -> Layers:
        width = self.width or config.d_ff

        def widening() -> Linear:
            return from_residual(config, next(keys), width, config.bias)

        gate = widening() if config.is_gated else None
        return {"gate": gate, "up": widening(), "down": to_residual(config, next(keys), width)}

    def __call__(self, block: Any, x: jax.Array, context: Context) -> jax.Array:
        activate = ACTIVATIONS[block.config.activation]
        if block.gate is None:
            return block.down(activate(block.up(x)))

        def gated(gate: jax.Array, up: jax.Array) -> jax.Array:
            # A CPU would round to 16 bits after each operation, which takes longer than they do.
            return (activate(widen(gate) if tuning.on_cpu() else gate) * up).astype(up.dtype)

        if not block.config.remat:  # Keeps its two inputs for the backward pass, and nothing more.
            gated = jax.checkpoint(gated)
        return block.down(gated(block.gate(x), block.up(x)))


def make_norm(config: TransformerConfig) -> Norm:
    """The config's norm over `d_model`."""
    centred = config.norm == "layernorm"
    return Norm(config.d_model, centred=centred, bias=centred and config.bias, eps=config.norm_eps)


def make_offset_norm(config: TransformerConfig) -> Norm:
    """RMSNorm over `d_model` that multiplies by `1 + scale`."""
    return _head_norm(config, config.d_model, offset=True)


@dataclasses.dataclass(frozen=True)
class BlockParts:
    """What a block is made of. The defaults are GPT-2's and Llama's.

    Attributes:
        mixer: lets a row's positions see each other.
        feed_forward: works on each position alone.
        cross_attention: if given, comes between those two.
        norm: builds each norm over `d_model`.
        norm_place: `before` each part; `around` it, so on its output too, as in Gemma; or `after`
            the sum of its input and its output, as in BART.
        finish: if given, maps the block's output once more. It is no residual branch.
    """

    mixer: BlockPart = SelfAttention()
    feed_forward: BlockPart = FeedForward()
    cross_attention: BlockPart | None = None
    norm: Callable[[TransformerConfig], nnx.Module] = make_norm
    norm_place: Literal["before", "around", "after"] = "before"
    finish: BlockPart | None = None

    def in_order(self) -> dict[str, BlockPart]:
        """The parts, by what the names of their norms start with, as in `attention_norm`."""
        parts = {"attention": self.mixer, "cross": self.cross_attention, "mlp": self.feed_forward}
        return {name: part for name, part in parts.items() if part is not None}


def _attention_layers(
    config: TransformerConfig, keys: Keys, prefix: str, heads: dict[str, int], width: int
) -> Layers:
    bias = config.bias or config.qkv_bias
    layers: Layers = {
        prefix + name: from_residual(config, next(keys), count * width, bias)
        for name, count in heads.items()
    }
    return layers | {f"{prefix}out": to_residual(config, next(keys), config.num_heads * width)}


def _head_norm(config: TransformerConfig, width: int, offset: bool) -> Norm:
    return Norm(width, centred=False, bias=False, eps=config.norm_eps, offset=offset)


def from_residual(config: TransformerConfig, key: jax.Array, outputs: int, bias: bool) -> Linear:
    """A new layer that reads the residual stream."""
    return Linear(normal(key, (config.d_model, outputs), config.init_std), bias=bias)


def to_residual(config: TransformerConfig, key: jax.Array, inputs: int) -> Linear:
    """A new layer that writes to it."""
    std = config.init_std / math.sqrt(2 * config.num_layers)
    return Linear(normal(key, (inputs, config.d_model), std), bias=config.bias, tensor_axis=0)
