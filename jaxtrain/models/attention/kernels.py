"""Fused attention for accelerators, and the rules for when each kernel may be used."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxtrain.core.sharding import ROW_AXES, current_mesh, row_shards
from jaxtrain.errors import ConfigError

logger = logging.getLogger(__name__)

# cuDNN takes segments only as a dense bias of length x length for each row.
_LONGEST_DENSE_MASK = 1024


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

    def __str__(self) -> str:
        """Checkpoints name a shape by these words."""
        return (
            f"{self.rows} x {self.length}, {self.heads}/{self.kv_heads} heads of {self.head_dim}, "
            f"{self.dtype}{', causal' if self.causal else ''}{', packed' if self.packed else ''}"
        )


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A way to compute attention on one device.

    Attributes:
        attend: takes `(q, k, v, *, causal, segment_ids)`, as the portable `attention` does.
        needs: what a shape lacks for this kernel, or None.
    """

    attend: Callable[..., jax.Array]
    needs: Callable[[Shape], str | None] = lambda shape: None


def cudnn(
    q: jax.Array, k: jax.Array, v: jax.Array, *, causal: bool, segment_ids: jax.Array | None
) -> jax.Array:
    """cuDNN's flash attention."""
    return _cudnn(causal, q, k, v, segment_ids)


def cudnn_needs(shape: Shape) -> str | None:
    """What a shape lacks for cuDNN."""
    return why_unsupported("cudnn", shape.length, shape.head_dim, jnp.dtype(shape.dtype), False)


def splash(
    q: jax.Array, k: jax.Array, v: jax.Array, *, causal: bool, segment_ids: jax.Array | None
) -> jax.Array:
    """The TPU's splash attention."""
    return _splash(causal, False, q, k, v, segment_ids)


def splash_needs(shape: Shape) -> str | None:
    """What a shape lacks for splash."""
    return why_unsupported("splash", shape.length, shape.head_dim, shape.dtype, shape.packed)


def why_unsupported(
    kernel: str, length: int, head_dim: int, dtype: Any, packed: bool
) -> str | None:
    """Why `kernel` cannot take such a call, or None if it can."""
    limits = {
        "cudnn": [
            (dtype in (jnp.bfloat16, jnp.float16), "16-bit floats"),
            (head_dim % 8 == 0 and head_dim <= 128, "a head width of 8, 16, ... 128"),
            (length % 2 == 0, "an even length"),
            (not packed or length <= _LONGEST_DENSE_MASK, "packed rows of 1,024 tokens at most"),
        ],
        "splash": [
            (length % 128 == 0, "a length that divides by 128"),
            (head_dim % 64 == 0, "a head width that divides by 64"),
        ],
    }
    return next((f"{kernel} needs {need}" for ok, need in limits.get(kernel, []) if not ok), None)


def choose_kernel(wanted: str, length: int, head_dim: int, dtype: Any, packed: bool) -> str:
    """`wanted`, or for `auto` the best that the device and the call allow, which is logged."""
    kernel = _native_kernel() if wanted == "auto" else wanted
    problem = why_unsupported(kernel, length, head_dim, dtype, packed)
    if problem and wanted != "auto":
        raise ConfigError(f"model.attention is {wanted}, but {problem}. Set it to auto.")
    if jax.default_backend() != "cpu":
        _log_once(f"portable, since {problem}" if problem else kernel)
    return "portable" if problem else kernel


def _native_kernel() -> str:
    device = jax.devices()[0]
    if device.platform == "tpu":
        return "splash"
    # Only NVIDIA's cards report a number here, and cuDNN's attention needs Ampere or later.
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return "cudnn" if major.isdigit() and int(major) >= 8 else "portable"


@functools.cache
def _log_once(choice: str) -> None:
    logger.info("Attention: %s", choice)


def fused_attention(
    kernel: str,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    causal: bool,
    segment_ids: jax.Array | None,
    interpret: bool = False,
) -> jax.Array:
    """`attention` by `cudnn` or `splash`. `interpret` runs the TPU kernel on any device."""
    attend: Callable[..., jax.Array] = functools.partial(_cudnn, causal)
    if kernel == "splash":
        attend = functools.partial(_splash, causal, interpret)
    if (mesh := current_mesh()) is not None and mesh.size > 1:
        # The compiler cannot split a kernel, so each device is handed its own rows and heads.
        rows = ROW_AXES if len(q) % row_shards(mesh) == 0 else None
        spec = PartitionSpec(rows, None, "tensor")
        specs = (spec, spec, spec, None if segment_ids is None else PartitionSpec(rows))
        attend = jax.shard_map(attend, in_specs=specs, out_specs=spec, check_vma=False)
    return attend(q, k, v, segment_ids)


def _cudnn(
    causal: bool, q: jax.Array, k: jax.Array, v: jax.Array, segments: jax.Array | None
) -> jax.Array:
    mask = None if segments is None else (segments[:, :, None] == segments[:, None, :])[:, None]
    return jax.nn.dot_product_attention(
        q, k, v, mask=mask, is_causal=causal, implementation="cudnn"
    )


def _splash(
    causal: bool,
    interpret: bool,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    segments: jax.Array | None,
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, head_dim = q.shape
    mask = (splash.CausalMask if causal else splash.FullMask)((length, length))
    block = next(size for size in (512, 256, 128) if length % size == 0)
    names = ("q", "kv", "kv_compute", "q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq")
    sizes: dict[str, Any] = {f"block_{name}": block for name in names}
    one_row = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**sizes),
        interpret=interpret,
    )
    ids = None if segments is None else splash.SegmentIds(segments, segments)
    q, k, v = (x.swapaxes(1, 2) for x in (q * head_dim**-0.5, k, v))
    out: Any = jax.vmap(one_row)(q, k, v, ids)
    return out.swapaxes(1, 2)
