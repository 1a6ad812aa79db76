"""Next-token cross-entropy that never holds the logits of a whole long batch."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero

from jaxtrain.core import tuning
from jaxtrain.core.loss import Loss
from jaxtrain.core.products import Product, product, times_transpose, transposed
from jaxtrain.core.sharding import current_mesh
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.wide_sums import at_positions

# A chunk has enough positions to keep its products efficient, however many logits that makes.
_MIN_CHUNK = 64


def language_model_loss(
    model: Transformer,
    batch: Mapping[str, jax.Array],
    key: jax.Array | None,
    *,
    accuracy: bool = False,
) -> Loss:
    """Next-token cross-entropy, as a `Loss` whose mean is in nats a scored token.

    The logits are computed a few positions at a time, so they never fill memory. A CPU passes
    over the positions that are not scored.

    Args:
        batch: `inputs`, `targets` and the bool `mask` of scored targets, each `[rows, length]`.
            Optionally `segment_ids` and `positions` of that shape, for packed rows, and `task_id`
            `[rows]`, where -1 marks a padding row, which is not scored, and `soft_tokens`, as for
            `Transformer.hidden`.
        key: draws the dropout masks.
        accuracy: adds the metric `token_accuracy`, each row's number of targets whose logit is
            above all others.

    Returns:
        Each row's summed cross-entropy, `[rows]`, and as its weight the row's number of scored
        targets, `[rows]`.

    The gradient comes from the result's `fused_total`. To add a term, build a new `Loss` from its
    `total` and `weight`; replacing `total` alone would change what is logged, not what is learned.

    Example:
        A term that needs the logits, such as a z-loss, starts from a call of the model:

        >>> import optax
        >>> def with_z_loss(model, batch, key):
        ...     packing = {name: batch.get(name) for name in ("segment_ids", "positions")}
        ...     logits = model(batch["inputs"], key=key, **packing).astype(jnp.float32)
        ...     losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
        ...     losses += 1e-4 * jax.nn.logsumexp(logits, axis=-1) ** 2
        ...     return Loss(losses.sum(1, where=batch["mask"]), batch["mask"].sum(1))
        >>> from jaxtrain.models.transformer_config import TransformerConfig
        >>> config = TransformerConfig(256, 64, d_model=32, num_heads=2, num_layers=1, d_ff=64)
        >>> model, tokens = Transformer(config, jax.random.key(0)), jnp.arange(9)[None]
        >>> batch = {"inputs": tokens[:, :-1], "targets": tokens[:, 1:], "mask": tokens[:, 1:] > 0}
        >>> plain = language_model_loss(model, batch, None)
        >>> added = with_z_loss(model, batch, None).total - plain.total
        >>> round(float(added[0]) / 8, 3)  # 1e-4 * log(256) ** 2 a token.
        0.003
    """
    given: dict[str, Any] = {key: batch[key] for key in ("soft_tokens", "encoded") if key in batch}
    hidden = model.hidden(
        batch["inputs"],
        segment_ids=batch.get("segment_ids"),
        positions=batch.get("positions"),
        key=key,
        **given,
    )
    mask = jnp.asarray(batch["mask"], bool)
    if "task_id" in batch:
        mask &= batch["task_id"][:, None] >= 0
    weights = mask.astype(jnp.float32)
    targets = jnp.where(mask, batch["targets"], 0)
    mesh = current_mesh()
    budget = tuning.logits_per_device() * (1 if mesh is None else mesh.size)
    chunk = max(_MIN_CHUNK, budget // (len(mask) * model.config.vocab_size))
    how = chunk, model.config.tie_embeddings, model.config.logit_cap
    total, rows, correct = cross_entropy(hidden, model.output_matrix(), targets, weights, *how)
    return Loss(rows, weights.sum(1), {"token_accuracy": correct} if accuracy else {}, total)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5, 6))
def cross_entropy(
    hidden: jax.Array,
    matrix: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    chunk: int,
    is_tied: bool = False,
    cap: float | None = None,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Weighted cross-entropy of the logits `hidden @ matrix`, `chunk` positions at a time.

    The gradient of the scalar is computed while each chunk's logits are at hand, so they are
    neither kept nor computed twice. That of the per-row sums costs a second pass.

    Args:
        hidden: `[rows, length, width]`.
        matrix: `[width, vocabulary]`.
        targets, weights: `[rows, length]`. Neither is differentiated.
        is_tied: whether `matrix` is the transpose of an array, which is then read as it lies.
        cap: as `TransformerConfig.logit_cap`.

    Returns:
        The scalar sum, the `[rows]` sums, and the `[rows]` weight of targets with the top logit.
    """
    rows, correct, _ = _score_chunks(
        hidden, matrix, targets, weights, chunk, is_tied, cap, (False, False)
    )
    return rows.sum(), rows, correct


