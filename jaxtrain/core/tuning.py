"""Every choice in the step and the models that depends on the kind of device.

None of them changes a result by more than rounding. The forms of matrix products are in
`products.py`, and settings of the whole process, such as the number of CPU devices, in
`cli/cpu.py`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from jaxtrain.core import kernel_choices, target
from jaxtrain.core.sharding import current_mesh


def on_cpu() -> bool:
    """Whether the program being traced will run on a CPU."""
    return target.current().platform == "cpu"


def on_gpu() -> bool:
    """Whether it will run on a GPU."""
    return target.current().platform == "gpu"


def compiler_options() -> dict[str, Any]:
    """The options that the steps are compiled with, as `jax.jit` takes them."""
    if on_cpu():
        # That pass drops optimization barriers before fusion, where `stored` needs them.
        return {"xla_disable_hlo_passes": "cse_barrier_expander"}
    if not on_gpu():
        return {}
    options: dict[str, Any] = {
        # This pass joins the weights of products that share an input, by copying them each step.
        "xla_gpu_dot_merger_threshold_mb": 0,
        # Every product is then cuBLAS's. Timing Triton's against them takes minutes of compiling,
        # and would make the program differ from its plan.
        "xla_gpu_enable_triton_gemm": False,
        # A process that finds the step in its cache would never do its share of the timing.
        "xla_gpu_shard_autotuning": False,
    }
    if kernel_choices.is_deterministic():
        options["xla_gpu_exclude_nondeterministic_ops"] = True
        options["xla_gpu_per_fusion_autotune_cache_dir"] = ""  # It has other runs' timed kernels.
    return options


def finished_on_cpus(result: Any, mesh: Mesh | None) -> Any:
    """A program's `result`. Where a process has several CPU devices, it is waited for.

    JAX 0.10 deadlocks if over 32 programs queue up behind one in which those devices meet, as they
    do when a hook maps over the parameters. The devices use every core, so the host loses little.
    """
    if mesh is not None and mesh.size > jax.process_count() and on_cpu():
        return jax.block_until_ready(result)
    return result


def has_quick_scatter() -> bool:
    """Whether adding into indexed rows is quick and safe.

    A GPU that must repeat its bits adds them one by one, or else through XLA's scatter determinism
    expander, which sorts every number and has open reports of wrong results.
    """
    return not (on_gpu() and kernel_choices.is_deterministic())


def attention_block(length: int) -> int:
    """How many positions portable attention takes at a time. A CPU wants their scores in cache."""
    return min(max(math.ceil(length / 4), 128), 256) if on_cpu() else 256


def logits_per_device() -> int:
    """About how many logits the language model's loss holds at a time."""
    return 2**22 if on_cpu() else 2**28


def stored(x: jax.Array) -> jax.Array:
    """`x`, which a CPU materialises once, in row-major order, as it does the gradient of `x`.

    XLA would compute `x` again within each operation that reads it, and a loop that holds a
    transposition and arithmetic too is not vectorised. The added axis fixes the order in memory:
    `with_layout_constraint` would gather a sharded array under JAX 0.10.
    """
    return jax.lax.optimization_barrier(x[None])[0] if on_cpu() else x


def split_rows(array: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
    """`array` in pieces of so many rows each. On a CPU, pieces of one size share one kernel."""
    if not on_cpu():
        return list(jax.lax.split(array, sizes))
    # Offsets that the compiler can see would each be compiled into a kernel of their own.
    starts = jax.lax.optimization_barrier(list(np.cumsum([0, *sizes[:-1]], dtype=np.uint32)))
    array = stored(array)
    return [
        jax.lax.dynamic_slice_in_dim(array, start, size, allow_negative_indices=False)
        for start, size in zip(starts, sizes, strict=True)
    ]


def gathers_weights() -> bool:
    """Whether accelerators hold parts of each weight, and gather it to use it, as under FSDP."""
    mesh = current_mesh()
    return not on_cpu() and mesh is not None and mesh.shape["fsdp"] > 1


def stacks_small_arrays() -> bool:
    """Whether the optimizer joins like arrays. A GPU would launch a kernel to take out each one."""
    mesh = current_mesh()
    return on_cpu() and (mesh is None or mesh.size == mesh.shape["data"])


def either(which: jax.Array, if_true: Callable, if_false: Callable, *arguments: Any) -> Any:
    """`if_true(*arguments) if which else if_false(*arguments)`, for a traced `which`.

    A branch lets a CPU update arrays in place. On a GPU it would make the host wait for `which`.
    """
    if on_cpu():
        return jax.lax.cond(which, if_true, if_false, *arguments)
    return optax.tree.where(which, if_true(*arguments), if_false(*arguments))
