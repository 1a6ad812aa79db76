"""The small parts of a transformer. Each computes in the dtype of its input and parameters."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from jaxtrain.core import tuning
from jaxtrain.core.products import linear
from jaxtrain.models import nf4, wide_sums
from jaxtrain.models.hashed_random import random_bits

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
    "geglu": jax.nn.gelu,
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


class AdapterDropout(nnx.Module):
    """Dropout on an adapter's input. A step gives it a new key, as it does to any NNX stream."""

    def __init__(self, rate: float, key: jax.Array) -> None:
        self.rate, self.deterministic = rate, False
        self.key = nnx.RngKey(key, tag="lora")
        self.count = nnx.RngCount(jnp.zeros(key.shape, jnp.uint32), tag="lora")

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.deterministic:
            return x
        words = jax.random.key_data(self.key[...])[-2:] + self.count[...]
        self.count[...] += 1
        return dropout(x, self.rate, jax.random.wrap_key_data(words, impl="threefry2x32"))


class Table(nnx.Module):
    """A `weight` in PyTorch's own layout, and perhaps a bias for each of its rows."""

    def __init__(self, weight: jax.Array, *, bias: bool = False, **metadata: Any) -> None:
        self.weight = nnx.Param(weight, **metadata)
        self.bias = nnx.Param(jnp.zeros(len(weight))) if bias else None


class Linear(nnx.Module):
    """`x @ kernel + bias`, from a given `[in, out]` kernel and a bias of zero.

    `tensor_axis` is the kernel's axis that a mesh's `tensor` axis splits. `add_lora` sets the
    adapter's attributes. After `pack`, `kernel` holds the codes of a matrix of `packed_shape`.
    """

    packed_shape: tuple[int, ...] | None = None
    lora_scale = 0.0
    lora_a: nnx.LoRAParam
    lora_b: nnx.LoRAParam
    lora_dropout: AdapterDropout

    def __init__(self, kernel: jax.Array, *, bias: bool, tensor_axis: int = 1) -> None:
        self.kernel = nnx.Param(kernel, tensor_axis=tensor_axis)
        bias_axis = 0 if tensor_axis == 1 else None
        self.bias = nnx.Param(jnp.zeros(kernel.shape[1]), tensor_axis=bias_axis) if bias else None

    def pack(self) -> None:
        """Freezes the kernel at 4 bits a value. See `nf4`."""
        self.packed_shape = self.kernel.shape
        codes, scales = nf4.quantize(self.kernel[...])
        self.kernel = nnx.Param(codes, is_frozen=True)
        self.kernel_scales = nnx.Param(scales, is_frozen=True)

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.packed_shape:
            y = nf4.linear(self.packed_shape, x, self.kernel[...], self.kernel_scales[...])
        else:
            y = linear(x, self.kernel[...])
        if self.lora_scale:
            a, b = self.lora_a[...].astype(x.dtype), self.lora_b[...].astype(x.dtype)
            x = self.lora_dropout(x) if hasattr(self, "lora_dropout") else x
            y += linear(self.lora_scale * linear(x, a), b)
        return y if self.bias is None else wide_sums.add(y, self.bias[...])


class Norm(nnx.Module):
    """LayerNorm if `centred`, else RMSNorm, over the last axis, with float32 statistics.

    With `offset` it multiplies by `1 + scale`, as Gemma 3 does, so its `scale` starts at zero.
    """

    def __init__(
        self, width: int, *, centred: bool, bias: bool, eps: float, offset: bool = False
    ) -> None:
        self.centred, self.eps, self.offset = centred, eps, offset
        self.scale = nnx.Param((jnp.zeros if offset else jnp.ones)(width))
        self.bias = nnx.Param(jnp.zeros(width)) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        def normalize(x: jax.Array, scale: jax.Array, bias: jax.Array | None) -> jax.Array:
            y = x.astype(jnp.float32)
            if self.centred:
                y -= _statistic(y.mean(-1, keepdims=True))
            y *= _statistic(jax.lax.rsqrt(jnp.square(y).mean(-1, keepdims=True) + self.eps))
            y *= 1 + wide_sums.widen(scale) if self.offset else scale
            return (y if bias is None else y + bias).astype(x.dtype)

        if tuning.on_gpu():  # Else the scale's gradient goes through a float32 array like `x`.
            normalize = jax.checkpoint(normalize, policy=_KEEP_STATISTICS)
        return normalize(x, self.scale[...], None if self.bias is None else self.bias[...])


def unit_rms(x: jax.Array, eps: float) -> jax.Array:
    """RMSNorm without a scale."""
    wide = wide_sums.widen(x)
    return (wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + eps)).astype(x.dtype)
