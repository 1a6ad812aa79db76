"""One workload: compares the loss curves, and times the starts and then the sides in turn."""

import contextlib
import dataclasses
import json
import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.errors import JaxtrainError
from jaxtrain.recipes.registry import configure
from jaxtrain.tools.benchmark.launcher import TORCH_SIDES, Launcher
from jaxtrain.tools.benchmark.turns import Side, SideFailed
from jaxtrain.tools.benchmark.workload import Workload

logger = logging.getLogger(__name__)

Curves = dict[str, list[float]]
Figures = dict[str, dict[str, Any]]

_COMPILING_SIDES = ("trainer", "baseline", "compiled")
# PyTorch's threads spin for a while after their last job.
_SETTLE_S = 0.25


class Mismatch(JaxtrainError):
    """The sides do not train the same model, so that their times say nothing."""


def require_close(what: str, ours: list[float], theirs: list[float], tolerance: float) -> float:
    """The largest relative gap between two loss curves, which must be within `tolerance`."""
    gap = float(np.max(np.abs(np.divide(theirs, ours) - 1)))
    if not gap <= tolerance:
        raise Mismatch(
            f"{what} differ by {gap:.2g}, so no time is given:\njaxtrain  {ours}\n"
            f"the other {theirs}\nIf the first losses differ, so do the models or their losses. If "
            "only later ones do, training may be unstable with no warm-up: lower optimizer.lr."
        )
    return gap


def measure(
    workload: Workload,
    folder: Path,
    modes: Sequence[str],
    *,
    cores: int,
    baseline: Sequence[str] = (),
    start_once: bool = False,
) -> dict[str, Any]:
    """The job's sizes, each side's figures under `sides`, and ratios taken round by round.

    Args:
        folder: an empty one, for the job and the caches.
        modes: the sides, `trainer` first, and at least one of PyTorch's.
        baseline: as for `Launcher`.
        start_once: times the processes that filled the caches, not new ones that find them full.
    """
    launcher = Launcher(workload, folder, baseline)
    job, curves = _prepare(launcher, folder, cores)
    launcher.workload = workload = dataclasses.replace(workload, turn=job["turn"])
    with contextlib.ExitStack() as stack:
        sides, figures = _start(launcher, modes, stack, start_once)
        if job["is_random"]:
            steps_done = 1 + job["turn"]
            for side in sides.values():
                side.ask("steps", job["turn"])
        else:  # The timed processes can be compared themselves, which is their warm-up too.
            steps_done = workload.check_steps
            curves = {m: [s.first_loss, *_curve(s, steps_done - 1)] for m, s in sides.items()}
        gap = _curve_gap(curves, job)
        turns = _take_turns(sides, job["turn"], workload.rounds)
        for mode, side in sides.items():
            figures[mode] |= side.ask("memory")
        theirs = [mode for mode in sides if mode in TORCH_SIDES]
        product_s = min(sides[mode].ask("ceiling")["seconds"] for mode in ("trainer", theirs[0]))
    job["ceiling"] = 2 * job["product_size"] ** 3 / product_s

    _require_same_means(turns, job["is_random"])
    seconds = {m: np.array([turn["seconds"] for turn in turns[m]]) / job["turn"] for m in sides}
    for mode in sides:
        figures[mode] |= _speed(seconds[mode], seconds["trainer"], job, steps_done)
    best = min(theirs, key=lambda mode: figures[mode]["time_over_trainer"]["median"])
    return {
        "title": workload.title,
        **{name: job[name] for name in ("machine", "cores", "tokens", "flops", "library")},
        "ceiling_gflops": job["ceiling"] / 1e9,
        "loss_curves": curves,
        "loss_gap": gap,
        "best_pytorch": best,
        "speed_over_pytorch": figures[best]["time_over_trainer"]["median"],
        "sides": figures,
        "failed_sides": [mode for mode in modes if mode not in sides],
    }


