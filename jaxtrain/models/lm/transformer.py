"""One causal transformer that can be GPT-2-shaped, Llama-shaped or anything between."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain.core.sharding import keep_rows_split
from jaxtrain.errors import ConfigError
from jaxtrain.models import wide_sums
from jaxtrain.models.block_parts import BlockParts
from jaxtrain.models.blocks import (
    Block,
    Sharing,
    check_mesh,
    dropout_keys,
    make_attend,
    run_blocks,
)
from jaxtrain.models.hashed_random import key_stream, normal
from jaxtrain.models.layer_inputs import Embedding, LayerEmbeddings
from jaxtrain.models.layers import Linear, dropout
from jaxtrain.models.mixers import Attend
from jaxtrain.models.rotation import make_rotation
from jaxtrain.models.transformer_config import TransformerConfig


class Transformer(nnx.Module):
    """A decoder-only language model that computes in the dtype of its parameters.

    A call maps tokens `[batch, length]` to logits `[batch, length, vocab_size]`, which are
    `hidden(tokens) @ output_matrix()`, under any `logit_cap`. Its dropout is drawn from the `key`
    of a call, and is off without one or after `eval()`.

    The parameters, by the paths that `freeze` and `lora.targets` match:

    - `embed_tokens`, `[vocab_size, d_model]`, and for learned positions `embed_positions`,
      `[max_len, d_model]`.
    - Under `blocks/0`, `blocks/1` and so on: `attention_norm`, `q`, `k`, `v`, `out`, `mlp_norm`,
      `up` and `down`; `gate` for `swiglu`; `q_norm` and `k_norm` for `qk_norm`.
    - `final_norm`, and `head` unless the embeddings are tied.

    A linear layer has a `kernel`, `[inputs, outputs]`, a norm has a `scale`, and either may have a
    `bias`.

    `new_tokens` may be set to the ids whose rows `add_lora` is to train. It keeps what they gain in
    `lora_tokens` and, for an untied head, `lora_head`, each `[len(new_tokens), d_model]`.

    Args:
        config: the model's shape, kept as `model.config`.
        key: draws the initial weights, in float32.
        parts: what each block is made of, where a family differs from the config's own blocks.
        embedding: likewise, how its tokens become vectors.

    Example:
        >>> config = TransformerConfig(256, 64, d_model=32, num_heads=2, num_layers=2, d_ff=64)
        >>> Transformer(config, jax.random.key(0))(jnp.zeros((1, 8), int)).shape
        (1, 8, 256)
    """

    embedding = Embedding()
    new_tokens: tuple[int, ...] = ()
    lora_tokens: nnx.LoRAParam
    lora_head: nnx.LoRAParam

    def __init__(
        self,
        config: TransformerConfig,
        key: jax.Array,
        parts: Sequence[BlockParts] | None = None,
        embedding: Embedding | None = None,
    ) -> None:
        check_mesh(config)
        if config.variant and not parts:
            raise ConfigError(
                "model.variant describes layers that only their family builds. Leave that key to "
                "model.pretrained; from Python, get the model with jaxtrain.load."
            )
        parts = parts or [BlockParts()] * config.num_layers
        if len(parts) != config.num_layers:
            raise ConfigError(f"The model has {config.num_layers} layers, but {len(parts)} parts.")
        self.config, self.embedding = config, embedding or Embedding()
        self.deterministic = False
        keys = key_stream(key)

        def matrix(*shape: int) -> jax.Array:
            return normal(next(keys), shape, config.init_std)

        self.embed_tokens = nnx.Param(matrix(config.vocab_size, config.d_model), tensor_axis=0)
        self.embed_positions = (
            nnx.Param(matrix(config.max_len, config.d_model))
            if config.positions == "learned"
            else None
        )
        self.blocks = nnx.List([Block(config, keys, chosen) for chosen in parts])
        self.final_norm = parts[-1].norm(config)
        self.head = (
            None
            if config.tie_embeddings
            else Linear(matrix(config.d_model, config.vocab_size), bias=False)
        )
        width = self.embedding.layer_width
        self.layer_embeddings = LayerEmbeddings(config, keys, width) if width else None

    def __call__(
        self,
        tokens: jax.Array,
        *,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        key: jax.Array | None = None,
    ) -> jax.Array:
        """Logits `[batch, length, vocab_size]` for the token after each of `tokens`.

        Args:
            tokens: integer `[batch, length]`. An id of `vocab_size` or more gives NaN.
            segment_ids: `[batch, length]`; a token sees only earlier tokens of its own segment.
            positions: `[batch, length]`, each below `max_len`. Default: 0, 1, 2 and so on.
            key: draws the dropout masks.
        """
        hidden = self.hidden(tokens, segment_ids=segment_ids, positions=positions, key=key)
        return self.logits(hidden)

    def logits(self, hidden: jax.Array, dtype: Any = None) -> jax.Array:
        """`[..., vocab_size]` from `hidden`, `[..., d_model]`, in that dtype or in `dtype`."""
        logits = jnp.matmul(hidden, self.output_matrix(), preferred_element_type=dtype)
        cap = self.config.logit_cap
        return cap * jnp.tanh(logits / cap) if cap else logits

    def hidden(
        self,
        tokens: jax.Array,
        *,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        key: jax.Array | None = None,
        attends: Attend | Sequence[Attend] | None = None,
        soft_tokens: jax.Array | None = None,
    ) -> jax.Array:
        """The `[batch, length, d_model]` input of `output_matrix`. Arguments are as in a call.

        `attends` runs the layers' mixers, with one function for all layers or with one a layer.
        A KV cache enters here. With `soft_tokens`, `[batch, count, d_model]`, the ids -1, -2 and so
        on stand for a row's first, second and further vectors, such as those of a picture.
        """
        config, length = self.config, tokens.shape[1]
        if positions is None:
            if self.embed_positions is not None and length > config.max_len:
                raise ConfigError(
                    f"model.max_len is {config.max_len}, but the rows have {length} tokens. "
                    "Shorten the rows, or set model.positions to rotary."
                )
            positions = jnp.arange(length)[None]
        keys = dropout_keys(config, None if self.deterministic else key)

        x = self.embed(tokens, soft_tokens)
        rotation = None
        if self.embed_positions is None:
            rotation = make_rotation(positions, *config.rotary)
        else:
            x = wide_sums.add(x, wide_sums.lookup(self.embed_positions[...], positions))
        x = keep_rows_split(dropout(x, config.dropout, next(keys)))
        layer_inputs = self.layer_embeddings(tokens, x) if self.layer_embeddings else ()
        own: list[Any] = [{"layer_input": each} for each in layer_inputs] or [
            {}
        ] * config.num_layers
        attends = attends or make_attend(causal=True, segment_ids=segment_ids)
        stream, inputs = Sharing(x, {}), (rotation, None, positions)
        if callable(attends):
            stream = run_blocks(config, self.blocks, stream, attends, *inputs, keys=keys, own=own)
        else:
            for block, attend, more in zip(self.blocks, attends, own, strict=True):
                stream = block(stream, attend, *inputs, keys=(next(keys), next(keys)), **more)
        return self.final_norm(stream.x)

    def output_matrix(self) -> jax.Array:
        """`[d_model, vocab_size]`, which turns `hidden` into logits."""
        matrix = self.embed_tokens[...].T if self.head is None else self.head.kernel[...]
        if not hasattr(self, "lora_tokens"):
            return matrix
        gained = self.lora_tokens if self.head is None else self.lora_head
        columns = matrix.at[:, np.array(self.new_tokens)]
        return columns.add(gained[...].T.astype(matrix.dtype), unique_indices=True)

    def embed(self, tokens: jax.Array, soft_tokens: jax.Array | None = None) -> jax.Array:
        """`[batch, length, d_model]`, before any positions are added. See `hidden`."""
        if soft_tokens is not None:
            soft = wide_sums.at_positions(soft_tokens, jnp.maximum(-1 - tokens, 0))
            x = self.embed(jnp.maximum(tokens, 0))
            return jnp.where(tokens[..., None] < 0, soft.astype(x.dtype), x)
        x = wide_sums.lookup(self.embed_tokens[...], tokens)
        if hasattr(self, "lora_tokens"):
            is_token = tokens[..., None] == np.array(self.new_tokens)
            x += is_token.astype(x.dtype) @ self.lora_tokens[...].astype(x.dtype)
        # The factor is rounded to the dtype of `x`, as it was when Gemma was trained.
        return x * self.config.d_model**0.5 if self.embedding.is_scaled else x
