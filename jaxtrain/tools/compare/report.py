"""What differs between logs: config keys, the best and the last figures, and the speed."""

import json
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from jaxtrain.errors import one_line
from jaxtrain.tools.compare.logs import Log
from jaxtrain.training.directions import known_mode

_SPEEDS = {"step_ms": "ms a step", "tokens_per_second": "tokens a second"}
_WIDEST_CELL = 60


def compare(logs: Sequence[Log]) -> dict[str, Any]:
    """The comparison, ready for JSON. Each list under `config` has a value for each log."""
    configs = [log.config for log in logs if log.config is not None]
    keys = dict.fromkeys(key for config in configs for key in config if key != "run_dir")
    differing = [key for key in keys if any(c.get(key) != configs[0].get(key) for c in configs)]
    validations = {tuple(log.validation) for log in logs if log.validation}
    return {
        "validation_differs": len(validations) > 1,
        "config": {key: [(log.config or {}).get(key) for log in logs] for key in differing},
        "runs": [
            {
                "name": log.name,
                "axis": log.axis,
                "has_config": log.config is not None,
                "figures": {key: _figures(key, curve) for key, curve in log.curves.items()},
                "speed": {name: _speed(log.curves.get(f"perf/{name}", {})) for name in _SPEEDS},
            }
            for log in logs
        ],
    }


def _figures(key: str, curve: Mapping[float, float]) -> dict[str, Any]:
    """`best` is None for a key whose better direction is unknown, and `value` where not finite."""
    finite = {step: value for step, value in curve.items() if math.isfinite(value)}
    best = None
    if finite and (mode := known_mode(key)):
        step = (min if mode == "min" else max)(finite, key=finite.__getitem__)
        best = {"step": step, "value": finite[step]}
    return {"best": best, "last": {"step": max(curve), "value": finite.get(max(curve))}}


def _speed(curve: Mapping[float, float]) -> float | None:
    """The median. The first line includes compiling, so it counts only if it is alone."""
    values = [value for value in curve.values() if math.isfinite(value)]
    return statistics.median(values[1:] or values) if values else None


def shown_keys(logs: Sequence[Log]) -> list[str]:
    """The training loss, the overall validation figures, and those under names of the user's."""

    def is_shown(key: str) -> bool:
        stage, _, figure = key.partition("/")
        if stage == "val":
            return "/" not in figure and figure != "tokens"
        return key == "train/loss" or stage not in ("train", "perf", "memory", "grad_norm")

    first = {"train/loss": 0, "val/loss": 1}
    keys = {key for log in logs for key in log.curves if is_shown(key)}
    return sorted(keys, key=lambda key: (first.get(key, 2), key))


def describe(report: Mapping[str, Any], keys: Sequence[str]) -> list[str]:
    """The comparison as the lines of a table, with the figures of `keys`."""
    runs = report["runs"]
    rows = [["", *(run["name"] for run in runs)]]
    for key, values in report["config"].items():
        rows.append([key, *map(_setting, values, runs)])
    for key in keys:
        for which in ("best", "last"):
            points = [run["figures"].get(key, {}).get(which) for run in runs]
            if any(points):
                rows.append([f"{key}, {which}", *map(_point, points, runs)])
    for name, label in _SPEEDS.items():
        speeds = [run["speed"][name] for run in runs]
        if any(speeds):
            rows.append([label, *(f"{x:,.{0 if x > 100 else 2}f}" if x else "" for x in speeds)])
    caveat = "The runs' validation data differ, so their val/ figures cannot be compared."
    return _aligned(rows) + [caveat] * report["validation_differs"]


def _setting(value: Any, run: Mapping[str, Any]) -> str:
    if not run["has_config"]:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _point(point: Mapping[str, Any] | None, run: Mapping[str, Any]) -> str:
    if point is None:
        return ""
    value = "not finite" if point["value"] is None else f"{point['value']:.5g}"
    return f"{value} at {run['axis']} {point['step']:,}"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    def fitted(cell: str) -> str:  # Paths differ at their ends.
        return one_line(cell if len(cell) <= _WIDEST_CELL else f"...{cell[3 - _WIDEST_CELL :]}")

    table = [list(map(fitted, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    return [
        "   ".join(c + " " * (w - cell_len(c)) for c, w in zip(row, widths, strict=True)).rstrip()
        for row in table
    ]
