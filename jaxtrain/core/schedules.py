"""Learning-rate schedules: a linear warm-up, then a fall that never rises again."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxtrain.errors import ConfigError

SCHEDULES = ("cosine", "linear", "constant", "wsd")


def make_schedule(
    name: str,
    lr: float,
    *,
    warmup_steps: int,
    decay_steps: int | None,
    min_lr: float,
    decay_fraction: float,
) -> optax.Schedule:
    """The rate as a function of the number of steps already taken. See `optimizer`."""
    if name not in SCHEDULES:
        raise ConfigError(f"schedule is {name!r}. Choose one of: {', '.join(SCHEDULES)}.")
    if name != "constant" and decay_steps is None:
        raise ConfigError(f"A {name} schedule needs decay_steps, the step at which it ends.")
    if name != "constant" and min_lr > lr:
        raise ConfigError(
            f"min_lr ({min_lr}) is above lr ({lr}), so the rate would rise. Lower it."
        )
    if not 0 <= decay_fraction <= 1:
        raise ConfigError(f"decay_fraction is {decay_fraction}. It must be from 0 to 1.")
    end = decay_steps or 0
    start = max(warmup_steps, end - max(round(decay_fraction * end), 1) if name == "wsd" else 0)
    length = max(end - start, 1)
    fall = {
        "cosine": optax.cosine_decay_schedule(1.0, length),
        "constant": optax.constant_schedule(1.0),
    }.get(name, optax.linear_schedule(1.0, 0.0, length))

    def schedule(step: Any) -> jax.Array:
        # Counting from 1 spends no batch at a rate of zero.
        rising = lr * (step + 1) / max(warmup_steps, 1)
        falling = min_lr + (lr - min_lr) * fall(jnp.maximum(step - start, 0))
        return jnp.where(step < warmup_steps, rising, falling).astype(jnp.float32)

    return schedule
