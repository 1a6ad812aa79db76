"""Scaled dot-product attention whose memory grows linearly with length.

This is the portable path; `attention_kernels` has the fused ones. It
works head-major, `[batch, kv_heads, length * group, head_dim]`, where the `group` query heads that
share a key head lie in neighbouring rows. Every product is then a plain batched matrix product.
"""

import functools

import jax
import jax.numpy as jnp

BLOCK = 256
# Finite, so that a block in which a query sees no key gives no NaN.
_HIDDEN = -1e30


@functools.partial(jax.jit, static_argnames=("causal", "block"))  # Traced once for all layers.
def attention(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    causal: bool,
    segment_ids: jax.Array | None = None,
    block: int = BLOCK,
) -> jax.Array:
    """Self-attention over one sequence a row. Softmax statistics are float32 for any dtype.

    Args:
        q: `[batch, length, heads, head_dim]`.
        k, v: `[batch, length, kv_heads, head_dim]`; `kv_heads` divides `heads`.
        causal: whether a position sees only itself and earlier ones.
        segment_ids: `[batch, length]`, not negative. A position sees only its own segment.
        block: the most positions whose scores against each other are held at once.

    Returns:
        `[batch, length, heads, head_dim]`.
    """
    length = q.shape[1]
    if length <= block:
        index = jnp.arange(length)
        return masked_attention(q, k, v, _visible(index, index, segment_ids, segment_ids, causal))

    count = -(-length // block)
    size = -(-length // count)
    padding = [(0, 0), (0, count * size - length)]
    if segment_ids is None and not causal and count * size > length:
        segment_ids = jnp.zeros(q.shape[:2], jnp.int32)
    if segment_ids is not None:
        segment_ids = jnp.pad(segment_ids, padding, constant_values=-1)
        segment_ids = segment_ids.reshape(-1, count, size).swapaxes(0, 1)

    def to_blocks(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [*padding, (0, 0), (0, 0)]).reshape(-1, count, size, *x.shape[2:])
        return jax.vmap(lambda part: _head_major(part, k.shape[2]), in_axes=1)(x)

    out = _blocked(causal, to_blocks(_scaled(q)), to_blocks(k), to_blocks(v), segment_ids)
    out = jax.vmap(lambda part: _length_major(part, size), out_axes=1)(out)
    return out.reshape(-1, count * size, *q.shape[2:])[:, :length]


def masked_attention(
    q: jax.Array, k: jax.Array, v: jax.Array, visible: jax.Array | None
) -> jax.Array:
    """Attention that holds all its scores, for few queries or few keys.

    Args:
        q: `[batch, queries, heads, head_dim]`.
        k, v: `[batch, keys, kv_heads, head_dim]`.
        visible: bool `[batch or 1, queries, keys]`, or None if every key is.
    """
    queries, kv_heads = q.shape[1], k.shape[2]
    q, k, v = (_head_major(x, kv_heads) for x in (_scaled(q), k, v))
    weights = jax.nn.softmax(_scores(q, k, visible))
    return _length_major(weights.astype(v.dtype) @ v, queries)


def _scaled(q: jax.Array) -> jax.Array:
    return q * q.shape[-1] ** -0.5


def _head_major(x: jax.Array, kv_heads: int) -> jax.Array:
    batch, length, _, dim = x.shape
    return x.reshape(batch, length, kv_heads, -1).swapaxes(1, 2).reshape(batch, kv_heads, -1, dim)


def _length_major(x: jax.Array, length: int) -> jax.Array:
    batch, kv_heads, _, dim = x.shape
    return x.reshape(batch, kv_heads, length, -1).swapaxes(1, 2).reshape(batch, length, -1, dim)


def _visible(
    q_index: jax.Array,
    k_index: jax.Array,
    q_segments: jax.Array | None,
    k_segments: jax.Array | None,
    causal: bool,
) -> jax.Array | None:
    earlier = (k_index <= q_index[:, None])[None] if causal else None
    if q_segments is None or k_segments is None:
        return earlier
    same = q_segments[:, :, None] == k_segments[:, None, :]
    return same if earlier is None else same & earlier


def _product(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(spec, a.astype(b.dtype), b, preferred_element_type=jnp.float32)


def _scores(q: jax.Array, k: jax.Array, visible: jax.Array | None) -> jax.Array:
    scores = _product("bhqd,bhkd->bhqk", q, k)
    if visible is None:
        return scores
    group = q.shape[2] // visible.shape[1]
    return jnp.where(jnp.repeat(visible, group, axis=1)[:, None], scores, _HIDDEN)


def _block_scores(
    causal: bool, q: jax.Array, k: jax.Array, segments: jax.Array | None, i: jax.Array, j: jax.Array
) -> jax.Array:
    """The scores of query block `i` against key block `j`."""
    size = k.shape[-2]
    index = jnp.arange(size)
    q_ids, k_ids = (None, None) if segments is None else (segments[i], segments[j])
    return _scores(q[i], k[j], _visible(i * size + index, j * size + index, q_ids, k_ids, causal))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _blocked(
    causal: bool, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None
) -> jax.Array:
    """FlashAttention's algorithm on arrays with a leading axis of blocks.

    Automatic differentiation would keep every block's scores, so the backward pass is written out.
    Both passes are loops, which keeps compile time independent of length.
    """
    return _blocked_forward(causal, q, k, v, segments)[0]


def _blocked_forward(
    causal: bool, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None
) -> tuple[jax.Array, tuple]:
    def query_block(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        def add_keys(j: jax.Array, carry: tuple) -> tuple:
            out, peak, mass = carry
            scores = _block_scores(causal, q, k, segments, i, j)
            new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
            out = out * fade + _product("bhqk,bhkd->bhqd", weights, v[j])
            return out, new_peak, mass * fade + weights.sum(-1, keepdims=True)

        zeros = jnp.zeros_like(q[0], jnp.float32)
        start = zeros, zeros[..., :1] + _HIDDEN, zeros[..., :1]
        out, peak, mass = jax.lax.fori_loop(0, i + 1 if causal else len(k), add_keys, start)
        return (out / mass).astype(q.dtype), peak + jnp.log(mass)

    out, log_mass = jax.lax.map(query_block, jnp.arange(len(q)))
    return out, (q, k, v, segments, out, log_mass)


def _blocked_backward(causal: bool, saved: tuple, d_out: jax.Array) -> tuple:
    q, k, v, segments, out, log_mass = saved
    mean = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)

    def key_block(d_q: jax.Array, j: jax.Array) -> tuple[jax.Array, tuple]:
        def add_queries(i: jax.Array, carry: tuple) -> tuple:
            d_q, d_k, d_v = carry
            weights = jnp.exp(_block_scores(causal, q, k, segments, i, j) - log_mass[i])
            d_scores = weights * (_product("bhqd,bhkd->bhqk", d_out[i], v[j]) - mean[i])
            return (
                d_q.at[i].add(_product("bhqk,bhkd->bhqd", d_scores, k[j])),
                d_k + _product("bhqd,bhqk->bhdk", q[i], d_scores.astype(q.dtype)),
                d_v + _product("bhqd,bhqk->bhdk", d_out[i], weights.astype(q.dtype)),
            )

        # Summed transposed: on a CPU, a product that transposes the scores is twice as slow.
        zeros = jnp.zeros_like(k[0].mT, jnp.float32)
        d_q, d_k, d_v = jax.lax.fori_loop(
            j if causal else 0, len(q), add_queries, (d_q, zeros, zeros)
        )
        return d_q, (d_k.mT.astype(k.dtype), d_v.mT.astype(v.dtype))

    d_q, (d_k, d_v) = jax.lax.scan(key_block, jnp.zeros_like(q, jnp.float32), jnp.arange(len(k)))
    return d_q.astype(q.dtype), d_k, d_v, None


_blocked.defvjp(_blocked_forward, _blocked_backward)