def _forward(
    hidden: CustomVJPPrimal,
    matrix: CustomVJPPrimal,
    targets: CustomVJPPrimal,
    weights: CustomVJPPrimal,
    chunk: int,
    is_tied: bool,
    cap: float | None,
) -> tuple[tuple, tuple]:
    inputs = hidden.value, matrix.value, targets.value, weights.value
    wanted = hidden.perturbed, matrix.perturbed
    rows, correct, grads = _score_chunks(*inputs, chunk, is_tied, cap, wanted)
    return (rows.sum(), rows, correct), (inputs, grads)


def _backward(
    chunk: int, is_tied: bool, cap: float | None, saved: tuple, cotangents: tuple
) -> tuple:
    (hidden, matrix, targets, weights), grads = saved
    d_total, d_rows, _ = cotangents
    scale = 0.0 if isinstance(d_total, SymbolicZero) else d_total
    if not isinstance(d_rows, SymbolicZero):
        weights, scale = weights * (d_rows[:, None] + scale), 1.0
        wanted = grads[0] is not None, grads[1] is not None
        _, _, grads = _score_chunks(hidden, matrix, targets, weights, chunk, is_tied, cap, wanted)
    d_hidden, d_matrix = (
        None if grad is None else (scale * grad).astype(value.dtype)
        for grad, value in zip(grads, (hidden, matrix), strict=True)
    )
    return d_hidden, d_matrix, None, None


cross_entropy.defvjp(_forward, _backward, symbolic_zeros=True)


