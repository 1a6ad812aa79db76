"""Scaled dot-product attention whose memory grows linearly with length.

This is the portable path; `kernels` has the fused ones.
"""

import functools
import math

import jax
import jax.numpy as jnp

from jaxtrain.core import tuning
from jaxtrain.models.attention.passes import by_blocks, by_strips, scores

# Up to this many blocks, the weights take about as much memory as a layer's other activations.
_MAX_BLOCKS_WITH_SAVED_WEIGHTS = 4


@functools.partial(jax.jit, static_argnames=("causal", "window", "block"))
def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    causal: bool,
    segment_ids: jax.Array | None = None,
    window: int | None = None,
    block: int | None = None,
) -> jax.Array:
    """Self-attention over one sequence a row. Softmax statistics are float32 for any dtype.

    Args:
        q: `[batch, length, heads, head_dim]`.
        k, v: `[batch, length, kv_heads, head_dim]`; `kv_heads` divides `heads`.
        causal: whether a position sees only itself and earlier ones.
        segment_ids: `[batch, length]`, not negative. A position sees only its own segment.
        window: a causal position sees only so many positions, itself included.
        block: how many positions are taken at a time. The default suits the device.

    Returns:
        `[batch, length, heads, head_dim]`.
    """
    length, block = q.shape[1], block or tuning.attention_block(q.shape[1])
    if length <= _MAX_BLOCKS_WITH_SAVED_WEIGHTS * block:
        heads = (tuning.stored(_head_major(x, k.shape[2])) for x in (_scaled(q), k, v))
        return _length_major(
            tuning.stored(by_strips(causal, window, block, *heads, segment_ids)), length
        )

    count = math.ceil(length / block)
    size = math.ceil(length / count)
    padding = [(0, 0), (0, count * size - length)]
    if segment_ids is None and not causal and count * size > length:
        segment_ids = jnp.zeros(q.shape[:2], jnp.int32)
    if segment_ids is not None:
        segment_ids = jnp.pad(segment_ids, padding, constant_values=-1)

    def to_blocks(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [*padding, (0, 0), (0, 0)]).reshape(-1, count, size, *x.shape[2:])
        return tuning.stored(jax.vmap(lambda part: _head_major(part, k.shape[2]), in_axes=1)(x))

    out = by_blocks(causal, window, to_blocks(_scaled(q)), to_blocks(k), to_blocks(v), segment_ids)
    out = jax.vmap(lambda part: _length_major(part, size), out_axes=1)(tuning.stored(out))
    return out.reshape(-1, count * size, *q.shape[2:])[:, :length]


def cached_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array | None
) -> jax.Array:
    """Attention that holds all its scores, for few queries or few keys.

    Args:
        q: `[batch, queries, heads, head_dim]`.
        k, v: `[batch, kv_heads, keys, head_dim]`, from `by_kv_head`, as a cache keeps them.
        visible: bool `[batch or 1, queries, keys]`, or None if every key is.
    """
    weights = jax.nn.softmax(scores(_head_major(_scaled(q), k.shape[1]), k, visible))
    return _length_major(weights.astype(v.dtype) @ v, q.shape[1])


def by_kv_head(x: jax.Array) -> jax.Array:
    """Keys or values as `[batch, kv_heads, keys, head_dim]`."""
    return tuning.stored(tuning.stored(x).swapaxes(1, 2))


def _scaled(q: jax.Array) -> jax.Array:
    return q * q.shape[-1] ** -0.5


def _head_major(x: jax.Array, kv_heads: int) -> jax.Array:
    batch, length, _, dim = x.shape
    return x.reshape(batch, length, kv_heads, -1).swapaxes(1, 2).reshape(batch, kv_heads, -1, dim)


def _length_major(x: jax.Array, length: int) -> jax.Array:
    batch, kv_heads, _, dim = x.shape
    return x.reshape(batch, kv_heads, length, -1).swapaxes(1, 2).reshape(batch, length, -1, dim)
