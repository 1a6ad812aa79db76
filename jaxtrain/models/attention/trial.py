"""The attention kernels that a device offers, and a trial of one against the portable path.

>>> shape = Shape(rows=2, length=16, heads=2, kv_heads=1, head_dim=8, dtype="bfloat16", packed=True)
>>> try_kernel(candidates()["portable"], shape).problem is None
True
"""

import dataclasses
import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core import target, tuning
from jaxtrain.models.attention import kernels
from jaxtrain.models.attention.attend import attention
from jaxtrain.models.attention.kernels import Kernel, Shape

PORTABLE = Kernel(attention)

FUSED: dict[str, dict[str, Kernel]] = {
    "cpu": {},
    "gpu": {"cudnn": Kernel(kernels.cudnn, kernels.cudnn_needs)},
    "tpu": {"splash": Kernel(kernels.splash)},
}
"""The fused kernels of each platform, by name, with the likeliest winner first."""

_TOLERANCE_IN_16_BITS, _TOLERANCE_IN_32_BITS = 0.04, 1e-3
_LARGEST_LEAK = 1e-6
_DOCUMENTS_IN_A_ROW = 6
_TIMED_ROUNDS, _CALLS_IN_A_ROUND = 3, 4

Results = tuple[jax.Array, ...]
"""Attention's output, and the gradients of q, k and v."""


@dataclasses.dataclass(frozen=True)
class Trial:
    """How a kernel did. The figures are None if it never ran.

    Attributes:
        problem: why it must not be used, or None if it passed.
        output_error, gradient_error: relative to the portable path in float32, at the position
            where they are largest.
        leak: the largest effect of a position on one that must not see it.
        repeats: whether a second call gave the same bits.
        seconds: of one forward and backward pass, if it passed and was timed.
    """

    problem: str | None = None
    output_error: float | None = None
    gradient_error: float | None = None
    leak: float | None = None
    repeats: bool | None = None
    seconds: float | None = None

    @property
    def is_wrong(self) -> bool:
        """Whether it ran and gave a wrong result, which is worse than not running."""
        return self.problem is not None and self.output_error is not None


def candidates() -> dict[str, Kernel]:
    """The target's kernels by name. The last is `portable`."""
    return {**FUSED.get(target.current().platform, {}), "portable": PORTABLE}


def try_kernel(kernel: Kernel, shape: Shape, *, timed: bool = True) -> Trial:
    """Runs `kernel` on random inputs on one local device. It may be called while JAX is tracing."""
    if need := kernel.needs(shape):
        return Trial(f"it needs {need}")
    precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    # JAX keeps the trace in progress and its mesh for each thread, so a new thread has neither.
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(_run_trial, kernel, shape, precision, timed).result()
        except Exception as error:  # Each of JAX, XLA, cuDNN and Mosaic raises its own kinds.
            reason = str(error).strip().partition("\n")[0][:200]
            return Trial(f"it failed to compile or run ({type(error).__name__}: {reason})")


def _run_trial(kernel: Kernel, shape: Shape, precision: str | None, timed: bool) -> Trial:
    inputs, segments = _random_inputs(shape), _random_segments(shape)
    attend, standard = (kernels.with_window(f, shape.window) for f in (kernel.attend, attention))
    run = functools.partial(_both_passes, attend, shape.causal, segments)
    with jax.default_matmul_precision(precision):
        found = run(*inputs)
        errors = np.asarray(_errors(standard, shape.causal, segments, inputs, found))
        trial = Trial(
            output_error=float(errors[0]),
            gradient_error=float(errors[1:].max()),
            leak=_leak(run, inputs, found[0], _hidden_positions(shape)),
            repeats=all(map(np.array_equal, found, run(*inputs))),
        )
        problem = _problem(trial, _tolerance(shape, precision))
        seconds = _seconds(lambda: run(*inputs)) if timed and not problem else None
    return dataclasses.replace(trial, problem=problem, seconds=seconds)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _both_passes(
    attend: Callable[..., jax.Array], causal: bool, segments: jax.Array | None, *inputs: jax.Array
) -> Results:
    q, k, v, d_out = inputs
    out, backward = jax.vjp(functools.partial(attend, causal=causal, segment_ids=segments), q, k, v)
    return out, *backward(d_out)


@functools.partial(jax.jit, static_argnums=0)
def _random_inputs(shape: Shape) -> list[jax.Array]:
    """q, k, v and the output's gradient."""
    heads = (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)
    sizes = (shape.rows, shape.length, sum(heads), shape.head_dim)
    values = jax.random.normal(jax.random.key(0), sizes).astype(shape.dtype)
    return jnp.split(values, np.cumsum(heads[:-1]), axis=2)


