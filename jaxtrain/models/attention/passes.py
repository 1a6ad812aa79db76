"""The forward and backward passes of portable attention, for short rows and for long ones.

Arrays are head-major, `[batch, kv_heads, length * group, head_dim]`, where the `group` query heads
that share a key head lie in neighbouring rows. Every product is then a plain batched matrix
product. Queries come scaled. `segments` is `[batch, length]`, or None.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.tuning import transposed

# Finite, so that a block in which a query sees no key gives no NaN.
_MASKED_SCORE = -1e30


def scores(q: jax.Array, k: jax.Array, visible: jax.Array | None) -> jax.Array:
    """Float32 `[batch, kv_heads, queries * group, keys]`; `visible` is `[batch, queries, keys]`."""
    raw = _row_dots(q, k)
    if visible is None:
        return raw
    group = q.shape[2] // visible.shape[1]
    return jnp.where(jnp.repeat(visible, group, axis=1)[:, None], raw, _MASKED_SCORE)


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum("bhij,bhjk->bhik", a, b, preferred_element_type=jnp.float32)


def _row_dots(a: jax.Array, b: jax.Array) -> jax.Array:
    """The dot product of each row of `a` with each row of `b`."""
    return jnp.einsum("bhid,bhjd->bhij", a, b, preferred_element_type=jnp.float32)


def _visible(
    causal: bool, segments: jax.Array | None, queries: tuple, keys: tuple
) -> jax.Array | None:
    """Bool `[batch or 1, queries, keys]` for two `(start, size)` spans; None if all are."""
    q_index, k_index = (start + jnp.arange(size) for start, size in (queries, keys))
    earlier = (k_index <= q_index[:, None])[None] if causal else None
    if segments is None:
        return earlier
    q_ids, k_ids = (
        jax.lax.dynamic_slice_in_dim(segments, start, size, 1) for start, size in (queries, keys)
    )
    same = q_ids[:, :, None] == k_ids[:, None, :]
    return same if earlier is None else same & earlier


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def by_strips(
    causal: bool, size: int, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None
) -> jax.Array:
    """Attention for `size` queries at a time, each strip against the keys that it may see.

    The weights are kept for the backward pass, which is quick, but quadratic in memory.
    """
    return _strips_forward(causal, size, q, k, v, segments)[0]


def _strips(causal: bool, size: int, q: jax.Array, k: jax.Array) -> list[tuple[int, slice, int]]:
    """For each strip: its first position, its rows of `q`, and how many keys it sees."""
    length, group = k.shape[2], q.shape[2] // k.shape[2]
    if not causal:
        return [(0, slice(None), length)]
    spans = [(start, min(start + size, length)) for start in range(0, length, size)]
    return [(start, slice(start * group, end * group), end) for start, end in spans]


def _strips_forward(
    causal: bool, size: int, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None
) -> tuple[jax.Array, tuple]:
    outs, weights, row_sums = [], [], []
    for start, rows, end in _strips(causal, size, q, k):
        visible = _visible(causal, segments, (start, end - start), (0, end))
        strip = scores(q[:, :, rows], k[:, :, :end], visible)
        strip = jnp.exp(strip - strip.max(-1, keepdims=True))
        row_sums.append(strip.sum(-1, keepdims=True))
        weights.append(strip.astype(v.dtype))
        outs.append(_product(weights[-1], v[:, :, :end]) / row_sums[-1])
    out = jnp.concatenate(outs, 2).astype(q.dtype)
    return out, (q, k, v, out, weights, jnp.concatenate(row_sums, 2))


def _strips_backward(causal: bool, size: int, saved: tuple, d_out: jax.Array) -> tuple:
    q, k, v, out, weights, row_sum = saved
    d_out = (d_out / row_sum).astype(v.dtype)
    mean = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)
    d_q, d_k, d_v = [], [], []
    for (_, rows, end), strip in zip(_strips(causal, size, q, k), weights, strict=True):
        d_weights = _row_dots(d_out[:, :, rows], v[:, :, :end])
        d_scores = (strip * (d_weights - mean[:, :, rows])).astype(q.dtype)
        padding = [(0, 0)] * 3 + [(0, k.shape[2] - end)]
        d_q.append(_product(d_scores, k[:, :, :end]))
        d_k.append(jnp.pad(_product(transposed(q[:, :, rows]), d_scores), padding))
        d_v.append(jnp.pad(_product(transposed(d_out[:, :, rows]), strip), padding))
    sums = (functools.reduce(jnp.add, parts).mT.astype(k.dtype) for parts in (d_k, d_v))
    return jnp.concatenate(d_q, 2).astype(q.dtype), *sums, None


by_strips.defvjp(_strips_forward, _strips_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def by_blocks(
    causal: bool, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None
) -> jax.Array:
    """FlashAttention's algorithm, on `q`, `k` and `v` with a leading axis of blocks.

    The backward pass computes each block's weights again, so memory is linear in length. Both
    passes are loops, which keeps compile time independent of length.
    """
    return _blocks_forward(causal, q, k, v, segments)[0]


def _block_pairs(count: int, *, causal: bool, diagonal: bool = True) -> tuple[np.ndarray, ...]:
    """The numbers of each block of queries, and of each block of keys that it may see.

    One loop over these has a known length. In nested loops over a triangle the inner one has
    none, and a GPU would wait for the host at every turn.
    """
    square = np.ones((count, count))
    return np.nonzero(np.tril(square, 0 if diagonal else -1) if causal else square)


def _blocks_forward(
    causal: bool, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None
) -> tuple[jax.Array, tuple]:
    size = k.shape[-2]

    def add_keys(i: jax.Array, j: jax.Array, sums: tuple, on_diagonal: bool = False) -> tuple:
        out, row_max, row_sum = (x[i] for x in sums)
        visible = _visible(False, segments, (i * size, size), (j * size, size))
        if on_diagonal:
            earlier = jnp.asarray(np.tri(size, dtype=bool)[None])  # Quicker as a constant.
            visible = earlier if visible is None else visible & earlier
        block = scores(q[i], k[j], visible)
        new_max = jnp.maximum(row_max, block.max(-1, keepdims=True))
        weights, rescale = jnp.exp(block - new_max), jnp.exp(row_max - new_max)
        out = out * rescale + _product(weights.astype(v.dtype), v[j])
        return out, new_max, row_sum * rescale + weights.sum(-1, keepdims=True)

    def add_pair(sums: tuple, pair: tuple) -> tuple[tuple, None]:
        i, j = pair
        return jax.tree.map(lambda x, new: _with_block(x, i, new), sums, add_keys(i, j, sums)), None

    zeros = jnp.zeros_like(q, jnp.float32)
    start = zeros, zeros[..., :1] + _MASKED_SCORE, zeros[..., :1]
    sums, _ = jax.lax.scan(add_pair, start, _block_pairs(len(q), causal=causal, diagonal=False))

    def finish(i: jax.Array) -> tuple[jax.Array, jax.Array]:
        out, row_max, row_sum = add_keys(i, i, sums, True) if causal else (x[i] for x in sums)
        return (out / row_sum).astype(q.dtype), row_max + jnp.log(row_sum)

    out, logsumexp = jax.lax.map(finish, jnp.arange(len(q)))
    return out, (q, k, v, segments, out, logsumexp)


def _blocks_backward(causal: bool, saved: tuple, d_out: jax.Array) -> tuple:
    # Blocks are `[keys, queries]` here, so that no product has a transposed left side.
    q, k, v, segments, out, logsumexp = saved
    size, group = k.shape[-2], q.shape[-2] // k.shape[-2]
    mean = (d_out.astype(jnp.float32) * out).sum(-1)[..., None, :]
    logsumexp, k_transposed = logsumexp.mT, k.mT

    def add_pair(grads: tuple, pair: tuple) -> tuple[tuple, None]:
        (d_q, d_k, d_v), (i, j) = grads, pair
        block = _row_dots(k[j], q[i])
        visible = _visible(causal, segments, (i * size, size), (j * size, size))
        if visible is not None:
            block = jnp.where(jnp.repeat(visible.mT, group, axis=2)[:, None], block, _MASKED_SCORE)
        weights = jnp.exp(block - logsumexp[i])
        d_scores = (weights * (_row_dots(v[j], d_out[i]) - mean[i])).astype(q.dtype)
        return (
            _with_block(d_q, i, d_q[i] + _product(k_transposed[j], d_scores)),
            _with_block(d_k, j, d_k[j] + _product(d_scores, q[i])),
            _with_block(d_v, j, d_v[j] + _product(weights.astype(v.dtype), d_out[i])),
        ), None

    start = tuple(jnp.zeros_like(x, jnp.float32) for x in (q.mT, k, v))
    (d_q, d_k, d_v), _ = jax.lax.scan(add_pair, start, _block_pairs(len(q), causal=causal))
    return d_q.mT.astype(q.dtype), d_k.astype(k.dtype), d_v.astype(v.dtype), None


def _with_block(blocks: jax.Array, index: jax.Array, block: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(blocks, block, index, 0)


by_blocks.defvjp(_blocks_forward, _blocks_backward)
