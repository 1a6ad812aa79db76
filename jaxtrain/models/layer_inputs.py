"""Gemma 4's embeddings for each layer, and the end of a block that takes its own in."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.models import wide_sums
from jaxtrain.models.block_parts import Context, Keys, Layers, from_residual, make_norm, to_residual
from jaxtrain.models.hashed_random import normal
from jaxtrain.models.layers import ACTIVATIONS, Norm, Table
from jaxtrain.models.transformer_config import TransformerConfig


@dataclasses.dataclass(frozen=True)
class Embedding:
    """How a model's tokens become vectors.

    Attributes:
        is_scaled: they are multiplied by the root of `d_model`, as in Gemma.
        layer_width: that of a further embedding for each layer, if any.
    """

    is_scaled: bool = False
    layer_width: int = 0


class LayerEmbeddings(nnx.Module):
    """For each layer, a token's row of a `table` plus a `projection` of its usual embedding."""

    def __init__(self, config: TransformerConfig, keys: Keys, width: int) -> None:
        self.width, size = width, config.num_layers * width
        self.table = Table(normal(next(keys), (config.vocab_size, size), config.init_std))
        self.projection = from_residual(config, next(keys), size, False)
        self.norm = Norm(width, centred=False, bias=False, eps=config.norm_eps)

    def __call__(self, tokens: jax.Array, x: jax.Array) -> tuple[jax.Array, ...]:
        """`[batch, length, width]` for each layer, from tokens and their embeddings `x`."""
        by_layer = (*tokens.shape, -1, self.width)
        rows = wide_sums.lookup(self.table.weight[...], tokens).reshape(by_layer)
        projected = self.projection(x.reshape(tokens.size, -1)) * x.shape[-1] ** -0.5
        both = self.norm(projected.reshape(by_layer)) + rows * self.width**0.5
        return jnp.unstack(both * 0.5**0.5, axis=2)


@dataclasses.dataclass(frozen=True)
class LayerInput:
    """Adds the layer's own embedding of `width`, if any, through a gate. Then scales the stream."""

    width: int

    def build(self, config: TransformerConfig, keys: Keys) -> Layers:
        layers: Layers = {"output_scale": Table(jnp.ones(1), is_frozen=True)}
        if self.width:
            layers["input_gate"] = from_residual(config, next(keys), self.width, False)
            layers["input_out"] = to_residual(config, next(keys), self.width)
            layers["input_norm"] = make_norm(config)
        return layers

    def __call__(self, block: Any, x: jax.Array, context: Context) -> jax.Array:
        if context.layer_input is not None:
            gate = ACTIVATIONS[block.config.activation](block.input_gate(x))
            x += block.input_norm(block.input_out(gate * context.layer_input.reshape(gate.shape)))
        return x * block.output_scale.weight[...].astype(x.dtype)
