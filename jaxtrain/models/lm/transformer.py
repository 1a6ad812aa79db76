"""One causal transformer that can be GPT-2-shaped, Llama-shaped or anything between."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.core.sharding import current_mesh, keep_rows_split
from jaxtrain.errors import ConfigError
from jaxtrain.models.attention.attend import attention
from jaxtrain.models.attention.kernels import choose_kernel, fused_attention
from jaxtrain.models.layers import ACTIVATIONS, Linear, Norm, Rotation, rotate, rotation
from jaxtrain.models.noise import dropout, normal
from jaxtrain.models.transformer_config import TransformerConfig

__all__ = ["Transformer", "TransformerConfig"]

# Takes q, k and v as `[batch, length, heads, head_dim]`, and gives an array shaped like q.
Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def _norm(config: TransformerConfig) -> Norm:
    centred = config.norm == "layernorm"
    return Norm(config.d_model, centred=centred, bias=centred and config.bias, eps=config.norm_eps)


class Block(nnx.Module):
    """A pre-norm block: attention, then a feed-forward layer, each added to its input."""

    def __init__(self, config: TransformerConfig, keys: Iterator[jax.Array]) -> None:
        """Takes up to seven of `keys`, one for each matrix."""
        self.config = config
        residual_std = config.init_std / math.sqrt(2 * config.num_layers)

        def linear(inputs: int, outputs: int, bias: bool = False) -> Linear:
            kernel = normal(next(keys), (inputs, outputs), config.init_std)
            return Linear(kernel, bias=bias or config.bias)

        def residual(inputs: int) -> Linear:
            kernel = normal(next(keys), (inputs, config.d_model), residual_std)
            return Linear(kernel, bias=config.bias, tensor_axis=0)

        def qk_norm() -> Norm | None:
            if not config.qk_norm:
                return None
            return Norm(config.head_width, centred=False, bias=False, eps=config.norm_eps)

        self.attention_norm = _norm(config)
        self.q = linear(config.d_model, config.num_heads * config.head_width, config.qkv_bias)
        self.k = linear(config.d_model, config.kv_heads * config.head_width, config.qkv_bias)
        self.v = linear(config.d_model, config.kv_heads * config.head_width, config.qkv_bias)
        self.q_norm, self.k_norm = qk_norm(), qk_norm()
        self.out = residual(config.num_heads * config.head_width)
        self.mlp_norm = _norm(config)
        self.gate = linear(config.d_model, config.d_ff) if config.activation == "swiglu" else None
        self.up = linear(config.d_model, config.d_ff)
        self.down = residual(config.d_ff)

    def __call__(
        self, x: jax.Array, attend: Attend, turn: Rotation | None, keys: Sequence[jax.Array | None]
    ) -> jax.Array:
        """Maps `[batch, length, d_model]` to the same shape. Two `keys` draw the dropout masks."""
        config, shape = self.config, x.shape
        # XLA's CPU backend is much quicker on matrices than on arrays with more axes.
        x = x.reshape(-1, config.d_model)

        h = self.attention_norm(x)
        q, k, v = (
            linear(h).reshape(*shape[:2], -1, config.head_width)
            for linear in (self.q, self.k, self.v)
        )
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if turn is not None:
            q, k = rotate(q, turn), rotate(k, turn)
        x += dropout(self.out(attend(q, k, v).reshape(len(x), -1)), config.dropout, keys[0])

        h = self.mlp_norm(x)
        activate = ACTIVATIONS[config.activation]
        h = activate(self.up(h)) if self.gate is None else activate(self.gate(h)) * self.up(h)
        x += dropout(self.down(h), config.dropout, keys[1])
        return keep_rows_split(x.reshape(shape))


def make_attend(
    config: TransformerConfig, x: jax.Array, *, causal: bool, segment_ids: jax.Array | None
) -> Attend:
    """Attention by the kernel that suits the config and blocks whose input is like `x`."""
    packed = segment_ids is not None
    kernel = choose_kernel(config.attention, x.shape[1], config.head_width, x.dtype, packed)
    path = attention if kernel == "portable" else functools.partial(fused_attention, kernel)
    return functools.partial(path, causal=causal, segment_ids=segment_ids)


def run_blocks(
    config: TransformerConfig, blocks: Iterable, keys: Iterable, x: jax.Array, apply: Callable
) -> jax.Array:
    """`x = apply(block, x, key)` for each block in turn, honouring `remat` and `scan_layers`."""

    def run(x: jax.Array, layer: tuple[Any, Any]) -> tuple[jax.Array, None]:
        return apply(layer[0], x, layer[1]), None

    if config.remat:
        run = jax.checkpoint(run, prevent_cse=not config.scan_layers)
    layers = list(zip(blocks, keys, strict=True))
    if config.scan_layers:
        # Stacked here and not in storage, so that checkpoints do not depend on the option.
        return jax.lax.scan(run, x, jax.tree.map(lambda *each: jnp.stack(each), *layers))[0]
    for layer in layers:
        x, _ = run(x, layer)
    return x


class Transformer(nnx.Module):
    """A decoder-only language model that computes in the dtype of its parameters.

    It holds no random state: dropout is drawn from the `key` of a call, and is off without one or
    after `eval()`.

    Example:
        >>> config = TransformerConfig(256, 64, d_model=32, num_heads=2, num_layers=2, d_ff=64)
        >>> Transformer(config, jax.random.key(0))(jnp.zeros((1, 8), int)).shape
        (1, 8, 256)
    """

    def __init__(self, config: TransformerConfig, key: jax.Array) -> None:
        if (mesh := current_mesh()) is not None:
            config.check_tensor_axis(mesh.shape["tensor"])
        self.config = config
        self.deterministic = False
        keys = iter(jax.random.split(key, 7 * config.num_layers + 3))

        def matrix(*shape: int) -> jax.Array:
            return normal(next(keys), shape, config.init_std)

        self.embed_tokens = nnx.Param(matrix(config.vocab_size, config.d_model), tensor_axis=0)
        self.embed_positions = (
            nnx.Param(matrix(config.max_len, config.d_model))
            if config.positions == "learned"
            else None
        )
        self.blocks = nnx.List([Block(config, keys) for _ in range(config.num_layers)])
        self.final_norm = _norm(config)
        self.head = (
            None
            if config.tie_embeddings
            else Linear(matrix(config.d_model, config.vocab_size), bias=False)
        )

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
            tokens: `[batch, length]`.
            segment_ids: `[batch, length]`; a token sees only earlier tokens of its own segment.
            positions: `[batch, length]`, each below `max_len`. Default: 0, 1, 2 and so on.
            key: draws the dropout masks.
        """
        hidden = self.hidden(tokens, segment_ids=segment_ids, positions=positions, key=key)
        return hidden @ self.output_matrix()

    def hidden(
        self,
        tokens: jax.Array,
        *,
        segment_ids: jax.Array | None = None,
        positions: jax.Array | None = None,
        key: jax.Array | None = None,
        attends: Sequence[Attend] | None = None,
    ) -> jax.Array:
        """The `[batch, length, d_model]` input of `output_matrix`. Arguments are as in a call.

        `attends` replaces causal attention, with one function a layer; a KV cache enters here.
        """
        config, length = self.config, tokens.shape[1]
        if positions is None:
            if self.embed_positions is not None and length > config.max_len:
                raise ConfigError(
                    f"model.max_len is {config.max_len}, but the rows have {length} tokens. "
                    "Shorten the rows, or set model.positions to rotary."
                )
            positions = jnp.arange(length)[None]
        keys: list[jax.Array | None] = [None] * (2 * config.num_layers + 1)
        if key is not None and config.dropout and not self.deterministic:
            keys = list(jax.random.split(key, len(keys)))

        # `take` gives NaN for an id past the table, where indexing would silently use the last row.
        x = jnp.take(self.embed_tokens[...], tokens, axis=0)
        turn = None
        if self.embed_positions is None:
            turn = rotation(positions, config.head_width, config.rope_theta, config.rope_scaling)
        else:
            x += jnp.take(self.embed_positions[...], positions, axis=0)
        x = keep_rows_split(dropout(x, config.dropout, keys.pop()))
        pairs = [(keys.pop(), keys.pop()) for _ in self.blocks]
        if attends is None:
            attend = make_attend(config, x, causal=True, segment_ids=segment_ids)
            x = run_blocks(config, self.blocks, pairs, x, lambda b, x, k: b(x, attend, turn, k))
        else:
            for block, own, pair in zip(self.blocks, attends, pairs, strict=True):
                x = block(x, own, turn, pair)
        return self.final_norm(x)

    def output_matrix(self) -> jax.Array:
        """`[d_model, vocab_size]`, which turns `hidden` into logits."""
        return self.embed_tokens[...].T if self.head is None else self.head.kernel[...]
