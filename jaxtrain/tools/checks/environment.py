"""The versions, devices and settings that a bug report needs, and nothing private."""

import contextlib
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import jax

from jaxtrain import __version__
from jaxtrain.core import target

_PACKAGES = re.compile(
    r"jax|jaxlib|jax-(cuda|rocm).*|flax|optax|orbax-checkpoint|grain|numpy|libtpu.*"
    r"|nvidia-(cudnn|cublas|nccl)(-cu\d+)?"
)
# By name, since a variable that merely starts with JAX or NCCL may hold an address or a secret.
_VARIABLES = (
    "XLA_FLAGS",
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_PYTHON_CLIENT_PREALLOCATE",
    "JAX_PLATFORMS",
    "JAX_NUM_CPU_DEVICES",
    "JAX_LOCAL_DEVICE_IDS",
    "JAX_ENABLE_X64",
    "JAX_DISABLE_JIT",
    "JAX_DISABLE_MOST_OPTIMIZATIONS",
    "JAX_DEFAULT_MATMUL_PRECISION",
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_TF32_OVERRIDE",
    "LIBTPU_INIT_ARGS",
)


def describe_environment() -> dict[str, Any]:
    """The `versions`, `system`, `devices` and `flags` of this process."""
    device = jax.local_devices()[0]
    return {
        "versions": {"jaxtrain": __version__, "python": platform.python_version(), **_packages()},
        "system": {"os": platform.platform(), "processor": processor_name()},
        "devices": {
            "platform": device.platform,
            "kind": device.device_kind,
            "count": jax.device_count(),
            "processes": jax.process_count(),
            "memory_bytes": target.current().memory,
            "runtime": " ".join(device.client.platform_version.split()),
        },
        "flags": {
            name: without_paths(os.environ[name]) for name in _VARIABLES if name in os.environ
        },
    }


def without_paths(text: str) -> str:
    """`text` with `PATH` for each path or URL, which may name a user or a project."""
    start = r"(?:\w+://|~?/|\.\.?/)"
    text = re.sub(rf"(['\"]){start}.*?\1", r"\1PATH\1", text)  # These may hold spaces.
    text = re.sub(r"(?<==)[^\s'\"=]*/\S*", "PATH", text)
    return re.sub(rf"(?<![\w/]){start}[^\s'\",:;)]+", "PATH", text)


def _packages() -> dict[str, str]:
    installed = {
        re.sub(r"[_.]", "-", str(package.name)).lower(): package
        for package in reversed(list(importlib.metadata.distributions()))  # The first one counts.
    }
    return {
        name: installed[name].version for name in sorted(filter(_PACKAGES.fullmatch, installed))
    }


def processor_name() -> str:
    """As the system gives it."""
    with contextlib.suppress(OSError):
        if named := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return named[1]
    return platform.machine()
