"""One workload: compares the loss curves, and times the starts and then the sides in turn."""

import contextlib
import itertools
import json
import os
import statistics
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.versus_torch.turns import Side
from benchmarks.versus_torch.workloads import Workload

JAX_SIDES = ("trainer", "bare", "baseline")
TORCH_SIDES = ("eager", "compiled", "default")
_CACHING_SIDES = ("trainer", "baseline", "compiled")

# For PyTorch's tuned sides. jaxtrain tunes the allocator itself, as in any run.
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
        raise Mismatch(f"{what} differ by {gap:.2g}:\njaxtrain  {ours}\nthe other {theirs}")
    return gap


def spread(values: np.ndarray) -> dict[str, float]:
    """The median and the quartiles."""
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75]).tolist()
    return {"median": median, "low": low, "high": high}


class Launcher:
    """Starts the sides of one workload. Each has caches of its own, which begin empty."""

    def __init__(self, workload: Workload, folder: Path, baseline: Path | None) -> None:
        self._workload, self._folder, self._baseline = workload, folder, baseline
        self._numbers = itertools.count()

    def start(self, mode: str, *, is_jax: bool) -> Side:
        folder, name = self._folder, f"{mode}-{next(self._numbers)}"
        print(f"  starting {'jaxtrain' if is_jax else 'PyTorch'}: {mode}", file=sys.stderr)
        caches = folder / "caches" / ("trainer" if mode == "bare" else mode)
        unwanted = ("MALLOC_", "PYTHONDONTWRITEBYTECODE", "JAX_COMPILATION_CACHE_DIR")
        environment = {k: v for k, v in os.environ.items() if not k.startswith(unwanted)} | {
            "JAXTRAIN_CACHE": str(caches / "jaxtrain"),
            "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor"),
            "TRITON_CACHE_DIR": str(caches / "triton"),
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # The sides share one card.
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0],
            **({} if is_jax or mode == "default" else KEEP_FREED_MEMORY),
        }
        arguments = [mode, str(folder)]
        if is_jax:
            checkout = self._baseline if mode == "baseline" else Path(__file__).parents[2]
            arguments += [str(checkout), *self._workload.arguments(folder / name)]
            arguments += ["model.dropout=0"] if mode == "check" else []
        module = "jax_side" if is_jax else "torch_side"
        return Side(module, arguments, environment, folder / f"{name}.log")


def measure(
    workload: Workload,
    folder: Path,
    modes: Sequence[str],
    *,
    baseline: Path | None = None,
    start_once: bool = False,
) -> dict[str, Any]:
    """The job's facts, each side's figures under `sides`, and ratios taken round by round.

    Args:
        modes: the sides, `trainer` first, and at least one of PyTorch's.
        baseline: the checkout of jaxtrain that the side `baseline` runs.
        start_once: times the processes that filled the caches, not new ones that find them full.
    """
    workload = workload.with_data(folder)
    config, launcher = workload.read_config(), Launcher(workload, folder, baseline)
    is_random = config.recipe != "lm" or config.model.dropout > 0
    given = {"padded": workload.padded, "dropout": config.model.dropout}
    (folder / "job.json").write_text(json.dumps(given))  # jaxtrain's first process adds the rest.

    curves = {}
    if is_random:
        for mode in ("trainer", "eager"):
            with launcher.start("check", is_jax=mode in JAX_SIDES) as side:
                curves[mode] = _curve(side, workload.check_steps)
    else:  # The timed processes can be compared themselves.
        launcher.start("export", is_jax=True).close()
    job = json.loads((folder / "job.json").read_text())
    gap = _curve_gap(curves, job) if is_random else None

    figures: dict[str, dict[str, Any]] = {mode: {} for mode in modes}
    for mode in (mode for mode in modes if mode in _CACHING_SIDES and not start_once):
        with launcher.start(mode, is_jax=mode in JAX_SIDES) as side:
            figures[mode]["cold_start_s"] = side.first_step_s

    with contextlib.ExitStack() as stack:
        sides = {m: stack.enter_context(launcher.start(m, is_jax=m in JAX_SIDES)) for m in modes}
        if is_random:
            steps_done = 1 + workload.turn
            for side in sides.values():
                side.ask("steps", workload.turn)
        else:  # The check is the warm-up too.
            steps_done = workload.check_steps
            curves = {mode: _curve(side, steps_done) for mode, side in sides.items()}
            gap = _curve_gap(curves, job)
        turns = _take_turns(sides, workload)
        for mode, side in sides.items():
            is_cold = mode != "bare" and "cold_start_s" not in figures[mode]
            figures[mode]["cold_start_s" if is_cold else "start_s"] = side.first_step_s
            figures[mode] |= side.ask("memory")
        theirs = [mode for mode in modes if mode in TORCH_SIDES]
        product_s = min(sides[mode].ask("ceiling")["seconds"] for mode in ("trainer", theirs[0]))
    ceiling = 2 * job["product_size"] ** 3 / product_s

    # Sides that draw their own dropout masks and noise only agree on average.
    means = {mode: [statistics.mean(turn["loss"] for turn in turns[mode])] for mode in modes}
    seconds = {m: np.array([turn["seconds"] / workload.turn for turn in turns[m]]) for m in modes}
    timed = slice(steps_done, steps_done + workload.rounds * workload.turn)
    for mode in modes:
        require_close(f"The timed losses ({mode})", means["trainer"], means[mode], 0.08)
        median = float(np.median(seconds[mode]))
        figures[mode] |= {
            "step_ms": spread(1000 * seconds[mode]),
            "time_over_trainer": spread(seconds[mode] / seconds["trainer"]),
            "tokens_per_second": job["tokens"] / median,
            "share_of_ceiling": job["flops"] / median / ceiling,
        }
        if job["targets"]:
            targets = np.reshape(job["targets"][timed], (workload.rounds, -1)).mean(1)
            figures[mode]["targets_per_second"] = float(np.median(targets / seconds[mode]))
        if job["peak_tflops"]:
            figures[mode]["mfu"] = job["flops"] / median / (1e12 * job["peak_tflops"])
    best = min(theirs, key=lambda mode: figures[mode]["time_over_trainer"]["median"])
    return {
        "title": workload.title,
        **{name: job[name] for name in ("device", "cores", "tokens", "flops", "library")},
        "ceiling_gflops": ceiling / 1e9,
        "loss_curves": curves,
        "loss_gap": gap,
        "best_pytorch": best,
        "speed_over_pytorch": figures[best]["time_over_trainer"]["median"],
        "sides": figures,
    }


def _curve(side: Side, steps: int) -> list[float]:
    return [side.first_loss, *(side.ask("steps", 1)["loss"] for _ in range(steps - 1))]


def _curve_gap(curves: Mapping[str, list[float]], job: Mapping[str, Any]) -> float:
    tolerance = 2e-2 if job["step"]["bfloat16"] else 1e-3
    return max(
        require_close(f"The loss curves ({mode})", curves["trainer"], curve, tolerance)
        for mode, curve in curves.items()
    )


def _take_turns(sides: Mapping[str, Side], workload: Workload) -> dict[str, list[dict[str, float]]]:
    """Each side's `seconds` and last `loss` in each round. The order alternates."""
    turns: dict[str, list[dict[str, float]]] = {mode: [] for mode in sides}
    for number in range(workload.rounds):
        for mode in list(sides)[:: -1 if number % 2 else 1]:
            time.sleep(_SETTLE_S if workload.rounds > 2 else 0)
            turns[mode].append(sides[mode].ask("steps", workload.turn))
    return turns
