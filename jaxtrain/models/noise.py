"""Random arrays for initial weights and dropout masks, from a hash of each element's index.

On a CPU, each call of `jax.random` becomes a loop of its own, which is slow to compile and to run.
A hash fuses into the operation that uses it, and is likewise the same under any sharding.
"""

import functools
import math

import jax
import jax.numpy as jnp


@functools.partial(jax.jit, static_argnames="shape")
def normal(key: jax.Array, shape: tuple[int, ...], std: float) -> jax.Array:
    """Float32 samples of a normal distribution with mean 0."""
    # The middles of 2**23 equal parts of (-1, 1), which float32 holds exactly.
    uniform = ((_bits(key, shape) >> 9) + 0.5) * 2.0**-22 - 1
    return std * math.sqrt(2) * jax.lax.erf_inv(uniform)


def dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    """Zeroes a share `rate` of `x` and scales up the rest. Without a key, does nothing."""
    if key is None or rate == 0:
        return x
    return jnp.where(_bits(key, x.shape) >= jnp.uint32(rate * 2**32), x / (1 - rate), 0)


@functools.partial(jax.jit, static_argnames="shape")
def _bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Each element's index, scrambled by two keyed rounds of MurmurHash3's 32-bit finaliser."""
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for word in jax.random.key_data(key)[-2:]:
        bits ^= word
        bits = (bits ^ bits >> 16) * jnp.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * jnp.uint32(0xC2B2AE35)
        bits ^= bits >> 16
    return bits
