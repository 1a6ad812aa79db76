"""The transformer block, attention then an MLP, that language and image models share.

An encoder needs no vocabulary, causal mask or rotation:

>>> from jaxtrain.models.transformer_config import block_config
>>> config = block_config(d_model=8, num_heads=2, num_layers=2, d_ff=16, activation="gelu_tanh")
>>> keys = iter(jax.random.split(jax.random.key(0), MATRICES_PER_BLOCK * config.num_layers))
>>> blocks = [Block(config, keys) for _ in range(config.num_layers)]
>>> patches = jnp.ones((1, 4, 8))
>>> run_blocks(config, blocks, patches, make_attend(config, causal=False)).shape
(1, 4, 8)
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.core import tuning
from jaxtrain.core.sharding import current_mesh, keep_rows_split
from jaxtrain.models.attention.choice import chosen_attention
from jaxtrain.models.hashed_random import normal
from jaxtrain.models.layers import ACTIVATIONS, Linear, Norm, Rotation, dropout, rotate
from jaxtrain.models.transformer_config import TransformerConfig

Attend = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""Takes q, k and v as `[batch, length, heads, head_dim]`, and gives an array shaped like q."""

BlockKeys = tuple[jax.Array | None, jax.Array | None]
"""The keys of a block's two dropout masks. None turns one off."""

MATRICES_PER_BLOCK = 7
"""The most keys that building a `Block` takes."""


