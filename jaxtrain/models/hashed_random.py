"""Random arrays from a hash of each element's index.

On a CPU, each call of `jax.random` becomes a loop of its own, which is slow to compile and to run.
A hash fuses into the operation that uses it, and is likewise the same under any sharding.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp

_KEYS_AT_ONCE = 256


@functools.partial(jax.jit, static_argnames="shape")
def normal(key: jax.Array, shape: tuple[int, ...], std: float) -> jax.Array:
    """Float32 samples of a normal distribution with mean 0."""
    # The middles of 2**23 equal parts of (-1, 1), which float32 holds exactly.
    uniform = ((random_bits(key, shape) >> 9) + 0.5) * 2.0**-22 - 1
    return std * math.sqrt(2) * jax.lax.erf_inv(uniform)


@functools.partial(jax.jit, static_argnames="shape")
def random_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Uniform uint32: each element's index after two keyed rounds of MurmurHash3's finaliser."""
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for word in jax.random.key_data(key)[-2:]:
        bits ^= word
        bits = (bits ^ bits >> 16) * jnp.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * jnp.uint32(0xC2B2AE35)
        bits ^= bits >> 16
    return bits


def key_stream(key: jax.Array) -> Iterator[jax.Array]:
    """The keys of `jax.random.split(key, n)`, for an `n` without end."""
    for start in itertools.count(0, _KEYS_AT_ONCE):
        # Many at once, since each call of `jax.random` takes long to compile.
        keys = jax.random.split(key, start + _KEYS_AT_ONCE)
        yield from (keys[number] for number in range(start, len(keys)))
