"""JAX's CUDA plugin on a machine with or without a card. Nothing here needs JAX to have started."""

import functools
import importlib.metadata
import importlib.util
import logging
import os
import sys
import types
from pathlib import Path

from jaxtrain.errors import ConfigError

logger = logging.getLogger(__name__)

_NVIDIA_SIGNS = Path("/dev/nvidia0"), Path("/dev/nvidiactl"), Path("/usr/lib/wsl/lib/libcuda.so.1")


def has_card() -> bool:
    """Whether the machine has an NVIDIA card, which JAX may or may not be able to use."""
    return any(path.exists() for path in _NVIDIA_SIGNS)


@functools.cache
def _plugins() -> list[str]:
    return [entry.value for entry in importlib.metadata.entry_points(group="jax_plugins")]


def choose_cpu_without_a_card() -> None:
    """Sets `JAX_PLATFORMS=cpu` if JAX's only plugin is CUDA's and the machine has no card.

    Otherwise the plugin fails to start, with a traceback, and the CPU would go untuned.
    """
    plugins = _plugins()
    has_only_cuda = plugins and all("xla_cuda" in name for name in plugins)
    is_open = not (os.environ.get("JAX_PLATFORMS") or importlib.util.find_spec("libtpu"))
    if has_only_cuda and is_open and not has_card():
        os.environ["JAX_PLATFORMS"] = "cpu"


def skip_unused_plugin() -> None:
    """Keeps JAX from loading a CUDA plugin that has no card, and that says so in eight lines."""
    if os.environ.get("JAX_PLATFORMS") != "cpu" or has_card() or "jax" in sys.modules:
        return
    for name in filter(lambda name: "xla_cuda" in name, _plugins()):
        sys.modules[name] = types.SimpleNamespace(initialize=lambda: None)  # type: ignore[assignment]
        sys.modules[f"jax_{name.rpartition('_')[2]}_plugin"] = None  # type: ignore[assignment]


def load_compiler() -> None:
    """Starts JAX on the CPU with XLA's GPU compiler. A card that is there is left alone."""
    if not any("xla_cuda" in name for name in _plugins()):
        raise ConfigError('--card needs the GPU compiler, on Linux: pip install "jaxtrain[plan]"')
    os.environ["JAX_PLATFORMS"] = "cpu"
    with open(os.devnull, "wb") as nowhere, open(os.dup(2), "wb") as errors:
        os.dup2(nowhere.fileno(), 2)  # The plugin's C++ reports that it finds no driver.
        try:
            import jax

            jax.devices()
        finally:
            os.dup2(errors.fileno(), 2)


def warn_of_a_wrong_installation(platform: str) -> None:
    """Says what to install if a card is there, and JAX on `platform` cannot use it in full."""
    if not has_card():
        return
    cudnns = [major for major in (12, 13) if _version(f"nvidia-cudnn-cu{major}")]
    major = max(cudnns, default=12)
    # Another version of JAX, as `pip install -U` would fetch, may not go with Flax.
    install = f'pip install "jax[cuda{major}]=={_version("jax")}"'
    if major == 13 and _version("jax-cuda12-plugin"):
        install = f"pip uninstall jax-cuda12-plugin jax-cuda12-pjrt && {install}"
    if len(cudnns) > 1:
        logger.warning(
            "cuDNN is installed for both CUDA 12 and 13, and each has overwritten files of the "
            'other. Make a new environment, with "jaxtrain[cuda13]" beside PyTorch.'
        )
    elif platform == "cpu" and not os.environ.get("JAX_PLATFORMS"):
        logger.warning(
            "This machine has an NVIDIA card, but JAX runs on the CPU. To use the card, run: %s",
            install,
        )


def _version(package: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=package)), None)
