"""Frozen matrices at 4 bits a value: the NormalFloat of Dettmers et al. (2023), "QLoRA".

The values are those of bitsandbytes. A matrix is read in PyTorch's order, `[outputs, inputs]`, and
cut into blocks of 64. A block keeps its largest magnitude, and each value the nearest of 16 levels.

`codes` is `uint8[blocks, 32]`, with a block's first half in the high bits, so that unpacking reads
whole vectors. `scales` is `uint32[blocks]`, the bits of floats, which no cast of a state touches.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from jaxtrain.core import products, tuning
from jaxtrain.core.sharding import current_mesh

BLOCK = 64
LEVELS = np.array(
    [
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453,
        -0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0,
        0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ],
    np.float32,
)  # fmt: skip


@jax.jit
def quantize(kernel: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The `codes` and `scales` of an `[inputs, outputs]` kernel."""
    values = kernel.T.astype(jnp.float32).ravel()
    blocks = jnp.pad(values, (0, -len(values) % BLOCK)).reshape(-1, BLOCK)
    scales = jnp.abs(blocks).max(1)
    # By the reciprocal, which the barrier keeps apart: a division rounds differently.
    reciprocals = jax.lax.optimization_barrier(1 / jnp.maximum(scales, np.finfo("f").tiny))
    shares = blocks * reciprocals[:, None]
    levels = sum((shares > edge).astype(jnp.uint8) for edge in (LEVELS[1:] + LEVELS[:-1]) / 2)
    first, second = jnp.split(levels, 2, axis=1)
    return first << 4 | second, jax.lax.bitcast_convert_type(scales, jnp.uint32)


@functools.partial(jax.jit, static_argnums=(0, 3))
def unpack(shape: tuple[int, ...], codes: jax.Array, scales: jax.Array, dtype: Any) -> jax.Array:
    """The transpose, `[outputs, inputs]`, of the kernel of `shape`."""
    levels = codes[:, None].astype(jnp.int32) >> np.array([[4], [0]], np.int32)
    # A tree of choices on the four bits vectorises, where a lookup would not.
    values: Any = list(LEVELS)
    for bit in (1, 2, 4, 8):
        is_set = levels & bit > 0
        values = [jnp.where(is_set, b, a) for a, b in zip(values[::2], values[1::2], strict=True)]
    blocks = values[0] * jax.lax.bitcast_convert_type(scales, jnp.float32)[:, None, None]
    return tuning.stored(blocks.astype(dtype)).ravel()[: math.prod(shape)].reshape(shape[::-1])


def rounded(kernel: np.ndarray) -> np.ndarray:
    """What `kernel` comes to at 4 bits, in float32."""
    return np.asarray(unpack(kernel.shape, *quantize(kernel), jnp.float32)).T


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def linear(shape: tuple[int, ...], x: jax.Array, codes: jax.Array, scales: jax.Array) -> jax.Array:
    """`x @ kernel`. Each pass unpacks the kernel for its own product, so it is never kept wide."""
    x, matrix = _unpacked_for(x, shape, codes, scales)
    return products.times_transpose(matrix)(x).astype(x.dtype) if tuning.on_cpu() else x @ matrix.T


def _forward(shape: tuple[int, ...], x: jax.Array, *packed: jax.Array) -> tuple[jax.Array, tuple]:
    return linear(shape, x, *packed), packed


def _backward(shape: tuple[int, ...], packed: tuple, d_out: jax.Array) -> tuple:
    d_out, matrix = _unpacked_for(d_out, shape, *packed)
    return products.linear(d_out, matrix), None, None


linear.defvjp(_forward, _backward)


def _unpacked_for(
    x: jax.Array, shape: tuple[int, ...], codes: jax.Array, scales: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """`x` and the matrix, which the compiler cannot unpack before `x` is there, or just once."""
    x, codes, scales = jax.lax.optimization_barrier((x, codes, scales))
    if (mesh := current_mesh()) is not None and mesh.shape["fsdp"] > 1:
        codes, scales = jax.lax.with_sharding_constraint((codes, scales), PartitionSpec())
    return x, unpack(shape, codes, scales, x.dtype)
