"""The parts that a family of models chooses its blocks from.

A part holds no arrays. It builds layers, which the block holds under their own names, so that
parameters have short paths such as `blocks/0/q/kernel`. Checkpoints and users' patterns name those.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, Protocol

import jax
from flax import nnx

from jaxtrain.core import tuning
from jaxtrain.models.attention.attend import masked_attention
from jaxtrain.models.hashed_random import normal
from jaxtrain.models.layers import ACTIVATIONS, Linear, Norm, Rotation, rotate
from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.models.wide_sums import widen

Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""Takes q, k and v as `[batch, length, heads, head_dim]`, and gives an array shaped like q."""

Layers = dict[str, nnx.Module | None]
Keys = Iterator[jax.Array]


class EncoderOutput(NamedTuple):
    """An encoder's output, `[batch, positions, d_model]`, and which of it is no padding."""

    vectors: jax.Array
    mask: jax.Array | None = None


class Context(NamedTuple):
    """What a part may need besides its input, which has `length` positions a row."""

    length: int
    attend: Attend
    rotation: Rotation | None
    encoded: EncoderOutput | None


class BlockPart(Protocol):
    """One residual branch of a block. It must be hashable, as a frozen dataclass is."""

    def build(self, config: TransformerConfig, keys: Keys) -> Layers:
        """Its layers, by the names that they get in the block."""

    def __call__(self, block: Any, x: jax.Array, context: Context) -> jax.Array:
        """Maps `[batch * length, d_model]` to the same shape, with the layers of `block`."""


@dataclasses.dataclass(frozen=True)
class SelfAttention:
    """Multi-head attention among a row's positions: `q`, `k`, `v`, `out` and any head norms."""

    def build(self, config: TransformerConfig, keys: Keys) -> Layers:
        norms = {name: _head_norm(config) for name in ("q_norm", "k_norm")}
        return _attention_layers(config, keys, "") | norms

    def __call__(self, block: Any, x: jax.Array, context: Context) -> jax.Array:
        by_head = (len(x) // context.length, context.length, -1, block.config.head_width)
        q, k, v = (layer(x).reshape(by_head) for layer in (block.q, block.k, block.v))
        if block.q_norm is not None:
            q, k = block.q_norm(q), block.k_norm(k)
        if context.rotation is not None:
            q, k = rotate(q, context.rotation), rotate(k, context.rotation)
        return block.out(context.attend(q, k, v).reshape(len(x), -1))


@dataclasses.dataclass(frozen=True)
class CrossAttention:
    """Multi-head attention to an encoder's output: `cross_q`, `cross_k`, `cross_v`, `cross_out`."""

    def build(self, config: TransformerConfig, keys: Keys) -> Layers:
        return _attention_layers(config, keys, "cross_")

    def __call__(self, block: Any, x: jax.Array, context: Context) -> jax.Array:
        if context.encoded is None:
            raise TypeError("This block attends to an encoder. Pass it that encoder's output.")
        (vectors, mask), head_width = context.encoded, block.config.head_width
        rows, positions, width = vectors.shape
        q = block.cross_q(x).reshape(rows, context.length, -1, head_width)
        k, v = (
            layer(vectors.reshape(-1, width).astype(x.dtype)).reshape(
                rows, positions, -1, head_width
            )
            for layer in (block.cross_k, block.cross_v)
        )
        visible = None if mask is None else mask[:, None].repeat(context.length, axis=1)
        return block.cross_out(masked_attention(q, k, v, visible).reshape(len(x), -1))


@dataclasses.dataclass(frozen=True)
class FeedForward:
    """`up`, the config's activation and `down`; for `swiglu`, a `gate` too."""

    def build(self, config: TransformerConfig, keys: Keys) -> Layers:
        def widening() -> Linear:
            return _from_residual(config, next(keys), config.d_ff, config.bias)

        gate = widening() if config.activation == "swiglu" else None
        return {
            "gate": gate,
            "up": widening(),
            "down": _to_residual(config, next(keys), config.d_ff),
        }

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
    """

    mixer: BlockPart = SelfAttention()
    feed_forward: BlockPart = FeedForward()
    cross_attention: BlockPart | None = None
    norm: Callable[[TransformerConfig], nnx.Module] = make_norm
    norm_place: Literal["before", "around", "after"] = "before"

    def in_order(self) -> dict[str, BlockPart]:
        """The parts, by what the names of their norms start with, as in `attention_norm`."""
        parts = {"attention": self.mixer, "cross": self.cross_attention, "mlp": self.feed_forward}
        return {name: part for name, part in parts.items() if part is not None}


def _attention_layers(config: TransformerConfig, keys: Keys, prefix: str) -> Layers:
    q_width, kv_width = (n * config.head_width for n in (config.num_heads, config.kv_heads))
    bias, widths = config.bias or config.qkv_bias, {"q": q_width, "k": kv_width, "v": kv_width}
    layers: Layers = {
        prefix + name: _from_residual(config, next(keys), width, bias)
        for name, width in widths.items()
    }
    return layers | {f"{prefix}out": _to_residual(config, next(keys), q_width)}


def _head_norm(config: TransformerConfig) -> Norm | None:
    if not config.qk_norm:
        return None
    return Norm(config.head_width, centred=False, bias=False, eps=config.norm_eps)


def _from_residual(config: TransformerConfig, key: jax.Array, outputs: int, bias: bool) -> Linear:
    return Linear(normal(key, (config.d_model, outputs), config.init_std), bias=bias)


def _to_residual(config: TransformerConfig, key: jax.Array, inputs: int) -> Linear:
    std = config.init_std / math.sqrt(2 * config.num_layers)
    return Linear(normal(key, (inputs, config.d_model), std), bias=config.bias, tensor_axis=0)
