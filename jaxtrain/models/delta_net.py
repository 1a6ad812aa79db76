"""Gated DeltaNet, by Yang, Kautz and Hatamizadeh (2024): a mixer whose state is one matrix a head.

At each position the state decays, and is corrected towards mapping that position's key to its
value: `S = a S`, then `S += k (b (v - S'k))'`. The output is `S'q`.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core import tuning
from jaxtrain.models.block_parts import Context, Keys, Layers, from_residual, to_residual
from jaxtrain.models.hashed_random import normal
from jaxtrain.models.layers import Norm, Table
from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.models.wide_sums import widen

_exactly = functools.partial(jnp.matmul, precision="highest")


@dataclasses.dataclass(frozen=True)
class GatedDeltaNet:
    """A block's part, as in Qwen3.5. A causal convolution of `taps` comes before the rule."""

    key_heads: int
    value_heads: int
    key_width: int
    value_width: int
    taps: int

    def build(self, config: TransformerConfig, keys: Keys) -> Layers:
        values, heads = self.value_heads * self.value_width, self.value_heads
        channels = 2 * self.key_heads * self.key_width + values
        widths = {"qkv": channels, "out_gate": values, "strength": heads, "decay": heads}
        return {
            **{name: from_residual(config, next(keys), n, False) for name, n in widths.items()},
            "conv": Table(normal(next(keys), (channels, 1, self.taps), self.taps**-0.5)),
            "decay_rate": Table(jnp.log(jnp.linspace(0.01, 16, heads))),
            "decay_bias": Table(jnp.ones(heads)),
            "out_norm": Norm(self.value_width, centred=False, bias=False, eps=config.norm_eps),
            "mixed_out": to_residual(config, next(keys), values),
        }

    def __call__(self, block: Any, x: jax.Array, context: Context) -> jax.Array:
        rate, bias, conv = (
            widen(table.weight[...]) for table in (block.decay_rate, block.decay_bias, block.conv)
        )
        log_decay = -jnp.exp(rate) * jax.nn.softplus(widen(block.decay(x)) + bias)
        inputs = block.qkv(x), log_decay, jax.nn.sigmoid(widen(block.strength(x)))
        by_row = (each.reshape(len(x) // context.length, context.length, -1) for each in inputs)
        mixed = context.attend(_DeltaRule(self, tuning.stored(conv[:, 0].T)), *by_row)
        mixed = block.out_norm(mixed.reshape(len(x), -1, self.value_width)).reshape(len(x), -1)
        return block.mixed_out((mixed * jax.nn.silu(widen(block.out_gate(x)))).astype(x.dtype))


@dataclasses.dataclass(frozen=True, eq=False)
class _DeltaRule:
    """A `Mixer` of the joined q, k and v, and each head's log of `a` and its `b`, in float32.

    Its state is the convolution's last inputs, and `S` as `[batch, heads, key_width, value_width]`.
    """

    part: GatedDeltaNet
    conv: jax.Array

    def whole(self, inputs: tuple, causal: bool, segment_ids: jax.Array | None) -> jax.Array:
        qkv, log_decay, strength = inputs
        records = None
        if segment_ids is not None:  # Numbered from 0, whatever their ids.
            records = (jnp.diff(segment_ids, prepend=segment_ids[:, :1]) != 0).cumsum(1)
        heads = jax.checkpoint(self._heads)(self._padded(qkv), records)
        return delta_rule(*heads, log_decay, strength, records)[0]

    def prefill(self, inputs: tuple, last: jax.Array, capacity: int) -> tuple[jax.Array, Any]:
        qkv, *gates = inputs
        padded = self._padded(qkv)
        # Padding neither decays the state nor writes to it.
        is_real = (jnp.arange(qkv.shape[1]) <= last[:, None])[..., None]
        log_decay, strength = (jnp.where(is_real, gate, 0) for gate in gates)
        out, state = delta_rule(*self._heads(padded), log_decay, strength)
        recent = last[:, None] + jnp.arange(1, self.part.taps)
        return out, (jnp.take_along_axis(padded, recent[..., None], axis=1), state)

    def decode(self, inputs: tuple, state: Any, positions: jax.Array) -> tuple[jax.Array, Any]:
        (qkv, log_decay, strength), (recent, matrix) = inputs, state
        recent = jnp.concatenate([recent, qkv], axis=1)
        q, k, v = (x[:, 0] for x in self._heads(recent))
        matrix *= jnp.exp(log_decay[:, 0, :, None, None])
        change = strength[:, 0, :, None] * (v - (matrix * k[..., None]).sum(-2))
        matrix += k[..., None] * change[..., None, :]
        return (matrix * q[..., None]).sum(-2)[:, None], (recent[:, 1:], matrix)

    def _padded(self, x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, 0), (self.part.taps - 1, 0)] + [(0, 0)] * (x.ndim - 2))

    def _heads(self, padded: jax.Array, records: jax.Array | None = None) -> tuple[jax.Array, ...]:
        """q, k and v as `[batch, length, value_heads, width]`, after the convolution."""
        part, length = self.part, padded.shape[1] - self.part.taps + 1
        padded, terms = tuning.stored(padded), []
        for tap in range(part.taps):
            term = padded[:, tap : tap + length] * self.conv[tap]
            if records is not None:
                is_own = self._padded(records)[:, tap : tap + length] == records
                term = jnp.where(is_own[..., None], term, 0)
            terms.append(term)
        mixed = tuning.stored(jax.nn.silu(sum(terms)))
        keys = part.key_heads * part.key_width
        q, k, v = map(tuning.stored, jnp.split(mixed, [keys, 2 * keys], axis=-1))

        def unit(x: jax.Array) -> jax.Array:
            x = x.reshape(*x.shape[:2], part.key_heads, -1)
            x *= jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)
            return x.repeat(part.value_heads // part.key_heads, axis=2)

        v = v.reshape(*v.shape[:2], part.value_heads, -1)
        return unit(q) * part.key_width**-0.5, unit(k), v


@functools.partial(jax.jit, static_argnames="size")
def delta_rule(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    log_decay: jax.Array,
    strength: jax.Array,
    records: jax.Array | None = None,
    size: int = 64,
) -> tuple[jax.Array, jax.Array]:
    """The outputs, shaped like `v`, and the last state. It keeps one state for each chunk.

    Within a chunk of `size` positions, the corrections solve one triangular system.

    Args:
        q, k, v: float32 `[batch, length, heads, width]`.
        log_decay, strength: `[batch, length, heads]`.
        records: `[batch, length]`, ascending. The state starts from zero where it changes.
    """
    batch, length = v.shape[:2]
    records = jnp.zeros((batch, length), int) if records is None else records

    def chunks(x: jax.Array, mode: str = "constant") -> jax.Array:
        """`[chunks, batch, heads, size, width]`."""
        x = x.reshape(*x.shape, *[1] * (4 - x.ndim))
        x = jnp.pad(x, [(0, 0), (0, -length % size), (0, 0), (0, 0)], mode)
        return tuning.stored(x.reshape(batch, -1, size, *x.shape[2:]).transpose(1, 0, 3, 2, 4))

    q, k, v, log_decay, strength = map(chunks, (q, k, v, log_decay, strength))
    records = chunks(records, "edge")
    total = tuning.stored(log_decay.cumsum(-2))
    # How much of an earlier correction, and of the chunk's first state, is left at each position.
    is_earlier = np.tri(size, dtype=bool) & (records == records.mT)
    left = jnp.exp(jnp.where(is_earlier, total - total.mT, -jnp.inf))
    before = jnp.roll(records[..., -1:, :], 1, axis=0)
    first_left = jnp.where(records == before, jnp.exp(total), 0)

    solve = _inverse(jnp.tril(strength * left * (k @ k.mT), -1)) * strength.mT
    values, keys = solve @ v, solve @ (first_left * k)
    written = tuning.stored(k * left[..., -1, :, None]).mT
    ends = _chunk_states(first_left[..., -1:, :], written, keys, written @ values)
    starts = _shifted(ends)
    out = (first_left * q) @ starts + (left * (q @ k.mT)) @ (values - keys @ starts)
    out = tuning.stored(out).transpose(1, 0, 3, 2, 4)
    return out.reshape(batch, -1, *out.shape[3:])[:, :length], ends[-1]


def _chunk_states(
    kept: jax.Array, written: jax.Array, keys: jax.Array, added: jax.Array
) -> jax.Array:
    """`S[c] = (kept[c] - written[c] @ keys[c]) @ S[c - 1] + added[c]`, for each chunk `c`.

    Both passes overwrite their input. The outputs of a `scan` would start as zeros, which a GPU's
    compiler makes for all layers at once, and keeps.
    """
    count = len(added)

    def residual(ends: jax.Array) -> jax.Array:
        starts = _shifted(ends)
        return ends - kept * starts + written @ (keys @ starts)

    def forward(c: jax.Array, states: jax.Array) -> jax.Array:
        state = states[c - 1]
        return _add_at(states, c, kept[c] * state - written[c] @ (keys[c] @ state))

    def backward(turn: jax.Array, states: jax.Array) -> jax.Array:
        state = states[c := count - turn]
        return _add_at(states, c - 1, kept[c] * state - keys[c].mT @ (written[c].mT @ state))

    return jax.lax.custom_linear_solve(
        residual,
        added,
        solve=lambda _, given: jax.lax.fori_loop(1, count, forward, given),
        transpose_solve=lambda _, given: jax.lax.fori_loop(1, count, backward, given),
    )


def _add_at(array: jax.Array, index: jax.Array, change: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(array, array[index] + change, index, 0)


def _shifted(ends: jax.Array) -> jax.Array:
    """The state at the start of each chunk."""
    return jnp.concatenate([jnp.zeros_like(ends[:1]), ends[:-1]])


@jax.custom_jvp
def _inverse(lower: jax.Array) -> jax.Array:
    """`(1 + lower) ** -1` for a strictly lower triangle, from diagonal blocks that double in size.

    It is made of products alone, which are sharded as their inputs are.
    """
    rows, columns = np.indices(lower.shape[-2:])
    # The highest bit in which two indices differ is the level at which they share a block.
    levels = np.frexp(rows ^ columns)[1]
    inverse = (rows == columns) - jnp.where(levels == 1, lower, 0)
    for level in range(2, levels.max() + 1):
        inverse -= _exactly(_exactly(inverse, jnp.where(levels == level, lower, 0)), inverse)
    return inverse


@_inverse.defjvp
def _inverse_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse(*primals)
    return inverse, -_exactly(_exactly(inverse, *tangents), inverse)
