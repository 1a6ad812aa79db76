"""Fused attention on one accelerator, and the shapes that each kernel takes."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as jax_cudnn

from jaxtrain.core import target

# cuDNN takes segments as a dense 16-bit bias, `[rows, length, length]`. This one takes 2 GiB.
_LARGEST_DENSE_MASK = 2**30


@dataclasses.dataclass(frozen=True)
class Shape:
    """One device's part of a call of attention. `packed` rows have segment ids."""

    rows: int
    length: int
    heads: int
    kv_heads: int
    head_dim: int
    dtype: str
    causal: bool = True
    packed: bool = False
    window: int | None = None

    def __str__(self) -> str:
        """Checkpoints name a shape by these words."""
        return (
            f"{self.rows} x {self.length}, {self.heads}/{self.kv_heads} heads of {self.head_dim}, "
            f"{self.dtype}{', causal' if self.causal else ''}{', packed' if self.packed else ''}"
            + (f", window {self.window}" if self.window else "")
        )


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A way to compute attention on one device.

    Attributes:
        attend: takes `(q, k, v, *, causal, segment_ids)`, as the portable `attention` does,
            and a `window` if the shape has one.
        needs: what a shape lacks for this kernel, or None.
    """

    attend: Callable[..., jax.Array]
    needs: Callable[[Shape], str | None] = lambda shape: None


@functools.cache  # The same function each time, so that what is compiled for it is found again.
def with_window(attend: Callable[..., jax.Array], window: int | None) -> Callable[..., jax.Array]:
    """A kernel's `attend`, for a shape with that window."""
    return functools.partial(attend, window=window) if window else attend


def cudnn(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    causal: bool,
    segment_ids: jax.Array | None,
    window: int | None = None,
) -> jax.Array:
    """cuDNN's flash attention. It takes a window or a mask, so with packed rows one holds both."""
    _, length, _, head_dim = q.shape
    q, k, v, ids = _padded(q, k, v, segment_ids, causal, length_unit=2, width_unit=8)
    mask = None if ids is None else (ids[:, :, None] == ids[:, None, :])[:, None]
    if window and mask is not None:
        mask, window = mask & ~jnp.tri(q.shape[1], k=-window, dtype=bool), None
    local: Any = {"local_window_size": (window - 1, 0)} if window else {}
    # JAX 0.10 passes the mask as a bias and always asks for its gradient, for which cuDNN takes
    # `rows x heads x length²` more. It has no argument against that. JAX 0.12 does not ask.
    with mock.patch.object(jax_cudnn, "should_export_dbias", lambda *_: False, create=True):
        out = jax.nn.dot_product_attention(
            q,
            k,
            v,
            mask=mask,
            scale=head_dim**-0.5,
            is_causal=causal,
            implementation="cudnn",
            **local,
        )
    return out[:, :length, :, :head_dim]


def cudnn_needs(shape: Shape) -> str | None:
    """What a shape or the card lacks for cuDNN."""
    device = target.current()
    # On another platform, the program is being exported for a card that is not known.
    capability = (device.capability or 0) if device.platform == "gpu" else target.HOPPER
    if capability < target.AMPERE:
        return "an NVIDIA card of the Ampere generation or later"
    if shape.dtype not in ("bfloat16", "float16"):
        return "16-bit floats"
    if shape.head_dim > (256 if capability >= target.HOPPER else 128):
        return "heads of at most 128, or of 256 on a Hopper card or later"
    if shape.packed and shape.rows * shape.length**2 > _LARGEST_DENSE_MASK:
        return "a mask of at most 2 GiB, so fewer or shorter packed rows in a microbatch"
    return None


def splash(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    causal: bool,
    segment_ids: jax.Array | None,
    window: int | None = None,
    interpret: bool = False,
) -> jax.Array:
    """The TPU's splash attention. `interpret` runs it, slowly, on any device."""
    from jax.experimental.pallas.ops.tpu import splash_attention

    _, length, heads, head_dim = q.shape
    q = q * head_dim**-0.5
    q, k, v, ids = _padded(q, k, v, segment_ids, causal, length_unit=128, width_unit=64)
    size = q.shape[1]
    mask: Any = (splash_attention.CausalMask if causal else splash_attention.FullMask)((size, size))
    if window:
        mask = splash_attention.LocalMask((size, size), (window - 1, 0), offset=0)
    block = next(block for block in (512, 256, 128) if size % block == 0)
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    blocks: dict[str, Any] = {f"block_{name}": block for name in names}

    def attend(*inputs: Any) -> jax.Array:
        # Made here, since its mask is traced and a custom gradient cannot close over it.
        one_row = splash_attention.make_splash_mha_single_device(
            splash_attention.MultiHeadMask([mask] * heads),
            block_sizes=splash_attention.BlockSizes(**blocks),
            interpret=interpret,
        )
        return jax.vmap(one_row)(*inputs)

    segments = None if ids is None else splash_attention.SegmentIds(ids, ids)
    kernel: Callable[..., Any] = attend
    if jax.default_matmul_precision.value in ("tensorfloat32", "high", "bfloat16_3x"):
        kernel = _in_full_precision(attend)  # A TPU's kernels have no three-pass products.
    out = kernel(*(x.swapaxes(1, 2) for x in (q, k, v)), segments)
    return out.swapaxes(1, 2)[:, :length, :, :head_dim]


def _in_full_precision(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with float32 products, in its backward pass too, which is traced later."""
    exactly = jax.default_matmul_precision("float32")
    wrapped = jax.custom_vjp(exactly(function))
    wrapped.defvjp(
        exactly(lambda *inputs: jax.vjp(function, *inputs)),
        exactly(lambda backward, d_out: backward(d_out)),
    )
    return wrapped


def _padded(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segment_ids: jax.Array | None,
    causal: bool,
    *,
    length_unit: int,
    width_unit: int,
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array | None]:
    """Rounds the length and the heads' width up. No real position sees the added ones."""
    rows, length, _, head_dim = q.shape
    positions, features = (0, -length % length_unit), (0, -head_dim % width_unit)
    if segment_ids is None and length % length_unit and not causal:
        segment_ids = jnp.zeros((rows, length), jnp.int32)
    if segment_ids is not None:
        ids = segment_ids.astype(jnp.int32)
        segment_ids = jnp.pad(ids, [(0, 0), positions], constant_values=-1)
    q, k, v = (jnp.pad(x, [(0, 0), positions, (0, 0), features]) for x in (q, k, v))
    return q, k, v, segment_ids
