"""Matrix products in the forms that each device is quick at.

XLA's quick CPU kernels want the left side as it lies in memory. Its bfloat16 kernel, which is twice
as fast as float32's, wants the right side so too, and a float32 result. Writing a transpose out
costs about a tenth of a product. Accelerators take every form.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain.core import tuning

Product = Callable[[jax.Array], jax.Array]


def transposed(x: jax.Array) -> jax.Array:
    """`x.mT`, which a CPU writes out in a pass of its own."""
    return tuning.stored(tuning.stored(x).mT)


def product(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a @ b` in float32."""
    return jnp.matmul(a, b, preferred_element_type=jnp.promote_types(a.dtype, jnp.float32))


def times_transpose(b: jax.Array) -> Product:
    """The function `a -> a @ b.mT`, in float32. What `b` needs is done once, for all its calls."""
    if tuning.on_cpu() and b.dtype == jnp.bfloat16:
        return functools.partial(product, b=transposed(b))
    wide = jnp.promote_types(b.dtype, jnp.float32)
    return lambda a: jnp.einsum("...id,...jd->...ij", a, b, preferred_element_type=wide)


def linear(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`x @ kernel` in the dtype of `x`, with both passes suited to the device and the mesh.

    Under FSDP the backward pass gathers the kernel again, where the compiler would keep every
    layer's from the forward pass.
    """
    # Under `shard_map`, a hand-written gradient would have to sum over the replicas itself.
    if x.dtype != kernel.dtype or jax.sharding.get_abstract_mesh().manual_axes:
        return x @ kernel
    if x.ndim == 2 and (tuning.on_cpu() or tuning.gathers_weights()):
        return _linear(x, kernel)
    return x @ kernel


@jax.custom_vjp
def _linear(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return product(x, kernel).astype(x.dtype) if tuning.on_cpu() else x @ kernel


def _linear_forward(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, Any]:
    return _linear(x, kernel), (x, kernel)


def _linear_backward(saved: Any, d_out: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    return _input_gradient(kernel, d_out), _kernel_gradient(x, d_out)


_linear.defvjp(_linear_forward, _linear_backward)


def _input_gradient(kernel: jax.Array, d_out: jax.Array) -> jax.Array:
    if tuning.on_cpu():
        return times_transpose(kernel)(d_out).astype(kernel.dtype)
    return d_out @ jax.lax.optimization_barrier(kernel).T


def _kernel_gradient(x: jax.Array, d_out: jax.Array) -> jax.Array:
    if not tuning.on_cpu():
        return x.T @ d_out
    if x.shape[1] <= d_out.shape[1]:  # The narrower side is the cheaper to transpose.
        return product(transposed(x), d_out).astype(x.dtype)
    return transposed(product(transposed(d_out), x)).astype(x.dtype)
