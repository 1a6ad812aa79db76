"""Portable attention against NumPy, and each of the device's kernels against portable attention."""

import functools

import jax
import numpy as np

from jaxtrain.models.attention import trial
from jaxtrain.models.attention.kernels import Shape
from jaxtrain.tools.checks.environment import without_paths
from jaxtrain.tools.checks.outcome import Outcome, relative_error, verdict
from jaxtrain.tools.checks.workload import Sizes

_LIMIT = 1e-4


def check_attention(sizes: Sizes) -> Outcome:
    """A fused kernel that does not run is named, but is no failure: training passes over it."""
    error = max(map(_portable_error, sizes.attention))
    lines = [f"portable in float32 is within {error:.1e} of NumPy (limit {_LIMIT:.0e})"]
    is_right, kernels = error <= _LIMIT, {}
    for shape in sizes.attention:
        lines.append(f"{shape}:")
        for name, kernel in trial.candidates().items():
            result = trial.try_kernel(kernel, shape)
            is_wrong = result.is_wrong or (name == "portable" and result.problem is not None)
            is_right = is_right and not is_wrong
            words = _describe(result, is_wrong)
            kernels[f"{name}: {shape}"] = words
            lines.append(f"  {name} {words}")
    return verdict(is_right, "\n".join(lines), portable_error=error, kernels=kernels)


def _describe(result: trial.Trial, is_wrong: bool) -> str:
    if result.problem is not None:
        return f"{'is WRONG' if is_wrong else 'is passed over'}: {without_paths(result.problem)}"
    return (
        f"is right: outputs within {result.output_error:.2%}, gradients {result.gradient_error:.2%}"
        f", no leak; {1000 * (result.seconds or 0):.3g} ms"
    )


def _portable_error(shape: Shape) -> float:
    """The largest among the output and the three gradients, for one row."""
    rng, length = np.random.default_rng(0), shape.length
    q, k, v, d_out = (
        rng.standard_normal((length, heads, shape.head_dim), np.float32)
        for heads in (shape.heads, shape.kv_heads, shape.kv_heads, shape.heads)
    )
    documents = np.sort(rng.integers(3 if shape.packed else 1, size=length, dtype=np.int32))
    visible = documents[:, None] == documents
    if shape.causal:
        visible = np.tril(visible)
    attend = functools.partial(
        trial.PORTABLE.attend,
        causal=shape.causal,
        segment_ids=documents[None] if shape.packed else None,
    )

    @jax.jit
    def both_passes(*arrays: np.ndarray) -> list[jax.Array]:
        out, backward = jax.vjp(attend, *arrays[:3])
        return [x[0] for x in (out, *backward(arrays[3]))]

    with jax.default_matmul_precision("highest"):
        found = both_passes(q[None], k[None], v[None], d_out[None])
    return max(map(relative_error, found, plain_attention(q, k, v, d_out, visible)))


def plain_attention(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, d_out: np.ndarray, visible: np.ndarray
) -> list[np.ndarray]:
    """The output and the gradients of `q`, `k` and `v`, in float64 on the host.

    Args:
        q, d_out: `[length, heads, head_dim]`.
        k, v: `[length, kv_heads, head_dim]`.
        visible: bool `[queries, keys]`.
    """
    q, k, v, d_out = (x.astype(np.float64) for x in (q, k, v, d_out))
    out, d_q, d_k, d_v = map(np.zeros_like, (q, q, k, v))
    group, scale = q.shape[1] // k.shape[1], q.shape[2] ** -0.5
    for head in range(q.shape[1]):
        shared = head // group
        scores = np.where(visible, scale * q[:, head] @ k[:, shared].T, -np.inf)
        weights = np.exp(scores - scores.max(1, keepdims=True))
        weights /= weights.sum(1, keepdims=True)
        out[:, head] = weights @ v[:, shared]
        d_weights = d_out[:, head] @ v[:, shared].T
        d_scores = scale * weights * (d_weights - (weights * d_weights).sum(1, keepdims=True))
        d_q[:, head] = d_scores @ k[:, shared]
        d_k[:, shared] += d_scores.T @ q[:, head]
        d_v[:, shared] += weights.T @ d_out[:, head]
    return [out, d_q, d_k, d_v]