def _score_chunks(
    hidden: jax.Array,
    matrix: jax.Array,
    targets: jax.Array,
    weights: jax.Array,
    chunk: int,
    is_tied: bool,
    cap: float | None,
    wanted: tuple[bool, bool],
) -> tuple[jax.Array, jax.Array, tuple]:
    """Per-row losses and correct targets, and the `wanted` gradients, of `hidden` and `matrix`."""
    rows, length, width = hidden.shape
    count = math.ceil(length / chunk)
    size = math.ceil(length / count)
    # Each replica sums its own gradient, so there is one all-reduce, not one for each chunk.
    mesh = current_mesh()
    replicas = 1
    if mesh is not None and rows % mesh.shape["data"] == 0:
        replicas = mesh.shape["data"]
    to_logits, from_logits = _output_products(matrix, is_tied)
    softmax = _softmax_in_place if tuning.on_cpu() else _softmax_in_one_pass

    # Each row's scored positions go first, and the chunks that then hold none are left out. Only
    # on a CPU: in a loop of unknown length, a GPU waits for the host at every turn.
    order = None
    needed: int | jax.Array = count
    if count > 1 and tuning.on_cpu():
        order = jnp.argsort(weights == 0, axis=1, stable=True)
        needed = ((weights != 0).sum(1).max() + size - 1) // size

    def to_chunks(x: jax.Array) -> jax.Array:
        # Chunks cut across positions, so the rows stay on the devices that hold them.
        x = x if order is None else at_positions(x, order)
        x = jnp.pad(x, [(0, 0), (0, count * size - length)] + [(0, 0)] * (x.ndim - 2))
        x = x.reshape(rows, count, size, -1).swapaxes(0, 1)
        return x.reshape(count, replicas, rows // replicas * size, -1)

    chunks = to_chunks(hidden), to_chunks(targets), to_chunks(weights)

    def add_chunk(index: jax.Array, sums: tuple) -> tuple:
        row_losses, row_correct, d_hidden, d_matrix = sums
        h, target, weight = (x[index] for x in chunks)
        raw = to_logits(h)
        found = softmax(cap * jnp.tanh(raw / cap) if cap else raw, target)
        top = jnp.maximum(found.target, found.rival)
        total = found.others + jnp.exp(found.target - top)
        losses = top + jnp.log(total) - found.target
        row_losses += (losses * weight).reshape(rows, size).sum(1)
        row_correct += ((found.target > found.rival) * weight).reshape(rows, size).sum(1)
        # The logits' gradient is `share * found.slopes`. A CPU saves a pass over them by scaling
        # the narrow arrays beside them instead.
        share = weight / total
        wide, narrow = (1, share) if tuning.on_cpu() else (share, 1)
        wide = wide * (1 - jnp.tanh(raw / cap) ** 2) if cap else wide
        slopes = (wide * found.slopes).astype(h.dtype)
        if d_hidden is not None:
            d_hidden = d_hidden.at[index].set(narrow * from_logits(slopes))
        if d_matrix is not None:
            d_matrix += product(transposed((narrow * h).astype(h.dtype)), slopes)
        return row_losses, row_correct, d_hidden, d_matrix

    def zeros(*shape: int) -> jax.Array:
        return jnp.zeros_like(hidden, jnp.float32, shape)  # Under `shard_map`, varying like it.

    d_hidden = zeros(*chunks[0].shape) if wanted[0] else None
    d_matrix = zeros(replicas, *matrix.shape) if wanted[1] else None
    start = zeros(rows), zeros(rows), d_hidden, d_matrix
    losses, correct, d_hidden, d_matrix = jax.lax.fori_loop(0, needed, add_chunk, start)
    if d_hidden is not None:
        d_hidden = d_hidden.reshape(count, rows, size, width).swapaxes(0, 1)
        d_hidden = d_hidden.reshape(rows, -1, width)[:, :length]
        d_hidden = d_hidden if order is None else at_positions(d_hidden, jnp.argsort(order, axis=1))
    if d_matrix is not None:
        d_matrix = transposed(d_matrix.sum(0)).T if is_tied else d_matrix.sum(0)
    return losses, correct, (d_hidden, d_matrix)


def _output_products(matrix: jax.Array, is_tied: bool) -> tuple[Product, Product]:
    """`x -> x @ matrix` and `x -> x @ matrix.T`, for use in a loop."""
    if is_tied:
        table = matrix.T
        return times_transpose(table), lambda x: product(x, table)
    return lambda x: product(x, matrix), times_transpose(matrix)


class _Softmax(NamedTuple):
    """Each position's terms, `[..., 1]`, where `exps` is `exp(logits - the top logit)`.

    Attributes:
        target: the target's logit; NaN for an id past the vocabulary.
        rival: the highest of the other logits.
        others: the sum of the others' `exps`.
        slopes: `[..., vocabulary]`: the others' `exps`, and `-others` at the target.
    """

    target: jax.Array
    rival: jax.Array
    others: jax.Array
    slopes: jax.Array


def _softmax_in_place(logits: jax.Array, target: jax.Array) -> _Softmax:
    """For a CPU, which sets one number a row at next to no cost, and is slow at `argmax`."""

    @jax.vmap
    @jax.vmap  # Unlike `put_along_axis`, this lets sharded rows stay where they are.
    def with_target(row: jax.Array, place: jax.Array, value: jax.Array) -> jax.Array:
        return row.at[place].set(value, unique_indices=True)

    target_logit = jnp.take_along_axis(logits, target, axis=-1)
    logits, target_logit = jax.lax.optimization_barrier((logits, target_logit))  # Or it is copied.
    logits = with_target(logits, target, jnp.full_like(target_logit, -jnp.inf))
    rival = logits.max(-1, keepdims=True)
    exps = jnp.exp(logits - jnp.maximum(rival, target_logit))
    others = exps.sum(-1, keepdims=True)
    return _Softmax(target_logit, rival, others, with_target(exps, target, -others))


def _softmax_in_one_pass(logits: jax.Array, target: jax.Array) -> _Softmax:
    """By Milakov and Gimelshein's online softmax (2018), whose sums read the logits once."""

    def merge(left: tuple, right: tuple) -> tuple:
        (left_top, left_sum, left_target), (right_top, right_sum, right_target) = left, right
        gap = left_top - right_top
        lesser = jnp.exp(-jnp.abs(gap))
        sum_exps = jax.lax.select(
            gap > 0, left_sum + lesser * right_sum, lesser * left_sum + right_sum
        )
        return jnp.maximum(left_top, right_top), sum_exps, left_target + right_target

    vocabulary, lowest = logits.shape[-1], jnp.finfo(logits.dtype).min
    is_target = jnp.arange(vocabulary) == target
    terms = (
        jnp.where(is_target, lowest, logits),
        (~is_target).astype(logits.dtype),
        jnp.where(is_target, logits, 0),
    )
    nothing = tuple(np.array([lowest, 0, 0], logits.dtype))
    sums = jax.lax.reduce(terms, nothing, merge, [logits.ndim - 1])
    rival, sum_exps, target_logit = (x[..., None] for x in sums)
    target_logit = jnp.where((target >= 0) & (target < vocabulary), target_logit, jnp.nan)
    top = jnp.maximum(rival, target_logit)
    others = sum_exps * jnp.exp(rival - top)
    slopes = jnp.where(is_target, -others, jnp.exp(logits - top))
    return _Softmax(target_logit, rival, others, slopes)