def _prepare(launcher: Launcher, folder: Path, cores: int) -> tuple[dict[str, Any], Curves]:
    """Has the job written. One with dropout or noise is compared now, with those held still."""
    workload, file = launcher.workload, folder / "job.json"
    dropout = configure(workload.read_config()).model.dropout
    file.write_text(json.dumps(dataclasses.asdict(workload) | {"cores": cores, "dropout": dropout}))
    curves = {}
    with launcher.start_jax("check") as side:
        for line in side.log.read_text(errors="replace").splitlines():
            if line.startswith("warning: "):
                logger.warning("%s", line.removeprefix("warning: "))
        job = json.loads(file.read_text())
        if job["is_random"]:
            curves["trainer"] = _curve(side, workload.check_steps)
    if job["is_random"]:
        with launcher.start_torch("check") as side:
            curves["eager"] = [side.first_loss, *_curve(side, workload.check_steps - 1)]
        _curve_gap(curves, job)
    return job, curves


def _start(
    launcher: Launcher, modes: Sequence[str], stack: contextlib.ExitStack, start_once: bool
) -> tuple[dict[str, Side], Figures]:
    """The running sides, and what their starts took."""
    sides: dict[str, Side] = {}
    figures: Figures = {}
    for mode in modes:
        try:
            side = stack.enter_context(launcher.start(mode))
        except SideFailed as failure:
            # It needs a C++ compiler, and a model that it can trace.
            if mode != "compiled" or sum(other in TORCH_SIDES for other in modes) == 1:
                raise
            logger.warning("torch.compile is left out. %s", failure)
            continue
        figures[mode] = {"start_s" if mode == "bare" else "cold_start_s": side.first_step_s}
        if mode in _COMPILING_SIDES and not start_once:
            side.close()
            side = stack.enter_context(launcher.start(mode))
            figures[mode]["start_s"] = side.first_step_s
        sides[mode] = side
    return sides, figures


def _curve(side: Side, steps: int) -> list[float]:
    return [side.ask("steps", 1)["loss"] for _ in range(steps)]


def _curve_gap(curves: Curves, job: Mapping[str, Any]) -> float:
    tolerance = 2e-2 if job["bfloat16"] or job["tf32"] else 1e-3
    return max(
        require_close(f"The loss curves ({mode})", curves["trainer"], curve, tolerance)
        for mode, curve in curves.items()
    )


def _take_turns(
    sides: Mapping[str, Side], steps: int, rounds: int
) -> dict[str, list[dict[str, float]]]:
    """Each side's `seconds` and last `loss` in each round. The order alternates."""
    logger.info("  timing %d rounds of %d step(s)", rounds, steps)
    turns: dict[str, list[dict[str, float]]] = {mode: [] for mode in sides}
    for number in range(rounds):
        for mode in list(sides)[:: -1 if number % 2 else 1]:
            time.sleep(_SETTLE_S if rounds > 2 else 0)
            turns[mode].append(sides[mode].ask("steps", steps))
    return turns


def _require_same_means(turns: Mapping[str, list[dict[str, float]]], is_random: bool) -> None:
    """Sides that draw their own dropout masks and noise agree only on average."""
    ours = np.array([turn["loss"] for turn in turns["trainer"]])
    for mode, taken in turns.items():
        theirs = np.array([turn["loss"] for turn in taken])
        chance = 3 * np.std(theirs - ours) / np.sqrt(len(ours)) / ours.mean()
        means = [float(ours.mean())], [float(theirs.mean())]
        require_close(f"The timed losses ({mode})", *means, max(0.08, chance if is_random else 0))


def _speed(
    seconds: np.ndarray, ours: np.ndarray, job: Mapping[str, Any], steps_done: int
) -> dict[str, Any]:
    """One side's figures, from its and jaxtrain's seconds a step in each round."""
    median = float(np.median(seconds))
    figures: dict[str, Any] = {
        "step_ms": _spread(1000 * seconds),
        "time_over_trainer": _spread(seconds / ours),
        "tokens_per_second": job["tokens"] / median,
    }
    if job["targets"] and np.mean(job["targets"]) < 0.95 * job["tokens"]:  # Else it says nothing.
        timed = job["targets"][steps_done : steps_done + len(seconds) * job["turn"]]
        targets = np.reshape(timed, (len(seconds), -1)).mean(1)
        figures["targets_per_second"] = float(np.median(targets / seconds))
    if job["flops"]:
        figures["share_of_ceiling"] = job["flops"] / median / job["ceiling"]
        if job["peak_tflops"]:
            figures["mfu"] = job["flops"] / median / (1e12 * job["peak_tflops"])
    return figures


def _spread(values: np.ndarray) -> dict[str, float]:
    """The median and the quartiles."""
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75]).tolist()
    return {"median": median, "low": low, "high": high}
