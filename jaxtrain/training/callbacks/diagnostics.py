"""Callbacks that measure a run: gradients, memory, throughput and profiles."""

from __future__ import annotations

import collections
import math
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain.core.model_def import Tree, named_leaves
from jaxtrain.errors import ConfigError
from jaxtrain.intervals import Every, Interval
from jaxtrain.storage.paths import as_path, is_remote
from jaxtrain.training.callbacks.callback import Callback, Logger
from jaxtrain.training.callbacks.view import TrainerView

# The makers' dense bfloat16 figures for one chip. Of the GPUs, the first that is named counts.
_GPU_TFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "GH200": 989,
    "A100": 312,
}
_TPU_TFLOPS = {
    "TPU v4": 275,
    "TPU v5 lite": 197,
    "TPU v5e": 197,
    "TPU v5": 459,
    "TPU v5p": 459,
    "TPU v6 lite": 918,
    "TPU v6e": 918,
}


def known_peak_tflops(device_kind: str) -> float | None:
    """The peak of this very chip: never that of one with a similar name, nor for a MIG slice."""
    for name, peak in _GPU_TFLOPS.items():
        if re.search(rf"\b{name}\b", device_kind) and "MIG" not in device_kind:
            return peak
    return _TPU_TFLOPS.get(device_kind)


class GradientMonitor(Callback):
    """Logs `grad_norm` and, for each layer, `grad_norm/PATH`, before clipping.

    It uses a gradient hook, so every step runs as its two halves.
    """

    logs = ("grad_norm",)

    def __init__(self, every: Every = 50) -> None:
        self.every = Interval.parse(every, "every")

    def on_before_zero_grad(self, trainer: TrainerView) -> None:
        if self.every.due(trainer.step, trainer.steps_per_epoch):
            squares = jax.device_get(_squares_by_layer(trainer.grads))
            norms = {f"grad_norm/{layer}": square**0.5 for layer, square in squares.items()}
            trainer.log({"grad_norm": sum(squares.values()) ** 0.5, **norms})


@jax.jit
def _squares_by_layer(grads: Tree) -> dict[str, Any]:
    squares: dict[str, Any] = collections.defaultdict(float)
    for name, grad in named_leaves(grads).items():
        squares[name.rpartition("/")[0] or name] += jnp.sum(jnp.square(grad))
    return dict(squares)


class MemoryMonitor(Callback):
    """Logs this process's memory in MiB: on the host, and on its fullest device."""

    def __init__(self, every: Every = 50) -> None:
        self.every = Interval.parse(every, "every")

    def on_train_batch_end(self, trainer: TrainerView, metrics: dict[str, Any]) -> None:
        if self.every.due(trainer.step, trainer.steps_per_epoch):
            sizes = _host_bytes() | _device_bytes()
            trainer.log({f"memory/{name}_mb": size / 2**20 for name, size in sizes.items()})


def _host_bytes() -> dict[str, int]:
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    sizes = {"host_peak": peak if sys.platform == "darwin" else peak * 1024}
    if (statm := Path("/proc/self/statm")).exists():
        sizes["host"] = int(statm.read_text().split()[1]) * resource.getpagesize()
    return sizes


def _device_bytes() -> dict[str, int]:
    if stats := [s for device in jax.local_devices() if (s := device.memory_stats())]:
        keys = {"device": "bytes_in_use", "device_peak": "peak_bytes_in_use"}
        return {name: max(found.get(key, 0) for found in stats) for name, key in keys.items()}
    # The CPU backend keeps no statistics, so count the arrays that are alive.
    held: collections.Counter[Any] = collections.Counter()
    for array in jax.live_arrays():
        share = array.dtype.itemsize * math.prod(array.sharding.shard_shape(array.shape))
        held.update(dict.fromkeys(array.sharding.addressable_devices, share))
    return {"device": max(held.values(), default=0)}


class ThroughputMonitor(Logger):
    """Adds `perf/rows_per_second`, `perf/tflops` and `perf/mfu` to each line of timings.

    Args:
        flops_per_token: the model's FLOPs, forward and backward, for one unit of the loss's
            weight. By default 6 for each trained parameter and 4 for each frozen one, which
            suits dense layers and leaves attention out. A `step_fn` has no default.
        peak_tflops: of one device. By default the bfloat16 peak of a known GPU or TPU; for other
            chips `perf/mfu` is left out.
    """

    def __init__(
        self, flops_per_token: float | None = None, peak_tflops: float | None = None
    ) -> None:
        self.flops_per_token, self.peak_tflops = flops_per_token, peak_tflops

    def log(self, trainer: TrainerView, values: Mapping[str, float]) -> None:
        if "perf/step_ms" not in values:
            return
        flops, devices = self.flops_per_token, trainer.mesh.devices
        if not flops and trainer.step_fn is None:
            sizes = trainer.state.sizes()
            flops = 6 * sizes["trained"] + 4 * sizes["frozen"]
        rows_per_second = 1000 * trainer.loader.batch_size / values["perf/step_ms"]
        figures = {"perf/rows_per_second": rows_per_second}
        if flops:
            figures["perf/tflops"] = flops * values["perf/tokens_per_second"] / 1e12
            if peak := self.peak_tflops or known_peak_tflops(devices.flat[0].device_kind):
                figures["perf/mfu"] = figures["perf/tflops"] / (peak * devices.size)
        trainer.log(figures)


class Profiler(Callback):
    """Records a JAX trace of the steps from `first` to `last`, counted from 1.

    Args:
        log_dir: by default `tensorboard/` in the run folder.
    """

    def __init__(
        self, first: int = 10, last: int = 12, log_dir: str | os.PathLike[str] | None = None
    ) -> None:
        if not 1 <= first <= last:
            raise ConfigError(f"Profiler: the steps {first} to {last} are no range from 1 up.")
        self.first, self.last, self.log_dir = first, last, log_dir
        self._is_tracing, self._folder = False, ""

    def on_after_trainer_initialized(self, trainer: TrainerView) -> None:
        self.log_dir = self.log_dir or (trainer.run_dir and trainer.run_dir / "tensorboard")
        if not self.log_dir:
            raise ConfigError("Profiler needs a log_dir, or a Trainer with a run_dir.")
        self.log_dir = as_path(self.log_dir)

    def on_fetch_data_begin(self, trainer: TrainerView) -> None:
        if self.first <= trainer.step + 1 <= self.last and not self._is_tracing:
            jax.block_until_ready(trainer.state)
            # JAX's profiler would reach a bucket with a client of its own, or not at all.
            self._folder = tempfile.mkdtemp() if is_remote(str(self.log_dir)) else str(self.log_dir)
            jax.profiler.start_trace(self._folder)
            self._is_tracing = True

    def on_train_batch_end(self, trainer: TrainerView, metrics: dict[str, Any]) -> None:
        if self._is_tracing and trainer.step >= self.last:
            jax.block_until_ready(trainer.state)
            self.on_train_end(trainer)

    def on_train_end(self, trainer: TrainerView) -> None:
        if self._is_tracing:
            self._is_tracing = False
            jax.profiler.stop_trace()
            if is_remote(log_dir := as_path(str(self.log_dir))):
                for file in filter(Path.is_file, Path(self._folder).rglob("*")):
                    (log_dir / file.relative_to(self._folder)).write_bytes(file.read_bytes())
                shutil.rmtree(self._folder)
