"""The device that a step is built for: the one at hand, or a card that is only planned for.

Code that shapes a program reads `current()`, and never asks JAX which backend it has. So a plan
compiles the very program that would run.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

AMPERE, HOPPER = 8.0, 9.0


@dataclasses.dataclass(frozen=True)
class Target:
    """One kind of device.

    Attributes:
        platform: `cpu`, `gpu` or `tpu`.
        kind: the device's name, such as `NVIDIA L4`.
        capability: the compute capability of an NVIDIA card, such as 8.9. Otherwise None.
        memory: the bytes that JAX may use on one device. None on a CPU.
        is_planned: whether programs are only compiled for it, so that nothing can be tried on it.
    """

    platform: str
    kind: str = ""
    capability: float | None = None
    memory: int | None = None
    is_planned: bool = False

    @property
    def has_bfloat16(self) -> bool:
        """Whether it is an accelerator with units for bfloat16 products."""
        return self.platform != "cpu" and (self.capability is None or self.capability >= AMPERE)


building_for = jax.make_user_context(None)
"""Under `with building_for(target)`, what is traced is for `target`. JAX's caches heed it."""

shapes_only = jax.make_user_context(False)
"""Whether what is being traced will never be compiled. See `shapes_of`."""


def current() -> Target:
    """The target of what is being traced. By default, this process's first device."""
    return building_for.value or _target_of(jax.local_devices()[0])


@functools.cache
def _target_of(device: Any) -> Target:
    capability = str(getattr(device, "compute_capability", ""))  # AMD's cards give a name.
    return Target(
        device.platform,
        device.device_kind,
        float(capability) if capability[:1].isdigit() else None,
        (device.memory_stats() or {}).get("bytes_limit"),
    )


def shapes_of(function: Callable[..., Any], *arguments: Any) -> Any:
    """`jax.eval_shape`, during which a model tries no kernels on the shapes that it meets."""
    with shapes_only(True):
        return jax.eval_shape(function, *arguments)
