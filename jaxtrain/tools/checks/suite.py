"""Runs every check, whatever the others do, and words the report."""

import dataclasses
import math
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxtrain.tools.checks.devices import check_devices
from jaxtrain.tools.checks.environment import without_paths
from jaxtrain.tools.checks.kernels import check_attention
from jaxtrain.tools.checks.outcome import Outcome
from jaxtrain.tools.checks.precision import check_bfloat16, check_float32
from jaxtrain.tools.checks.resume import check_resume
from jaxtrain.tools.checks.speed import check_speed
from jaxtrain.tools.checks.workload import Sizes
from jaxtrain.training import processes

CHECKS: dict[str, Callable[[Sizes], Outcome]] = {
    "attention": check_attention,
    "float32": check_float32,
    "bfloat16": check_bfloat16,
    "devices": check_devices,
    "speed": check_speed,
    "resume": check_resume,  # Last, since its `train.deterministic` lasts for the process.
}


def run_check(name: str, sizes: Sizes) -> dict[str, Any]:
    """The fields of the check's `Outcome`, and its `seconds`. An error is a failure."""
    start = time.perf_counter()
    try:
        outcome = CHECKS[name](sizes)
    except Exception as error:
        outcome = Outcome("failed", _describe_error(error))
    figures = {key: _for_json(value) for key, value in outcome.figures.items()}
    seconds = round(time.perf_counter() - start, 1)
    return dataclasses.asdict(outcome) | {"figures": figures, "seconds": seconds}


def agreed(result: dict[str, Any]) -> dict[str, Any]:
    """The result to report: the first failure among the processes, or else process 0's."""
    results = processes.gather(result)
    process = next((n for n, found in enumerate(results) if found["status"] == "failed"), 0)
    where = f"on process {process}: " if process else ""
    return results[process] | {"summary": where + without_paths(results[process]["summary"])}


def _describe_error(error: Exception) -> str:
    """The error, and the last line of jaxtrain that it passed."""
    package = Path(__file__).parents[2]
    frames = traceback.extract_tb(error.__traceback__)
    last = [frame for frame in frames if Path(frame.filename).is_relative_to(package)][-1]
    place = f"{Path(last.filename).relative_to(package)}:{last.lineno}"
    message = " ".join(str(error).split())
    return f"{type(error).__name__} at {place}: {message:.600}"


def _for_json(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value


def environment_lines(environment: dict[str, Any]) -> list[str]:
    """The head of the report, from `describe_environment`."""
    devices, flags = environment["devices"], environment["flags"]
    memory = f" of {size / 2**30:.1f} GiB" if (size := devices["memory_bytes"]) else ""
    rows = {
        "Versions": ", ".join(map(" ".join, environment["versions"].items())),
        "System": "; ".join(environment["system"].values()),
        "Devices": f"{devices['count']} x {devices['kind']}{memory}, in {devices['processes']} "
        f"process(es); runtime {devices['runtime']}",
        "Flags": " ".join(f"{name}={value!r}" for name, value in flags.items()) or "none",
    }
    return [f"{label + ':':<10}{text}" for label, text in rows.items()]


def result_lines(name: str, result: dict[str, Any]) -> list[str]:
    """One check's part of the report."""
    status = "FAILED" if result["status"] == "failed" else result["status"]
    head = f"{status:<8}{name:<10}{result['seconds']:>3.0f} s  "
    first, *rest = result["summary"].splitlines()
    return [head + first, *(" " * len(head) + line for line in rest)]
