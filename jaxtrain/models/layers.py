"""The small parts of a transformer. Each computes in the dtype of its input and parameters."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxtrain.core import tuning
from jaxtrain.core.products import linear
from jaxtrain.models import wide_sums
from jaxtrain.models.hashed_random import random_bits

Rotation = tuple[jax.Array, jax.Array]

_statistic = functools.partial(checkpoint_name, name="norm_statistic")
_KEEP_STATISTICS = jax.checkpoint_policies.save_only_these_names("norm_statistic")


@jax.checkpoint
def gelu(x: jax.Array) -> jax.Array:
    """Exact GELU. `jax.nn.gelu` goes through `erfc`, which costs three times as much as `erf`."""
    wide = x.astype(jnp.float32)
    return (wide * (0.5 + 0.5 * jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


def gelu_tanh(x: jax.Array) -> jax.Array:
    """GELU's tanh form. If only its input is kept, cuBLAS computes it within the product."""
    return (jax.checkpoint(jax.nn.gelu) if tuning.on_gpu() else jax.nn.gelu)(x)


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "swiglu": jax.nn.silu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}


def dropout(x: jax.Array, rate: float, key: jax.Array | None) -> jax.Array:
    """Zeroes a share `rate` of `x` and scales up the rest. Without a key, does nothing."""
    if key is None or rate == 0:
        return x
    is_kept = random_bits(key, x.shape) >= jnp.uint32(rate * 2**32)
    return jnp.where(is_kept, x / (1 - rate), 0)


class Linear(nnx.Module):
    """`x @ kernel + bias`, from a given `[in, out]` kernel and a bias of zero.

    `tensor_axis` is the kernel's axis that a mesh's `tensor` axis splits. `add_lora` sets the
    adapter's three attributes.
    """

    lora_scale = 0.0
    lora_a: nnx.LoRAParam
    lora_b: nnx.LoRAParam

    def __init__(self, kernel: jax.Array, *, bias: bool, tensor_axis: int = 1) -> None:
        self.kernel = nnx.Param(kernel, tensor_axis=tensor_axis)
        bias_axis = 0 if tensor_axis == 1 else None
        self.bias = nnx.Param(jnp.zeros(kernel.shape[1]), tensor_axis=bias_axis) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = linear(x, self.kernel[...])
        if self.lora_scale:
            a, b = self.lora_a[...].astype(x.dtype), self.lora_b[...].astype(x.dtype)
            y += linear(self.lora_scale * linear(x, a), b)
        return y if self.bias is None else wide_sums.add(y, self.bias[...])


class Norm(nnx.Module):
    """LayerNorm if `centred`, else RMSNorm, over the last axis, with float32 statistics."""

    def __init__(self, width: int, *, centred: bool, bias: bool, eps: float) -> None:
        self.centred = centred
        self.eps = eps
        self.scale = nnx.Param(jnp.ones(width))
        self.bias = nnx.Param(jnp.zeros(width)) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        def normalize(x: jax.Array, scale: jax.Array, bias: jax.Array | None) -> jax.Array:
            y = x.astype(jnp.float32)
            if self.centred:
                y -= _statistic(y.mean(-1, keepdims=True))
            y *= _statistic(jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.eps))
            y *= scale
            return (y if bias is None else y + bias).astype(x.dtype)

        if tuning.on_gpu():  # Else the scale's gradient goes through a float32 array like `x`.
            normalize = jax.checkpoint(normalize, policy=_KEEP_STATISTICS)
        return normalize(x, self.scale[...], None if self.bias is None else self.bias[...])


def make_rotation(
    positions: jax.Array, head_dim: int, theta: float, scaling: Sequence[float] | None = None
) -> Rotation:
    """Cosines and sines, `[batch, length, 1, head_dim / 2]`, for `[batch, length]` positions.

    `scaling` is Llama 3's: see `TransformerConfig.rope_scaling`.
    """
    frequencies = 1 / theta ** (jnp.arange(0, head_dim, 2) / head_dim)
    if scaling is not None:
        factor, low, high, trained_length = scaling
        turns = trained_length * frequencies / (2 * jnp.pi)
        kept = jnp.clip((turns - low) / (high - low), 0, 1)
        frequencies *= kept + (1 - kept) / factor
    angles = positions[:, :, None, None] * frequencies
    return tuning.stored(jnp.cos(angles)), tuning.stored(jnp.sin(angles))


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    """Rotary positions on `[batch, length, heads, head_dim]`, in Hugging Face's half-split form."""
    cos, sin = rotation
    a, b = jnp.split(tuning.stored(x), 2, axis=-1)
    turned = jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
    return tuning.stored(turned.astype(x.dtype))
