"""A comparison as a table, with a column for each group of seeds."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from jaxtrain.errors import one_line

_SPEEDS = {
    "step_ms": "ms a step",
    "tokens_per_second": "tokens a second",
    "rows_per_second": "rows a second",
}
_WIDEST_CELL = 60

Summary = Mapping[str, Any]


def describe(report: Mapping[str, Any], keys: Sequence[str]) -> list[str]:
    """The result of `compare` as the lines of a table, with the figures of `keys`."""
    groups = report["groups"]
    firsts = [report["runs"][group["runs"][0]] for group in groups]
    rows = [["", *(group["name"] for group in groups)]]
    if any(group["count"] > 1 for group in groups):
        rows.append(["runs", *(str(group["count"]) for group in groups)])
    for key, values in report["config"].items():
        settings = [_settings([values[number] for number in group["runs"]]) for group in groups]
        shown = (x if run["has_config"] else "" for x, run in zip(settings, firsts, strict=True))
        rows.append([key, *shown])
    has_curves = any(run["axis"] for run in firsts)
    for key in keys:
        for which in ("best", "last"):
            cells = [
                _figure(group["figures"].get(key, {}).get(which), group["count"], run["axis"])
                for group, run in zip(groups, firsts, strict=True)
            ]
            if any(cells):
                rows.append([f"{key}, {which}" if has_curves else key, *cells])
    for name, label in _SPEEDS.items():
        if any(cells := [_speed(group["speed"][name], group["count"]) for group in groups]):
            rows.append([label, *cells])
    caveat = "The runs' validation data differ, so their val/ figures cannot be compared."
    return _aligned(rows) + [caveat] * report["validation_differs"]


def _settings(values: Sequence[Any]) -> str:
    texts = (x if isinstance(x, str) else json.dumps(x, ensure_ascii=False) for x in values)
    return ", ".join(dict.fromkeys(texts))


def _figure(found: Summary | None, runs: int, axis: str | None) -> str:
    if found is None:
        return ""
    if found["not_finite"]:
        text = "not finite" + (f" in {found['not_finite']} of {runs}" if runs > 1 else "")
    else:
        is_count = found["mean"] % 1 == 0 and 1e5 <= found["mean"] < 1e15
        text = _spread(found, runs, ".0f" if is_count else ".5g", "#.2g")
    if axis is None:
        return text
    low, high = min(found["steps"]), max(found["steps"])
    return f"{text} at {axis} {low:,}" if low == high else f"{text} at {axis}s {low:,} to {high:,}"


def _speed(found: Summary | None, runs: int) -> str:
    if found is None:
        return ""
    form = ",.0f" if found["mean"] > 100 else ",.2f"
    return _spread(found, runs, form, form)


def _spread(found: Summary, runs: int, mean_form: str, deviation_form: str) -> str:
    text = format(found["mean"], mean_form)
    if (deviation := found["std"]) is not None:
        text += f" ± {deviation:{deviation_form if 0 < deviation < 10 else ',.0f'}}"
    return text if found["count"] == runs else f"{text} ({found['count']} of {runs})"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    def fitted(cell: str) -> str:  # Paths differ at their ends.
        return one_line(cell if len(cell) <= _WIDEST_CELL else f"...{cell[3 - _WIDEST_CELL :]}")

    table = [list(map(fitted, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]
    return [
        "   ".join(c + " " * (w - cell_len(c)) for c, w in zip(row, widths, strict=True)).rstrip()
        for row in table
    ]
