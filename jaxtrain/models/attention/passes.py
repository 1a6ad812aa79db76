"""The forward and backward passes of portable attention, for short rows and for long ones.

Arrays are head-major, `[batch, kv_heads, length * group, head_dim]`, where the `group` query heads
that share a key head lie in neighbouring rows. Every product is then a plain batched matrix
product. Queries come scaled. `segments` is `[batch, length]`, or None. With a `window`, a
causal query sees only so many keys, and the others' scores are not computed.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.products import product, times_transpose, transposed
from jaxtrain.core.tuning import on_cpu, stored

# Finite, so that a block in which a query sees no key gives no NaN.
_MASKED_SCORE = -1e30


def scores(q: jax.Array, k: jax.Array, visible: jax.Array | None) -> jax.Array:
    """Float32 `[batch, kv_heads, queries * group, keys]`; `visible` is `[batch, queries, keys]`."""
    raw = _row_dots(q, k)
    if visible is None:
        return raw
    group = q.shape[2] // visible.shape[1]
    return _masked(raw, jnp.repeat(visible, group, axis=1))


def _masked(raw: jax.Array, visible: jax.Array) -> jax.Array:
    """Scores, with the lowest where `visible`, which lacks the axis of heads, is false."""
    if (
        on_cpu()
    ):  # A sum joins the product and the softmax in one kernel. All layers share its term.
        return raw + stored(jnp.where(visible, 0, _MASKED_SCORE))[:, None]
    return jnp.where(visible[:, None], raw, _MASKED_SCORE)


def _row_dots(a: jax.Array, b: jax.Array) -> jax.Array:
    """The dot product of each row of `a` with each row of `b`."""
    return times_transpose(b)(a)


def _visible(
    causal: bool, window: int | None, segments: jax.Array | None, queries: tuple, keys: tuple
) -> jax.Array | None:
    """Bool `[batch or 1, queries, keys]` for two `(start, size)` spans; None if all are."""
    q_index, k_index = (start + jnp.arange(size) for start, size in (queries, keys))
    earlier = (k_index <= q_index[:, None])[None] if causal else None
    if window:
        near = (k_index > q_index[:, None] - window)[None]
        earlier = near if earlier is None else near & earlier
    if segments is None:
        return earlier
    q_ids, k_ids = (
        jax.lax.dynamic_slice_in_dim(segments, start, size, 1) for start, size in (queries, keys)
    )
    same = q_ids[:, :, None] == k_ids[:, None, :]
    return same if earlier is None else same & earlier


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def by_strips(
    causal: bool,
    window: int | None,
    size: int,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array | None,
) -> jax.Array:
    """Attention for `size` queries at a time, each strip against the keys that it may see.

    The weights are kept for the backward pass, which is quick, but quadratic in memory.
    """
    return _strips_forward(causal, window, size, q, k, v, segments)[0]


def _strips(
    causal: bool, window: int | None, size: int, q: jax.Array, k: jax.Array
) -> list[tuple[int, slice, slice]]:
    """For each strip: its first position, its rows of `q`, and the keys that it sees."""
    length, group = k.shape[2], q.shape[2] // k.shape[2]
    if not causal:
        return [(0, slice(None), slice(0, length))]
    spans = [(start, min(start + size, length)) for start in range(0, length, size)]
    return [
        (
            start,
            slice(start * group, end * group),
            slice(max(start + 1 - (window or length), 0), end),
        )
        for start, end in spans
    ]


def _strips_forward(
    causal: bool,
    window: int | None,
    size: int,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array | None,
) -> tuple[jax.Array, tuple]:
    outs, weights, row_sums = [], [], []
    for start, rows, keys in _strips(causal, window, size, q, k):
        spans = (start, keys.stop - start), (keys.start, keys.stop - keys.start)
        strip = scores(q[:, :, rows], k[:, :, keys], _visible(causal, window, segments, *spans))
        strip = jnp.exp(strip - strip.max(-1, keepdims=True))
        row_sums.append(strip.sum(-1, keepdims=True))
        weights.append(strip.astype(v.dtype))
        outs.append(product(weights[-1], v[:, :, keys]) / row_sums[-1])
    out = jnp.concatenate(outs, 2).astype(q.dtype)
    return out, (q, k, v, out, weights, jnp.concatenate(row_sums, 2))


def _strips_backward(
    causal: bool, window: int | None, size: int, saved: tuple, d_out: jax.Array
) -> tuple:
    q, k, v, out, weights, row_sum = saved
    d_out = (d_out / row_sum).astype(v.dtype)
    mean = (d_out.astype(jnp.float32) * out).sum(-1, keepdims=True)
    d_q, d_k, d_v = [], [], []
    for (_, rows, keys), strip in zip(_strips(causal, window, size, q, k), weights, strict=True):
        d_weights = _row_dots(d_out[:, :, rows], v[:, :, keys])
        d_scores = (strip * (d_weights - mean[:, :, rows])).astype(q.dtype)
        padding = [(0, 0)] * 3 + [(keys.start, k.shape[2] - keys.stop)]
        d_q.append(product(d_scores, k[:, :, keys]))
        d_k.append(jnp.pad(product(transposed(q[:, :, rows]), d_scores), padding))
        d_v.append(jnp.pad(product(transposed(d_out[:, :, rows]), strip), padding))
    sums = (transposed(functools.reduce(jnp.add, parts)).astype(k.dtype) for parts in (d_k, d_v))
    return jnp.concatenate(d_q, 2).astype(q.dtype), *sums, None


by_strips.defvjp(_strips_forward, _strips_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def by_blocks(
    causal: bool,
    window: int | None,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array | None,
) -> jax.Array:
    """FlashAttention's algorithm, on `q`, `k` and `v` with a leading axis of blocks.

    The backward pass computes each block's weights again, so memory is linear in length. Both
    passes are loops, which keeps compile time independent of length.
    """
    return _blocks_forward(causal, window, q, k, v, segments)[0]


def _nested_loops(
    add: Callable[..., tuple],
    spans: tuple[np.ndarray, np.ndarray],
    given: Any,
    own: Any,
    shared: Any,
) -> tuple:
    """Repeats `own[a], shared = add(a, b, given[a], own[a], shared)`, and gives those two.

    `spans` holds for each `a` the first `b`, and the one after its last.
    """

    def outer(shared: Any, inputs: tuple) -> tuple:
        a, start, end, given, own = inputs
        own, shared = jax.lax.fori_loop(
            start, end, lambda b, x: add(a, b, given, *x), (own, shared)
        )
        return shared, own

    def flat(carry: tuple, pair: Any) -> tuple[tuple, None]:
        (own, shared), (a, b) = carry, pair
        new, shared = add(a, b, *jax.tree.map(lambda x: x[a], (given, own)), shared)
        put = functools.partial(jax.lax.dynamic_update_index_in_dim, index=a, axis=0)
        return (jax.tree.map(put, own, new), shared), None

    if on_cpu():
        return jax.lax.scan(outer, shared, (np.arange(len(spans[0])), *spans, given, own))[::-1]
    # The inner loop's length varies, so a GPU would wait for the host at each of its turns.
    pairs = [(a, b) for a, span in enumerate(zip(*spans, strict=True)) for b in range(*span)]
    return jax.lax.scan(flat, (own, shared), np.array(pairs, np.int32).reshape(-1, 2))[0]


def _reach(window: int | None, size: int, count: int) -> int:
    """How many blocks before its own a query may see into."""
    return math.ceil((window - 1) / size) if window else count


def _blocks_forward(
    causal: bool,
    window: int | None,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array | None,
) -> tuple[jax.Array, tuple]:
    size, numbers = k.shape[-2], np.arange(len(q))

    def add_keys(i: Any, j: Any, queries: jax.Array, sums: tuple, on_diagonal: bool) -> tuple:
        out, row_max, row_sum = sums
        visible = _visible(False, window, segments, (i * size, size), (j * size, size))
        if on_diagonal:
            earlier = jnp.asarray(np.tri(size, dtype=bool)[None])  # Quicker as a constant.
            visible = earlier if visible is None else visible & earlier
        block = scores(queries, k[j], visible)
        new_max = jnp.maximum(row_max, block.max(-1, keepdims=True))
        weights, rescale = jnp.exp(block - new_max), jnp.exp(row_max - new_max)
        out = out * rescale + product(weights.astype(v.dtype), v[j])
        return out, new_max, row_sum * rescale + weights.sum(-1, keepdims=True)

    def off_diagonal(i: Any, j: Any, queries: jax.Array, sums: tuple, _: None) -> tuple:
        return add_keys(i, j, queries, sums, on_diagonal=False), None

    def finish(inputs: tuple) -> tuple[jax.Array, jax.Array]:
        i, queries, sums = inputs
        out, row_max, row_sum = add_keys(i, i, queries, sums, on_diagonal=True) if causal else sums
        return (out / row_sum).astype(q.dtype), row_max + jnp.log(row_sum)

    zeros = jnp.zeros_like(q, jnp.float32)
    start = zeros, zeros[..., :1] + _MASKED_SCORE, zeros[..., :1]
    first = np.maximum(numbers - _reach(window, size, len(k)), 0)
    spans = first, numbers if causal else np.full_like(numbers, len(k))
    sums, _ = _nested_loops(off_diagonal, spans, q, start, None)
    out, logsumexp = jax.lax.map(finish, (numbers, q, sums))
    return out, (q, k, v, segments, out, logsumexp)


def _blocks_backward(causal: bool, window: int | None, saved: tuple, d_out: jax.Array) -> tuple:
    # Blocks are `[keys, queries]` here, so that no product has a transposed left side.
    q, k, v, segments, out, logsumexp = saved
    size, group, numbers = k.shape[-2], q.shape[-2] // k.shape[-2], np.arange(len(k))
    mean = (d_out.astype(jnp.float32) * out).sum(-1)[..., None, :]
    logsumexp = logsumexp.mT

    def add_queries(j: Any, i: Any, given: tuple, grads: tuple, d_q: jax.Array) -> tuple:
        (keys, keys_transposed, values), (d_k, d_v) = given, grads
        block = _row_dots(keys, q[i])
        visible = _visible(causal, window, segments, (i * size, size), (j * size, size))
        if visible is not None:
            block = _masked(block, jnp.repeat(visible.mT, group, axis=2))
        weights = jnp.exp(block - logsumexp[i])
        d_scores = (weights * (_row_dots(values, d_out[i]) - mean[i])).astype(q.dtype)
        d_k += product(d_scores, q[i])
        d_v += product(weights.astype(v.dtype), d_out[i])
        return (d_k, d_v), d_q.at[i].add(product(keys_transposed, d_scores))

    d_q, d_k, d_v = (jnp.zeros_like(x, jnp.float32) for x in (q.mT, k, v))
    end = np.minimum(numbers + _reach(window, size, len(q)) + 1, len(q))
    spans = numbers if causal else np.zeros_like(numbers), end
    (d_k, d_v), d_q = _nested_loops(add_queries, spans, (k, transposed(k), v), (d_k, d_v), d_q)
    return transposed(d_q).astype(q.dtype), d_k.astype(k.dtype), d_v.astype(v.dtype), None


by_blocks.defvjp(_blocks_forward, _blocks_backward)