def _documents(shape: Shape) -> np.ndarray:
    """`[rows, length]`: documents of uneven lengths, numbered from 1 in each row."""
    size = (shape.rows, 1, _DOCUMENTS_IN_A_ROW - 1)
    starts = np.random.default_rng(0).integers(1, max(shape.length, 2), size)
    return 1 + (np.arange(shape.length)[:, None] >= starts).sum(-1, dtype=np.int32)


def _random_segments(shape: Shape) -> jax.Array | None:
    """The last document of a row has the id of padding, 0."""
    return jnp.asarray(_documents(shape) % _DOCUMENTS_IN_A_ROW) if shape.packed else None


def _hidden_positions(shape: Shape) -> np.ndarray:
    """`[rows, length]`: positions that none of the remaining ones may see."""
    if shape.packed:
        return _documents(shape) % 2 == 1
    return (_documents(shape) > _DOCUMENTS_IN_A_ROW // 2) & shape.causal


@functools.partial(jax.jit, static_argnums=(0, 1))
def _errors(
    standard: Callable[..., jax.Array],
    causal: bool,
    segments: jax.Array | None,
    inputs: list[jax.Array],
    found: Results,
) -> jax.Array:
    """Of each of the results, against those of `standard` in float32.

    They are taken by position, since a fault at a block's edge would vanish in the whole's norm;
    and a row at a time, so that a trial needs less memory than a step.
    """

    def norms(row: tuple) -> jax.Array:
        segments, inputs, found = jax.tree.map(lambda x: x[None], row)
        with jax.default_matmul_precision("highest"):
            exact = [x.astype(jnp.float32) for x in inputs]
            expected = _both_passes(standard, causal, segments, *exact)
        pairs = [(a - b, b) for a, b in zip(found, expected, strict=True)]
        return jnp.array([[jnp.sqrt((x[0] ** 2).sum((1, 2))) for x in pair] for pair in pairs])

    gap, size = jax.lax.map(norms, (segments, inputs, found)).transpose(2, 1, 0, 3)
    # Some gradients are 0 but for rounding, such as that of a document's first query.
    errors = gap / jnp.maximum(size, jnp.maximum(size.mean((1, 2), keepdims=True), 1.0))
    return jnp.where(jnp.isnan(errors), jnp.inf, errors).max((1, 2))


def _leak(
    run: Callable[..., Results], inputs: list[jax.Array], out: jax.Array, hidden: np.ndarray
) -> float:
    """Changes the hidden keys and values. The others' outputs must stay, and send them nothing."""
    q, k, v, d_out = inputs
    hidden = hidden[:, :, None, None]
    changed = jnp.where(hidden, -k, k), jnp.where(hidden, 100 * v, v)
    new_out, _, d_k, d_v = run(q, *changed, jnp.where(hidden, 0, d_out))
    effects = jnp.where(hidden, 0, new_out - out), jnp.where(hidden, abs(d_k) + abs(d_v), 0)
    return max(float(abs(effect).max()) for effect in effects)


def _tolerance(shape: Shape, precision: str | None) -> float:
    """Unless told otherwise, an accelerator rounds the inputs of float32 products."""
    has_exact_products = precision in ("highest", "float32") or tuning.on_cpu()
    is_exact = shape.dtype == "float32" and has_exact_products
    return _TOLERANCE_IN_32_BITS if is_exact else _TOLERANCE_IN_16_BITS


def _problem(trial: Trial, tolerance: float) -> str | None:
    checks = [
        (
            trial.leak,
            _LARGEST_LEAK,
            "it leaks between documents or from later positions, by {:.2g}",
        ),
        (trial.output_error, tolerance, "its outputs are off by {:.1%}"),
        (trial.gradient_error, tolerance, "its gradients are off by {:.1%}"),
    ]
    for figure, limit, problem in checks:
        if figure is None or not figure <= limit:  # NaN fails too.
            return problem.format(figure)
    return None


def _seconds(call: Callable[[], Results]) -> float:
    """The best of some rounds. A round queues several calls, to hide the time of a launch."""
    rounds = []
    for _ in range(_TIMED_ROUNDS):
        start = time.perf_counter()
        for _ in range(_CALLS_IN_A_ROUND):
            results = call()
        jax.block_until_ready(results)
        rounds.append(time.perf_counter() - start)
    return min(rounds) / _CALLS_IN_A_ROUND
