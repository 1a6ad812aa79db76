"""Attention by the fastest kernel that has passed a trial on the caller's own shape."""

import functools
import logging

import jax
from jax.sharding import PartitionSpec

from jaxtrain.core import kernel_choices, target, tuning
from jaxtrain.core.sharding import ROW_AXES, current_mesh, row_shards
from jaxtrain.errors import ConfigError
from jaxtrain.models.attention import trial
from jaxtrain.models.attention.attend import attention
from jaxtrain.models.attention.kernels import Kernel, Shape, with_window
from jaxtrain.models.attention.trial import PORTABLE, Trial

logger = logging.getLogger(__name__)

_UNLIKE_HOSTS = "Give all hosts the same devices and drivers, or set model.attention to portable."


def chosen_attention(
    wanted: str,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    *,
    causal: bool,
    segment_ids: jax.Array | None = None,
    window: int | None = None,
) -> jax.Array:
    """As the portable `attention`, by the kernel named `wanted`, which may be `auto`."""
    rows, length, heads, head_dim = q.shape
    mesh = current_mesh()
    splits_rows = mesh is not None and rows % row_shards(mesh) == 0
    tensor = 1 if mesh is None else mesh.shape["tensor"]
    shape = Shape(
        rows=rows // row_shards(mesh) if splits_rows else rows,
        length=length,
        heads=heads // tensor,
        kv_heads=k.shape[2] // tensor,
        head_dim=head_dim,
        dtype=q.dtype.name,
        causal=causal,
        packed=segment_ids is not None,
        window=window if window and window < length else None,
    )
    kernel = choose_kernel(wanted, shape)
    if kernel is PORTABLE:
        return attention(q, k, v, causal=causal, segment_ids=segment_ids, window=shape.window)

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, ids: jax.Array | None) -> jax.Array:
        return with_window(kernel.attend, shape.window)(q, k, v, causal=causal, segment_ids=ids)

    if mesh is None or mesh.size == 1:
        return attend(q, k, v, segment_ids)
    # The compiler cannot split a kernel, so each device is handed its own rows and heads.
    row_axes = ROW_AXES if splits_rows else None
    spec = PartitionSpec(row_axes, None, "tensor")
    specs = (spec, spec, spec, None if segment_ids is None else PartitionSpec(row_axes))
    on_each_device = jax.shard_map(attend, in_specs=specs, out_specs=spec, check_vma=False)
    return on_each_device(q, k, v, segment_ids)


def choose_kernel(wanted: str, shape: Shape) -> Kernel:
    """The kernel named `wanted`, or the best for `auto`. Either way it has passed its trial.

    A planned target can try nothing, so it takes the likeliest winner that suits the shape.

    Raises:
        ConfigError: if the kernel was named, or chosen by another host, and does not pass here.
    """
    if wanted == "portable" or target.shapes_only.value:
        return PORTABLE
    if wanted != "auto":
        return _named(wanted, shape)
    offered = trial.candidates()
    if target.current().is_planned:
        return next(kernel for kernel in offered.values() if not kernel.needs(shape))
    _forget_other_devices_kernels(offered)
    if len(offered) == 1:
        return PORTABLE
    name = kernel_choices.kept.get(str(shape))
    if name is None:
        name = _choose(offered, shape, instead_of=None)
    elif problem := _problem(offered[name], shape):
        logger.warning(
            "This run used %s attention (%s), but here %s. It goes on with another kernel, which "
            "rounds differently.",
            *(name, shape, problem),
        )
        name = _choose(offered, shape, instead_of=name)
    elif _first_proposal(name, shape, instead_of=name) != name:
        raise ConfigError(
            f"This run's {name} attention ({shape}) does not pass on another host. {_UNLIKE_HOSTS}"
        )
    kernel_choices.kept[str(shape)] = name
    _say_once(logging.INFO, f"Attention ({shape}): {name}")
    return offered[name]


def _named(name: str, shape: Shape) -> Kernel:
    kernel = trial.candidates().get(name)
    if kernel and not target.current().is_planned:
        problem = _problem(kernel, shape)
    elif not kernel and not tuning.on_cpu():
        raise ConfigError(f"model.attention is {name}, which this device lacks. Set it to auto.")
    else:  # It cannot run here, though it can be planned for or exported.
        kernel = kernel or next(fused[name] for fused in trial.FUSED.values() if name in fused)
        need = kernel.needs(shape)
        problem = need and f"it needs {need}"
    if problem:
        raise ConfigError(f"model.attention is {name}, but {problem} ({shape}). Set it to auto.")
    return kernel


def _forget_other_devices_kernels(offered: dict[str, Kernel]) -> None:
    kept = kernel_choices.kept
    if missing := set(kept.values()) - set(offered):
        logger.warning(
            "This run used %s attention, which this device does not have. It goes on with "
            "another kernel, which rounds differently.",
            " and ".join(sorted(missing)),
        )
        for shape in [shape for shape, name in kept.items() if name in missing]:
            del kept[shape]


def _choose(offered: dict[str, Kernel], shape: Shape, instead_of: str | None) -> str:
    """The name of the best kernel that passes here, or of the one that another host chose first."""
    passed = []
    for name, kernel in offered.items():
        if problem := _problem(kernel, shape):
            level = logging.INFO if kernel.needs(shape) else logging.WARNING
            _say_once(level, f"Attention ({shape}): {name} is passed over, since {problem}.")
        else:
            passed.append(name)
    is_timed = kernel_choices.may_time()
    best = _fastest({name: offered[name] for name in passed}, shape) if is_timed else passed[0]
    name = _first_proposal(best, shape, instead_of)
    if name not in passed:
        raise ConfigError(
            f"Another host chose {name} attention ({shape}), which does not pass on this one. "
            + _UNLIKE_HOSTS
        )
    return name


def _first_proposal(name: str, shape: Shape, instead_of: str | None) -> str:
    question = f"{shape}, {kernel_choices.may_time()}, {instead_of}"
    return kernel_choices.first_proposal(question, name)


def _fastest(passed: dict[str, Kernel], shape: Shape) -> str:
    if len(passed) == 1:
        return next(iter(passed))
    trials = {name: _tried(kernel, shape) for name, kernel in passed.items()}
    seconds = {name: found.seconds for name, found in trials.items() if found.seconds is not None}
    times = ", ".join(f"{name} takes {1000 * time:.2f} ms" for name, time in seconds.items())
    _say_once(logging.INFO, f"Attention ({shape}): {times}")
    return min(seconds, key=lambda name: seconds[name])


def _problem(kernel: Kernel, shape: Shape) -> str | None:
    """Why `kernel` must not serve this run. The portable path is the standard, and always may."""
    if kernel is PORTABLE:
        return None
    found = _tried(kernel, shape)
    if not found.problem and not found.repeats and kernel_choices.is_deterministic():
        return "it gives other bits at each call, which train.deterministic rules out"
    return found.problem


def _tried(kernel: Kernel, shape: Shape) -> Trial:
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    return _tried_once(kernel, shape, kernel_choices.may_time(), precision)


@functools.cache
def _tried_once(kernel: Kernel, shape: Shape, timed: bool, precision: str | None) -> Trial:
    """A cached trial. `precision` is only a key of the cache, since results depend on it."""
    return trial.try_kernel(kernel, shape, timed=timed)


@functools.cache
def _say_once(level: int, line: str) -> None:
    """Logs a line only once, though every layer asks for its kernel at each trace of a step."""
    logger.log(level, "%s", line)
