"""Every choice in the step and the models that depends on the kind of device.

None of them changes a result by more than rounding. Settings of the whole process, such as the
number of CPU devices, are in `cli/cpu.py`.
"""

from collections.abc import Callable
from typing import Any

import jax
import optax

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


def has_quick_scatter() -> bool:
    """Whether adding into indexed rows is quick and safe.

    A GPU that must repeat its bits adds them one by one, or else through XLA's scatter determinism
    expander, which sorts every number and has open reports of wrong results.
    """
    return not (on_gpu() and kernel_choices.is_deterministic())


def attention_block() -> int:
    """How many positions portable attention takes at a time. A CPU wants their scores in cache."""
    return 128 if on_cpu() else 256


def logits_per_device() -> int:
    """About how many logits the language model's loss holds at a time."""
    return 2**22 if on_cpu() else 2**28


def transposed(x: jax.Array) -> jax.Array:
    """`x.mT`, for the left side of a matrix product.

    XLA would fold the transposition into the product. Its quick CPU kernels do not take that form,
    and the others need up to twice as long, so there the transpose is written out.
    """
    return jax.lax.optimization_barrier(x.mT) if on_cpu() else x.mT


def linear(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`x @ kernel`, with a backward pass that suits the device and the mesh.

    On a CPU, the kernel's gradient uses `transposed` unless `x` is the wider side. Under FSDP the
    kernel is gathered again, where the compiler would keep every layer's from the forward pass.
    """
    is_plain_product = x.ndim == 2 and x.dtype == kernel.dtype
    is_faster = on_cpu() and kernel.shape[0] <= kernel.shape[1]
    # Under `shard_map`, a hand-written gradient would have to sum over the replicas itself.
    is_manual = jax.sharding.get_abstract_mesh().manual_axes
    is_apt = is_plain_product and not is_manual and (is_faster or gathers_weights())
    return _linear(x, kernel) if is_apt else x @ kernel


def gathers_weights() -> bool:
    """Whether accelerators hold parts of each weight, and gather it to use it, as under FSDP."""
    mesh = current_mesh()
    return not on_cpu() and mesh is not None and mesh.shape["fsdp"] > 1


@jax.custom_vjp
def _linear(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel


def _linear_forward(x: jax.Array, kernel: jax.Array) -> tuple[jax.Array, Any]:
    return x @ kernel, (x, kernel)


def _linear_backward(saved: Any, d_out: jax.Array) -> tuple[jax.Array, jax.Array]:
    x, kernel = saved
    if gathers_weights():
        kernel = jax.lax.optimization_barrier(kernel)
    return d_out @ kernel.T, transposed(x) @ d_out


_linear.defvjp(_linear_forward, _linear_backward)


def either(which: jax.Array, if_true: Callable, if_false: Callable, *arguments: Any) -> Any:
    """`if_true(*arguments) if which else if_false(*arguments)`, for a traced `which`.

    A branch lets a CPU update arrays in place. On a GPU it would make the host wait for `which`.
    """
    if on_cpu():
        return jax.lax.cond(which, if_true, if_false, *arguments)
    return optax.tree.where(which, if_true(*arguments), if_false(*arguments))
