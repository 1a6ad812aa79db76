"""What differs between logs: config keys, the best and the last figures, and the speed."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from jaxtrain.tools.compare.logs import Log
from jaxtrain.tools.compare.sweeps import group_by_seed, group_name, summary
from jaxtrain.training.directions import known_mode
from jaxtrain.training.metrics_file import Curves


def compare(logs: Sequence[Log]) -> dict[str, Any]:
    """The comparison, ready for JSON. Each list under `config` has a value for each log."""
    configs = [log.config for log in logs if log.config is not None]
    keys = dict.fromkeys(key for config in configs for key in config if key != "run_dir")
    differing = [key for key in keys if any(c.get(key) != configs[0].get(key) for c in configs)]
    validations = {tuple(log.validation) for log in logs if log.validation}
    runs = [
        {
            "name": log.name,
            "axis": log.axis,
            "has_config": log.config is not None,
            "figures": {key: _figures(log, key) for key in log.curves},
            "speed": _speeds(log.curves),
        }
        for log in logs
    ]
    return {
        "validation_differs": len(validations) > 1,
        "config": {key: [(log.config or {}).get(key) for log in logs] for key in differing},
        "runs": runs,
        "groups": [
            {
                "name": group_name([logs[number] for number in group]),
                "runs": group,
                "count": len(group),
                **_summed_up([runs[number] for number in group]),
            }
            for group in group_by_seed(logs)
        ],
    }


def _figures(log: Log, key: str) -> dict[str, Any]:
    """`best` is None for a key whose better direction is unknown, and `value` where not finite."""
    curve = log.curves[key]
    finite = {step: value for step, value in curve.items() if math.isfinite(value)}
    best = None
    if finite and log.axis and (mode := log.monitors.get(key) or known_mode(key)):
        step = (min if mode == "min" else max)(finite, key=finite.__getitem__)
        best = {"step": step, "value": finite[step]}
    last = {"step": max(curve) if log.axis else None, "value": finite.get(max(curve))}
    return {"best": best, "last": last}


def _speeds(curves: Curves) -> dict[str, float | None]:
    """A run logs its loss's weights as tokens, though they may be rows, or weights of rows.

    They are tokens only if they are whole numbers, and more than the rows that were drawn.
    """
    weights, rates = curves.get("train/tokens", {}), curves.get("perf/tokens_per_second", {})
    drawn = [curve for key, curve in curves.items() if key.startswith("train/examples/")]
    rows = {step: sum(curve.get(step, 0) for curve in drawn) for step in weights if drawn}
    are_tokens = not rows or (
        all(weight % 1 == 0 for weight in weights.values())
        and sum(weights.values()) > sum(rows.values())
    )
    row_rates = {x: rates[x] * rows[x] / weights[x] for x in rates if x in rows and weights[x]}
    return {
        "step_ms": _median(curves.get("perf/step_ms", {})),
        "tokens_per_second": _median(rates) if are_tokens else None,
        "rows_per_second": None if are_tokens else _median(row_rates),
    }


def _median(curve: Mapping[float, float]) -> float | None:
    """The first line includes compiling, so it counts only if it is alone."""
    values = [value for value in curve.values() if math.isfinite(value)]
    return statistics.median(values[1:] or values) if values else None


def _summed_up(runs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """A group's figures and speeds, each over those of its runs that have it."""

    def over_runs(key: str, which: str) -> dict[str, Any] | None:
        points = [point for run in runs if (point := run["figures"].get(key, {}).get(which))]
        if not points:
            return None
        return summary([x["value"] for x in points]) | {"steps": [x["step"] for x in points]}

    keys = dict.fromkeys(key for run in runs for key in run["figures"])
    speeds = {
        name: [run["speed"][name] for run in runs if run["speed"][name]]
        for name in runs[0]["speed"]
    }
    return {
        "figures": {key: {x: over_runs(key, x) for x in ("best", "last")} for key in keys},
        "speed": {name: summary(values) if values else None for name, values in speeds.items()},
    }


def shown_keys(logs: Sequence[Log]) -> list[str]:
    """The training loss, the overall validation figures, the monitored ones and the user's own."""

    def is_shown(key: str) -> bool:
        stage, _, figure = key.partition("/")
        if stage == "val":
            return "/" not in figure and figure != "tokens"
        return key == "train/loss" or stage not in ("train", "perf", "memory", "grad_norm")

    first = {"train/loss": 0, "val/loss": 1}
    keys = {key for log in logs for key in log.curves if is_shown(key) or key in log.monitors}
    return sorted(keys, key=lambda key: (first.get(key, 2), key))
