"""One causal transformer that can be GPT-2-shaped, Llama-shaped or anything between."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.errors import ConfigError
from jaxtrain.models.attention import attention
from jaxtrain.models.layers import ACTIVATIONS, Linear, Norm, Rotation, rotate, rotation
from jaxtrain.models.noise import dropout, normal

# Takes q, k and v as `[batch, length, heads, head_dim]`, and gives an array shaped like q.
Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    """The shape of a `Transformer`. The defaults are Llama's.

    Attributes:
        max_len: the longest context, in tokens.
        num_kv_heads: key and value heads, each shared by a group of query heads. Default: all.
        head_dim: the width of one head. Default: `d_model / num_heads`.
        activation: `gelu` is exact; `gelu_tanh` is GPT-2's approximation.
        qk_norm: RMSNorm on each head's queries and keys, before rotation.
        bias: biases in the blocks' linear layers and in LayerNorm. The output has none.
        dropout: on the embeddings and on each residual branch, never on attention weights.
        init_std: of the initial weights; residual outputs get `init_std / sqrt(2 * num_layers)`.

    Raises:
        ConfigError: a value is out of range or does not fit another.
    """

    vocab_size: int
    max_len: int
    d_model: int
    num_heads: int
    num_layers: int
    d_ff: int
    num_kv_heads: int | None = None
    head_dim: int | None = None
    positions: Literal["rotary", "learned"] = "rotary"
    norm: Literal["rmsnorm", "layernorm"] = "rmsnorm"
    activation: Literal["swiglu", "gelu", "gelu_tanh", "relu2"] = "swiglu"
    qk_norm: bool = False
    tie_embeddings: bool = True
    bias: bool = False
    dropout: float = 0.0
    norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    init_std: float = 0.02

    @property
    def kv_heads(self) -> int:
        """`num_kv_heads`, or its default."""
        return self.num_kv_heads or self.num_heads

    @property
    def head_width(self) -> int:
        """`head_dim`, or its default."""
        return self.head_dim or self.d_model // self.num_heads

    def __post_init__(self) -> None:
        def require(holds: bool, name: str, advice: str) -> None:
            if not holds:
                raise ConfigError(f"model.{name} is {getattr(self, name)!r}, but {advice}.")

        sizes = ["vocab_size", "max_len", "d_model", "num_heads", "num_layers", "d_ff"]
        sizes += [name for name in ("num_kv_heads", "head_dim") if getattr(self, name) is not None]
        for name in sizes:
            require(getattr(self, name) >= 1, name, "it must be 1 or more")
        for name in ("norm_eps", "rope_theta", "init_std"):
            require(0 < getattr(self, name) < math.inf, name, "it must be a number above 0")
        require(0 <= self.dropout < 1, "dropout", "it must be at least 0 and below 1")
        for name, choices in (
            ("positions", ("rotary", "learned")),
            ("norm", ("rmsnorm", "layernorm")),
            ("activation", tuple(ACTIVATIONS)),
        ):
            require(getattr(self, name) in choices, name, f"the choices are {', '.join(choices)}")

        step = 2 if self.positions == "rotary" else 1
        even = " into heads of even width, for rotary positions" if step == 2 else ""
        if self.head_dim is None:
            unit = step * self.num_heads
            counts = _divisors(self.d_model // step) if self.d_model % step == 0 else ""
            require(
                self.d_model % unit == 0,
                "num_heads",
                f"it must divide model.d_model ({self.d_model}){even}. Set model.d_model to "
                f"{-(-self.d_model // unit) * unit}"
                + (f", or model.num_heads to one of {counts}" if counts else ""),
            )
        require(
            self.head_width % step == 0,
            "head_dim",
            f"rotary positions need an even width, such as {self.head_width + 1}",
        )
        require(
            self.num_heads % self.kv_heads == 0,
            "num_kv_heads",
            f"it must divide model.num_heads ({self.num_heads}). "
            f"Use one of {_divisors(self.num_heads)}",
        )


def _divisors(number: int) -> str:
    return ", ".join(str(n) for n in range(1, min(number, 128) + 1) if number % n == 0)


def _norm(config: TransformerConfig) -> Norm:
    centred = config.norm == "layernorm"
    return Norm(config.d_model, centred=centred, bias=centred and config.bias, eps=config.norm_eps)


class Block(nnx.Module):
    """A pre-norm block: attention, then a feed-forward layer, each added to its input."""

    def __init__(self, config: TransformerConfig, keys: Iterator[jax.Array]) -> None:
        """Takes up to seven of `keys`, one for each matrix."""
        self.config = config
        residual_std = config.init_std / math.sqrt(2 * config.num_layers)

        def linear(inputs: int, outputs: int, std: float = config.init_std) -> Linear:
            return Linear(normal(next(keys), (inputs, outputs), std), bias=config.bias)

        def qk_norm() -> Norm | None:
            if not config.qk_norm:
                return None
            return Norm(config.head_width, centred=False, bias=False, eps=config.norm_eps)

        self.attention_norm = _norm(config)
        self.q = linear(config.d_model, config.num_heads * config.head_width)
        self.k = linear(config.d_model, config.kv_heads * config.head_width)
        self.v = linear(config.d_model, config.kv_heads * config.head_width)
        self.q_norm, self.k_norm = qk_norm(), qk_norm()
        self.out = linear(config.num_heads * config.head_width, config.d_model, residual_std)
        self.mlp_norm = _norm(config)
        self.gate = linear(config.d_model, config.d_ff) if config.activation == "swiglu" else None
        self.up = linear(config.d_model, config.d_ff)
        self.down = linear(config.d_ff, config.d_model, residual_std)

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
        return x.reshape(shape)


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
        self.config = config
        self.deterministic = False
        keys = iter(jax.random.split(key, 7 * config.num_layers + 3))

        def matrix(*shape: int) -> jax.Array:
            return normal(next(keys), shape, config.init_std)

        self.embed_tokens = nnx.Param(matrix(config.vocab_size, config.d_model))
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
        if attends is None:
            causal: Attend = functools.partial(attention, causal=True, segment_ids=segment_ids)
            attends = [causal] * config.num_layers
        keys: list[jax.Array | None] = [None] * (2 * config.num_layers + 1)
        if key is not None and config.dropout and not self.deterministic:
            keys = list(jax.random.split(key, len(keys)))

        # `take` gives NaN for an id past the table, where indexing would silently use the last row.
        x = jnp.take(self.embed_tokens[...], tokens, axis=0)
        turn = None
        if self.embed_positions is None:
            turn = rotation(positions, config.head_width, config.rope_theta)
        else:
            x += jnp.take(self.embed_positions[...], positions, axis=0)
        x = dropout(x, config.dropout, keys.pop())
        for block, attend in zip(self.blocks, attends, strict=True):
            x = block(x, attend, turn, (keys.pop(), keys.pop()))
        return self.final_norm(x)

    def output_matrix(self) -> jax.Array:
        """`[d_model, vocab_size]`, which turns `hidden` into logits."""
        return self.embed_tokens[...].T if self.head is None else self.head.kernel[...]
