"""A short name for the content of arrays, computed where they are and under any sharding."""

import hashlib
import json
from collections.abc import Mapping

import jax
import jax.numpy as jnp


def fingerprint(arrays: Mapping[str, jax.Array]) -> str:
    """The same on every process, and different if any name, shape, dtype or bit is."""
    # One at a time: CPU devices deadlock under JAX 0.10 when many sums over them are queued.
    summary = [[name, x.shape, x.dtype.name, int(_hash(x))] for name, x in arrays.items()]
    return hashlib.sha256(json.dumps(summary).encode()).hexdigest()[:16]


@jax.jit
def _hash(array: jax.Array) -> jax.Array:
    parts = jnp.stack([array.real, array.imag]) if jnp.iscomplexobj(array) else array
    width = min(parts.dtype.itemsize, 4)
    bits = jax.lax.bitcast_convert_type(parts, f"uint{8 * width}").astype(jnp.uint32)
    for axis in range(bits.ndim):
        bits ^= jax.lax.broadcasted_iota(jnp.uint32, bits.shape, axis) * jnp.uint32(0x9E3779B1)
        bits = (bits ^ bits >> 16) * jnp.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * jnp.uint32(0xC2B2AE35)
    # A wrapping sum of integers does not depend on its order.
    return (bits ^ bits >> 16).sum(dtype=jnp.uint32)
