"""What passes information along a row, in training and with a cache.

A block's part hands its mixer and that mixer's inputs to an `Attend`, which its caller chose. So
packing, pairs of answers and generation each serve every kind of mixer.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxtrain.models.attention.attend import attention, by_kv_head, cached_attention
from jaxtrain.models.attention.choice import chosen_attention

Attend = Callable[..., jax.Array]
"""`attend(mixer, *inputs)` gives the mixer's output. All arrays are `[batch, length, ...]`."""


class Mixer(Protocol):
    """`inputs` and outputs are `[batch, length, ...]`. A state is a pytree of `[batch, ...]`."""

    def whole(self, inputs: tuple, causal: bool, segment_ids: jax.Array | None) -> jax.Array:
        """The output for whole rows, in which a position sees only its own segment."""

    def prefill(self, inputs: tuple, last: jax.Array, capacity: int) -> tuple[jax.Array, Any]:
        """The output, and the state after each row's `last` position, to go on to `capacity`."""

    def decode(self, inputs: tuple, state: Any, positions: jax.Array) -> tuple[jax.Array, Any]:
        """The output for one more position a row, and the next state."""


@dataclasses.dataclass(frozen=True)
class Attention:
    """Takes q, k and v. Its state is a ring of keys and values, no longer than the window."""

    kernel: str
    window: int | None = None

    def whole(self, inputs: tuple, causal: bool, segment_ids: jax.Array | None) -> jax.Array:
        options: dict[str, Any] = {"segment_ids": segment_ids, "window": self.window}
        return chosen_attention(self.kernel, *inputs, causal=causal, **options)

    def prefill(self, inputs: tuple, last: jax.Array, capacity: int) -> tuple[jax.Array, Any]:
        q, k, v = inputs
        size = min(self.window or capacity, capacity)
        rings = by_kv_head(k), by_kv_head(v)
        if (room := size - q.shape[1]) >= 0:
            rings = jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (0, 0), (0, room), (0, 0)]), rings)
        else:  # Each slot takes the latest position that falls on it. One with none is never seen.
            latest = jnp.maximum(last[:, None] - (last[:, None] - jnp.arange(size)) % size, 0)
            rings = jax.tree.map(
                lambda x: jnp.take_along_axis(x, latest[:, None, :, None], 2), rings
            )
        return attention(q, k, v, causal=True, window=self.window), rings

    def decode(self, inputs: tuple, state: Any, positions: jax.Array) -> tuple[jax.Array, Any]:
        size = state[0].shape[2]
        write = jax.vmap(lambda ring, x, slot: ring.at[:, slot].set(x[0]))
        k, v = (write(ring, x, positions % size) for ring, x in zip(state, inputs[1:], strict=True))
        is_filled = jnp.arange(size) <= positions[:, None, None]
        return cached_attention(inputs[0], k, v, is_filled), (k, v)


class OfPrompt(NamedTuple):
    """An encoder's keys and values, `by_kv_head`, and which are real, `[prompts, positions]`.

    As a state it never changes, so the beams of a prompt share it.
    """

    keys: jax.Array
    values: jax.Array
    mask: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class AttentionToEncoder:
    """Takes q. Only a call that has a state can do without `encoded`."""

    encoded: OfPrompt | None

    def whole(self, inputs: tuple, causal: bool, segment_ids: jax.Array | None) -> jax.Array:
        return self.decode(inputs, self.encoded, None)[0]

    def prefill(self, inputs: tuple, last: jax.Array, capacity: int) -> tuple[jax.Array, Any]:
        return self.decode(inputs, self.encoded, None)

    def decode(self, inputs: tuple, state: Any, positions: Any) -> tuple[jax.Array, Any]:
        if state is None:
            raise TypeError("This block attends to an encoder. Pass it that encoder's output.")
        q = inputs[0].reshape(len(state.mask), -1, *inputs[0].shape[2:])
        visible = state.mask[:, None].repeat(q.shape[1], axis=1)
        return cached_attention(q, state.keys, state.values, visible).reshape(
            inputs[0].shape
        ), state