class Attention(nnx.Module):
    """A norm, then multi-head self-attention. Each matrix takes one of `keys`."""

    def __init__(self, config: TransformerConfig, keys: Iterator[jax.Array]) -> None:
        self.config = config
        q_width, kv_width = (n * config.head_width for n in (config.num_heads, config.kv_heads))
        bias = config.bias or config.qkv_bias
        self.attention_norm = make_norm(config)
        self.q = _from_residual(config, next(keys), q_width, bias)
        self.k = _from_residual(config, next(keys), kv_width, bias)
        self.v = _from_residual(config, next(keys), kv_width, bias)
        self.q_norm = _head_norm(config) if config.qk_norm else None
        self.k_norm = _head_norm(config) if config.qk_norm else None
        self.out = _to_residual(config, next(keys), q_width)

    def attention(
        self, x: jax.Array, length: int, attend: Attend, rotation: Rotation | None = None
    ) -> jax.Array:
        """Maps `[batch * length, d_model]` to the same shape."""
        h = self.attention_norm(x)
        by_head = (len(x) // length, length, -1, self.config.head_width)
        q = self.q(h).reshape(by_head)
        k = self.k(h).reshape(by_head)
        v = self.v(h).reshape(by_head)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        return self.out(attend(q, k, v).reshape(len(x), -1))


class MLP(nnx.Module):
    """A norm, then a feed-forward layer, gated for `swiglu`. Each matrix takes one of `keys`."""

    def __init__(self, config: TransformerConfig, keys: Iterator[jax.Array]) -> None:
        self.config = config
        is_gated = config.activation == "swiglu"
        self.mlp_norm = make_norm(config)
        self.gate = (
            _from_residual(config, next(keys), config.d_ff, config.bias) if is_gated else None
        )
        self.up = _from_residual(config, next(keys), config.d_ff, config.bias)
        self.down = _to_residual(config, next(keys), config.d_ff)

    def mlp(self, x: jax.Array) -> jax.Array:
        """Maps `[..., d_model]` to the same shape."""
        h = self.mlp_norm(x)
        activate = ACTIVATIONS[self.config.activation]
        if self.gate is None:
            return self.down(activate(self.up(h)))
        return self.down(activate(self.gate(h)) * self.up(h))


class Block(Attention, MLP):
    """A pre-norm block: attention, then an MLP, each added to its input.

    It inherits its two parts, where holding them would lengthen the parameters' paths. Checkpoints
    and users' patterns name those, as in `blocks/0/q/kernel`.
    """

    def __init__(self, config: TransformerConfig, keys: Iterator[jax.Array]) -> None:
        Attention.__init__(self, config, keys)
        MLP.__init__(self, config, keys)

    def __call__(
        self,
        x: jax.Array,
        attend: Attend,
        rotation: Rotation | None = None,
        *,
        keys: BlockKeys = (None, None),
        dtype: Any = None,
    ) -> jax.Array:
        """Maps `[batch, length, d_model]` to the same shape. The two parts compute in `dtype`."""
        batch, length, width = x.shape
        attention_key, mlp_key = keys
        # XLA's CPU backend is much quicker on matrices than on arrays with more axes.
        x = x.reshape(batch * length, width)
        attended = self.attention(x.astype(dtype or x.dtype), length, attend, rotation)
        x += dropout(attended, self.config.dropout, attention_key)
        x += dropout(self.mlp(x.astype(dtype or x.dtype)), self.config.dropout, mlp_key)
        return keep_rows_split(x.reshape(batch, length, width))


def make_norm(config: TransformerConfig) -> Norm:
    """The config's norm over `d_model`."""
    centred = config.norm == "layernorm"
    return Norm(config.d_model, centred=centred, bias=centred and config.bias, eps=config.norm_eps)


def _head_norm(config: TransformerConfig) -> Norm:
    return Norm(config.head_width, centred=False, bias=False, eps=config.norm_eps)


def _from_residual(config: TransformerConfig, key: jax.Array, outputs: int, bias: bool) -> Linear:
    return Linear(normal(key, (config.d_model, outputs), config.init_std), bias=bias)


def _to_residual(config: TransformerConfig, key: jax.Array, inputs: int) -> Linear:
    std = config.init_std / math.sqrt(2 * config.num_layers)
    return Linear(normal(key, (inputs, config.d_model), std), bias=config.bias, tensor_axis=0)


def check_mesh(config: TransformerConfig) -> None:
    """Raises a ConfigError unless the blocks split over the current mesh's `tensor` axis."""
    if (mesh := current_mesh()) is not None:
        config.check_tensor_axis(mesh.shape["tensor"])


def make_attend(
    config: TransformerConfig, *, causal: bool, segment_ids: jax.Array | None = None
) -> Attend:
    """Attention by the config's kernel, which on an accelerator is first tried on these shapes.

    With `segment_ids [batch, length]`, a position sees only its own segment.
    """
    return functools.partial(
        chosen_attention, config.attention, causal=causal, segment_ids=segment_ids
    )


def dropout_keys(config: TransformerConfig, key: jax.Array | None) -> Iterator[jax.Array | None]:
    """One key for a model's input and two for each block; all None if there is no dropout."""
    if key is None or not config.dropout:
        return itertools.repeat(None)
    return reversed(list(jax.random.split(key, 2 * config.num_layers + 1)))


def run_blocks(
    config: TransformerConfig,
    blocks: Iterable[Any],
    x: jax.Array,
    *inputs: Any,
    keys: Iterator[jax.Array | None] | None = None,
) -> jax.Array:
    """`x = block(x, *inputs, keys=...)` for each block, honouring `remat` and `scan_layers`.

    `x` is `[batch, length, d_model]`. Each block takes two of `keys`, from `dropout_keys`.
    """

    def run(x: jax.Array, layer: tuple[Any, BlockKeys]) -> tuple[jax.Array, None]:
        block, block_keys = layer
        return block(x, *inputs, keys=block_keys), None

    keys = keys or itertools.repeat(None)
    layers = [(block, (next(keys), next(keys))) for block in blocks]
    # A scan would copy the frozen weights at every step, which takes the memory that LoRA saves.
    is_scanned = config.scan_layers and not any(_has_adapter(block) for block, _ in layers)
    if config.remat:
        run = jax.checkpoint(run, prevent_cse=not is_scanned)
    if is_scanned:
        # Stacked here and not in storage, so that checkpoints do not depend on the option.
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *layers)
        x, _ = jax.lax.scan(run, x, stacked)
        return x
    for number, (block, block_keys) in enumerate(layers, 1):
        if tuning.gathers_weights() and number < len(layers):
            # The next block's weights may be gathered while this one runs, and no sooner.
            x, layers[number] = _ready_together((x, layers[number]))
        if config.remat and _has_adapter(block):
            x, block = _with_gradients_tied(x, block)
        x, _ = run(x, (block, block_keys))
    return x


@jax.custom_jvp
def _ready_together(arrays: Any) -> Any:
    """No array is used before all are computed. This does not hold up their gradients."""
    return jax.lax.optimization_barrier(arrays)


_ready_together.defjvp(lambda given, d: (_ready_together(*given), *d), symbolic_zeros=True)


def _with_gradients_tied(x: jax.Array, block: nnx.Module) -> tuple[jax.Array, nnx.Module]:
    """The backward pass goes on past `x` only once it has the gradients of the block's adapters.

    The compiler would otherwise put these small products off, and keep their large inputs.
    """
    graph, adapters, *rest = nnx.split(block, nnx.LoRAParam, ...)
    x, adapters = jax.lax.optimization_barrier((x, adapters))
    return x, nnx.merge(graph, adapters, *rest)


def _has_adapter(block: nnx.Module) -> bool:
    return any(getattr(layer, "lora_scale", 0) for _, layer in nnx.iter_modules(block))
