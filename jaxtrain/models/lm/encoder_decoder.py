"""BART: a `Transformer` whose blocks also attend to an encoder of the prompt."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.core.sharding import keep_rows_split
from jaxtrain.models import wide_sums
from jaxtrain.models.block_parts import BlockParts, CrossAttention, EncoderOutput, Keys, make_norm
from jaxtrain.models.blocks import Block, check_mesh, dropout_keys, make_attend, run_blocks
from jaxtrain.models.hashed_random import key_stream, normal
from jaxtrain.models.layers import Table, dropout
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.mixers import Attend
from jaxtrain.models.transformer_config import TransformerConfig

_FIRST_POSITION = 2


class Stack(nnx.Module):
    """Learned `positions`, a `norm` and `blocks`, whose own norms come after each sum."""

    def __init__(self, config: TransformerConfig, parts: BlockParts, keys: Keys) -> None:
        check_mesh(config)
        self.config, size = config, (config.max_len + _FIRST_POSITION, config.d_model)
        self.positions = Table(normal(next(keys), size, config.init_std))
        self.norm = make_norm(config)
        self.blocks = nnx.List([Block(config, keys, parts) for _ in range(config.num_layers)])

    def __call__(
        self,
        x: jax.Array,
        positions: jax.Array | None,
        attend: Attend,
        key: jax.Array | None,
        encoded: EncoderOutput | None = None,
        *,
        is_cached: bool = False,
    ) -> jax.Array:
        positions = jnp.arange(x.shape[1])[None] if positions is None else positions
        keys: Iterator[jax.Array | None] = dropout_keys(self.config, key)
        places = wide_sums.lookup(self.positions.weight[...], positions + _FIRST_POSITION)
        x = self.norm(wide_sums.add(x, places))
        x = keep_rows_split(dropout(x, self.config.dropout, next(keys)))
        if not is_cached:
            return run_blocks(self.config, self.blocks, x, attend, None, encoded, keys=keys)
        for block in self.blocks:
            x = block(x, attend, None, encoded)
        return x


class EncoderDecoder(Transformer):
    """An `encoder` and a `decoder`, which share `embed_tokens` with each other and the output.

    `config` describes the decoder. Its `variant` has the encoder's `num_layers`, `num_heads` and
    `d_ff`, and the `start_ids` with which every answer begins.
    """

    def __init__(self, config: TransformerConfig, key: jax.Array) -> None:
        settings, keys = dict(config.variant or {}), key_stream(key)
        self.config, self.deterministic = config, False
        self.start_ids = tuple(settings.pop("start_ids"))
        size = config.vocab_size, config.d_model
        self.embed_tokens = nnx.Param(normal(next(keys), size, config.init_std), tensor_axis=0)
        self.head = None
        parts = BlockParts(norm_place="after")
        self.encoder = Stack(dataclasses.replace(config, **settings), parts, keys)
        self.decoder = Stack(
            config, dataclasses.replace(parts, cross_attention=CrossAttention()), keys
        )

    def encode(
        self,
        tokens: jax.Array,
        mask: jax.Array,
        soft_tokens: jax.Array | None = None,
        key: jax.Array | None = None,
    ) -> EncoderOutput:
        """What the decoder attends to, for prompts `[batch, length]` that are real under `mask`."""
        attend = make_attend(causal=False, segment_ids=mask.astype(jnp.int32))
        key = None if self.deterministic or key is None else jax.random.fold_in(key, 1)
        return EncoderOutput(self.encoder(self.embed(tokens, soft_tokens), None, attend, key), mask)

    def hidden(  # type: ignore[override]
        self,
        tokens: jax.Array,
        *,
        encoded: EncoderOutput | None = None,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        key: jax.Array | None = None,
        attends: Sequence[Attend] | None = None,
    ) -> jax.Array:
        """The decoder's output. Only a cache that has read `encoded` can do without it."""
        attend: Any = attends[0] if attends else make_attend(causal=True, segment_ids=segment_ids)
        key = None if self.deterministic else key
        return self.decoder(
            self.embed(tokens), positions, attend, key, encoded, is_cached=bool(attends)
        )
