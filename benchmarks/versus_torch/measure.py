"""One workload: compares the loss curves, then times cold starts, then the sides in turn."""

import contextlib
import itertools
import json
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.versus_torch.turns import Side
from benchmarks.versus_torch.workloads import Workload

JAX_SIDES = ("trainer", "bare")
TORCH_SIDES = ("eager", "compiled", "default")

# For all sides but `default`. jaxtrain's own setting keeps less, which would hold PyTorch back.
KEEP_FREED_MEMORY = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_ARENA_MAX": "1",
}
# PyTorch's threads spin for a while after their last job.
_SETTLE_S = 0.25


class Mismatch(Exception):
    """The sides do not train the same model, so that their times say nothing."""


def require_close(what: str, ours: list[float], theirs: list[float], tolerance: float) -> float:
    """The largest relative gap between two loss curves, which must be within `tolerance`."""
    gap = float(np.max(np.abs(np.divide(theirs, ours) - 1)))
    if not gap <= tolerance:
        raise Mismatch(f"{what} differ by {gap:.2g}:\njaxtrain {ours}\nPyTorch  {theirs}")
    return gap


def spread(values: list[float]) -> dict[str, float]:
    """The median and the quartiles."""
    low, median, high = statistics.quantiles(values, method="inclusive")
    return {"median": median, "low": low, "high": high}


class Launcher:
    """Starts the sides of one workload, with caches that begin empty."""

    def __init__(self, workload: Workload, folder: Path) -> None:
        self._workload, self._folder = workload, folder
        self._data, self._numbers = workload.write_data(folder), itertools.count()

    def start(self, mode: str, *, is_jax: bool) -> Side:
        folder, name = self._folder, f"{mode}-{next(self._numbers)}"
        print(f"  starting {'jaxtrain' if is_jax else 'PyTorch'}: {mode}", file=sys.stderr)
        caches = folder / ("check-cache" if mode == "check" else "cache")
        unwanted = ("MALLOC_", "PYTHONDONTWRITEBYTECODE", "JAX_COMPILATION_CACHE_DIR")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(unwanted)} | {
            "JAXTRAIN_CACHE": str(caches / "jaxtrain"),
            "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
            "TRITON_CACHE_DIR": str(caches / "triton"),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The sides share one card.
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
            **({} if mode == "default" else KEEP_FREED_MEMORY),
        }
        arguments = [mode, str(folder)]
        if is_jax:
            arguments += self._workload.arguments(self._data, folder / name)
            arguments += ["model.dropout=0"] if mode == "check" else []
        module = "jax_side" if is_jax else "torch_side"
        return Side(module, arguments, environment, folder / f"{name}.log")


def measure(workload: Workload, folder: Path, modes: tuple[str, ...]) -> dict[str, Any]:
    """The job's facts, each side's figures under `sides`, and ratios taken round by round."""
    launcher, curves = Launcher(workload, folder), []
    for is_jax in (True, False):
        with launcher.start("check", is_jax=is_jax) as side:
            later = [side.ask("steps", 1)["loss"] for _ in range(workload.check_steps - 1)]
            curves.append([side.first_loss, *later])
    job = json.loads((folder / "job.json").read_text())
    gap = require_close("The loss curves", *curves, 2e-2 if job["step"]["bfloat16"] else 1e-3)

    figures: dict[str, dict[str, Any]] = {mode: {} for mode in modes}
    for mode in (mode for mode in ("trainer", "compiled") if mode in modes):
        with launcher.start(mode, is_jax=mode in JAX_SIDES) as side:
            figures[mode]["cold_start_s"] = side.first_step_s

    turns: dict[str, list[dict[str, float]]] = {mode: [] for mode in modes}
    with contextlib.ExitStack() as stack:
        sides = {m: stack.enter_context(launcher.start(m, is_jax=m in JAX_SIDES)) for m in modes}
        for number in range(1 + workload.rounds):
            for mode in modes[:: -1 if number % 2 else 1]:
                time.sleep(_SETTLE_S if workload.rounds > 2 else 0)
                turns[mode].append(sides[mode].ask("steps", workload.turn))
        for mode, side in sides.items():
            figures[mode] |= {"start_s": side.first_step_s, **side.ask("memory")}
        product_s = min(sides[mode].ask("ceiling")["seconds"] for mode in ("bare", "eager"))
    ceiling = 2 * job["product_size"] ** 3 / product_s

    # The timed sides draw their own dropout masks and noise, so they only agree on average.
    means = {mode: [statistics.mean(turn["loss"] for turn in turns[mode])] for mode in modes}
    seconds = {m: np.array([t["seconds"] / workload.turn for t in turns[m][1:]]) for m in modes}
    for mode in modes:
        require_close(f"The timed losses ({mode})", means["trainer"], means[mode], 0.08)
        median = float(np.median(seconds[mode]))
        figures[mode] |= {
            "step_ms": spread((1000 * seconds[mode]).tolist()),
            "time_over_trainer": spread((seconds[mode] / seconds["trainer"]).tolist()),
            "tokens_per_second": job["tokens"] / median,
            "share_of_ceiling": job["flops"] / median / ceiling,
        }
    tuned = [mode for mode in ("eager", "compiled") if mode in modes]
    return {
        "title": workload.title,
        **{name: job[name] for name in ("device", "cores", "tokens", "flops")},
        "ceiling_gflops": ceiling / 1e9,
        "loss_curves": dict(zip(("jaxtrain", "pytorch"), curves, strict=True)),
        "loss_gap": gap,
        "best_pytorch": min(tuned, key=lambda mode: figures[mode]["time_over_trainer"]["median"]),
        "sides": figures,
    }
