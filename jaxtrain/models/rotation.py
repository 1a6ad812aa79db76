"""Rotary positions, and the ways to stretch them over a longer context."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core import tuning

Rotation = tuple[jax.Array, jax.Array]


def make_rotation(
    positions: jax.Array,
    width: int,
    theta: float,
    scaling: Sequence[float] | None = None,
    kind: str = "llama3",
    turning: int | None = None,
) -> Rotation:
    """Cosines and sines, `[batch, length, 1, width / 2]`, for `[batch, length]` positions.

    The other arguments are the fields of a `Rotary`.
    """
    frequencies = frequencies_of(width, theta, scaling, kind)
    gain = scaling[4] if scaling is not None and kind == "yarn" else 1.0
    if turning is not None:
        frequencies *= np.arange(width // 2) < turning
    angles = positions[:, :, None, None] * frequencies
    return tuning.stored(gain * jnp.cos(angles)), tuning.stored(gain * jnp.sin(angles))


def frequencies_of(
    width: int, theta: float, scaling: Sequence[float] | None = None, kind: str = "llama3"
) -> jax.Array:
    """The angle that each pair of features turns by from one position to the next."""
    # Rounded as in `transformers`, and on the host: a device's power is often a bit off, which
    # a late position multiplies.
    exponents = np.arange(0, width, 2, dtype=np.float32) / width
    frequencies = jnp.asarray(1 / np.float32(theta ** np.float64(exponents)))
    if scaling is None:
        return frequencies
    kept = 0 if kind == "linear" else _share_kept(frequencies, theta, kind, *scaling[1:4])
    return frequencies * (kept + (1 - kept) / scaling[0])


def _share_kept(
    frequencies: jax.Array, theta: float, kind: str, low: float, high: float, length: float
) -> jax.Array:
    """0 for a frequency that turns under `low` times in `length`, and 1 above `high` times.

    Between them, Llama 3 interpolates by the turns, and YaRN by the frequency's number.
    """
    if kind == "llama3":
        return jnp.clip((length * frequencies / (2 * jnp.pi) - low) / (high - low), 0, 1)
    count = len(frequencies)
    fast, slow = (count * math.log(length / (2 * math.pi * n), theta) for n in (high, low))
    first, last = max(math.floor(fast), 0), min(math.ceil(slow), 2 * count - 1)
    return 1 - jnp.clip((jnp.arange(count) - first) / (last - first or 1e-3), 0, 1)


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    """Rotary positions on `[batch, length, heads, head_dim]`, in Hugging Face's half-split form.

    Features past the rotation's width stay as they are.
    """
    cos, sin = rotation
    half = cos.shape[-1]
    cuts = [half] if 2 * half == x.shape[-1] else [half, 2 * half]
    a, b, *rest = jnp.split(tuning.stored(x), cuts, axis=-1)
    turned = jnp.concatenate([a * cos - b * sin, b * cos + a * sin, *rest], axis=-1)
    return tuning.stored(turned.astype(x.dtype))
