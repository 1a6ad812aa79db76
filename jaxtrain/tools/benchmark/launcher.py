"""Starts the process of each side, with caches and an allocator of its own."""

import itertools
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from jaxtrain.tools.benchmark.turns import Side, turns_override
from jaxtrain.tools.benchmark.workload import Workload

logger = logging.getLogger(__name__)

JAX_SIDES = ("trainer", "bare", "baseline")
TORCH_SIDES = ("eager", "compiled", "default")

# For PyTorch's tuned sides. jaxtrain tunes the allocator itself, as in any run.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_ARENA_MAX": "1",
}
_NOT_INHERITED = ("MALLOC_", "PYTHONDONTWRITEBYTECODE", "JAX_COMPILATION_CACHE_DIR")


class Launcher:
    """The sides of one workload. Their caches are in `folder`, and begin empty.

    Args:
        baseline: Python's arguments that run the command of another jaxtrain.
    """

    def __init__(self, workload: Workload, folder: Path, baseline: Sequence[str] = ()) -> None:
        self.workload, self._folder, self._baseline = workload, folder, baseline
        self._numbers = itertools.count()

    def start(self, mode: str) -> Side:
        """One of `JAX_SIDES` or `TORCH_SIDES`, after its first step."""
        return self.start_jax(mode) if mode in JAX_SIDES else self.start_torch(mode)

    def start_jax(self, mode: str) -> Side:
        logger.info("  starting jaxtrain: %s", mode)
        name = f"jaxtrain-{mode}-{next(self._numbers)}"
        arguments = [
            *(self._baseline if mode == "baseline" else ("-m", "jaxtrain.main")),
            *self.workload.arguments(self._folder / name),
            *(("model.dropout=0",) if mode == "check" else ()),
            turns_override(mode, self._folder),
        ]
        environment = self._environment("trainer" if mode == "bare" else mode)
        return Side(arguments, environment, self._folder / f"{name}.log")

    def start_torch(self, mode: str) -> Side:
        logger.info("  starting PyTorch: %s", mode)
        arguments = ["-m", "jaxtrain.tools.benchmark.pytorch.side", mode, str(self._folder)]
        environment = self._environment(mode) | ({} if mode == "default" else KEEP_FREED_MEMORY)
        log = self._folder / f"pytorch-{mode}-{next(self._numbers)}.log"
        return Side(arguments, environment, log)

    def _environment(self, cache_name: str) -> dict[str, str]:
        caches = self._folder / "caches" / cache_name
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
        return inherited | {
            "JAXTRAIN_CACHE": str(caches / "jaxtrain"),
            "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
            "TRITON_CACHE_DIR": str(caches / "triton"),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The sides share one card.
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
        }
