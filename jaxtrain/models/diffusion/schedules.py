"""Noise schedules. Each maps times `t`, from 0 (clean) to 1 (noise), to `(alpha, sigma)`.

The noisy example at time `t` is `alpha * x + sigma * noise`.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

NoiseSchedule = Callable[[jax.Array], tuple[jax.Array, jax.Array]]

# Some signal is left at t = 1, because a prediction of the noise is divided by alpha.
_LAST_ANGLE = math.acos(0.02)


def flow_noise_schedule(t: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The straight line of flow matching."""
    return 1 - t, t


def cosine_noise_schedule(t: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A quarter circle that stops at an alpha of 0.02."""
    return jnp.cos(t * _LAST_ANGLE), jnp.sin(t * _LAST_ANGLE)


def linear_noise_schedule(t: jax.Array) -> tuple[jax.Array, jax.Array]:
    """DDPM's 1,000 betas from 0.0001 to 0.02, in continuous time."""
    return _from_summed_betas(0.1 * t + (20 - 0.1) * t**2 / 2)


def scaled_linear_noise_schedule(t: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Stable Diffusion's 1,000 betas from 0.00085 to 0.012, whose roots rise linearly."""
    first, rise = math.sqrt(0.85), math.sqrt(12) - math.sqrt(0.85)
    return _from_summed_betas(first**2 * t + first * rise * t**2 + rise**2 * t**3 / 3)


def _from_summed_betas(total: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.exp(-total / 2), jnp.sqrt(-jnp.expm1(-total))


SCHEDULES: dict[str, NoiseSchedule] = {
    "cosine": cosine_noise_schedule,
    "linear": linear_noise_schedule,
    "scaled_linear": scaled_linear_noise_schedule,
}
