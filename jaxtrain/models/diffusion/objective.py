"""The diffusion loss and the guided sampler, for any `denoiser(x, t, context)`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain.errors import ConfigError
from jaxtrain.models.diffusion.schedules import (
    NoiseSchedule,
    cosine_noise_schedule,
    flow_noise_schedule,
)

Denoiser = Callable[[jax.Array, jax.Array, Any], jax.Array]
"""Maps `x [rows, ...]`, `t [rows]` and a pytree of `[rows, ...]` arrays to an array like `x`."""

# Each prediction is `p * x + q * noise`. These give (p, q) from (alpha, sigma).
_TARGETS: dict[str, Callable[[Any, Any], tuple[Any, Any]]] = {
    "noise": lambda alpha, sigma: (0, 1),
    "v": lambda alpha, sigma: (-sigma, alpha),
    "flow": lambda alpha, sigma: (-1, 1),
}


def diffusion_loss(
    denoiser: Denoiser,
    x: jax.Array,
    context: Any,
    key: jax.Array,
    *,
    prediction: str = "flow",
    schedule: NoiseSchedule | None = None,
    unconditional: Any = None,
    context_dropout: float = 0.0,
) -> jax.Array:
    """Each row's mean squared error, float32 `[rows]`, at a random time and noise.

    Times are uniform, or logit-normal for `flow`.

    Args:
        x: clean examples, `[rows, ...]`, of about unit size.
        context: a pytree of `[rows, ...]` arrays, or None.
        prediction: what the denoiser gives: `noise`, `v` (`alpha * noise - sigma * x`) or `flow`
            (`noise - x`).
        schedule: by default `flow_noise_schedule` for `flow`, else `cosine_noise_schedule`.
        unconditional: one row of context, without the rows axis, that says nothing.
        context_dropout: the share of rows that get `unconditional`, which guidance needs.
    """
    schedule = _schedule_for(prediction, schedule)
    time_key, noise_key, dropout_key = jax.random.split(key, 3)
    x = jnp.asarray(x, jnp.float32)
    t = jax.random.uniform(time_key, (len(x),))
    if prediction == "flow":
        t = jax.nn.sigmoid(jax.scipy.special.ndtri(t))
    if context_dropout:
        dropped = jax.random.bernoulli(dropout_key, context_dropout, (len(x),))
        context = jax.tree.map(
            lambda given, empty: jnp.where(_per_row(dropped, given), empty, given),
            context,
            _unconditional_rows(unconditional, context, "context_dropout"),
        )
    noise = jax.random.normal(noise_key, x.shape)
    alpha, sigma = schedule(_per_row(t, x))
    p, q = _TARGETS[prediction](alpha, sigma)
    error = _denoise(denoiser, alpha * x + sigma * noise, t, context) - (p * x + q * noise)
    return jnp.square(error).reshape(len(x), -1).mean(-1)


def guided_sample(
    denoiser: Denoiser,
    noise: jax.Array,
    context: Any,
    *,
    prediction: str = "flow",
    schedule: NoiseSchedule | None = None,
    unconditional: Any = None,
    guidance_scale: float | jax.Array = 1.0,
    steps: int = 30,
    clip: float | None = None,
) -> jax.Array:
    """Turns standard normal `noise [rows, ...]` into samples, in one compiled loop.

    The steps are deterministic DDIM, which on `flow_noise_schedule` is exactly Euler's method.

    Args:
        guidance_scale: the prediction is `unconditional + scale * (conditional - unconditional)`.
            With 1, the unconditional pass is skipped.
        steps: evenly spaced in time.
        clip: keeps each step's estimate of the clean example within `[-clip, clip]`.

    The other arguments are those that `diffusion_loss` had in training.
    """
    schedule = _schedule_for(prediction, schedule)
    if steps < 1:
        raise ConfigError(f"steps is {steps}. It must be at least 1.")
    is_guided = isinstance(guidance_scale, jax.Array) or guidance_scale != 1
    if is_guided:
        empty = _unconditional_rows(unconditional, context, "guidance_scale")
        context = jax.tree.map(lambda *both: jnp.concatenate(both), context, empty)

    def predict(x: jax.Array, t: jax.Array) -> jax.Array:
        x = jnp.concatenate([x, x]) if is_guided else x
        out = _denoise(denoiser, x, jnp.full(len(x), t), context)
        if not is_guided:
            return out
        conditional, plain = jnp.split(out, 2)
        return conditional + (guidance_scale - 1) * (conditional - plain)

    def step(x: jax.Array, times: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        (alpha, sigma), (next_alpha, next_sigma) = map(schedule, times)
        p, q = _TARGETS[prediction](alpha, sigma)
        clean = (q * x - sigma * predict(x, times[0])) / (alpha * q - sigma * p)
        clean = clean if clip is None else clean.clip(-clip, clip)
        return next_alpha * clean + next_sigma * (x - alpha * clean) / sigma, None

    times = jnp.linspace(1, 0, steps + 1, dtype=jnp.float32)
    return jax.lax.scan(step, jnp.asarray(noise, jnp.float32), (times[:-1], times[1:]))[0]


def _schedule_for(prediction: str, schedule: NoiseSchedule | None) -> NoiseSchedule:
    if prediction not in _TARGETS:
        raise ConfigError(f"prediction is {prediction!r}. Choose one of: {', '.join(_TARGETS)}.")
    if prediction == "noise" and schedule is flow_noise_schedule:
        raise ConfigError(
            "flow_noise_schedule leaves no signal at t = 1, where a prediction of the noise then "
            "says nothing. Use prediction flow or v, or another schedule."
        )
    return schedule or (flow_noise_schedule if prediction == "flow" else cosine_noise_schedule)


def _denoise(denoiser: Denoiser, x: jax.Array, t: jax.Array, context: Any) -> jax.Array:
    out = denoiser(x, t, context)
    if out.shape != x.shape:  # It might broadcast, and train on nonsense.
        raise ConfigError(f"The denoiser gave shape {out.shape}. It must give x's, {x.shape}.")
    return out.astype(jnp.float32)


def _per_row(values: jax.Array, like: jax.Array) -> jax.Array:
    return values.reshape(-1, *[1] * (like.ndim - 1))


def _unconditional_rows(unconditional: Any, context: Any, needed_by: str) -> Any:
    if unconditional is None:
        raise ConfigError(f"{needed_by} needs `unconditional`, the context that says nothing.")
    return jax.tree.map(lambda rows, row: jnp.full_like(rows, row), context, unconditional)
