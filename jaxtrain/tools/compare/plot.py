"""Draws the curves of several logs, a panel for each figure."""

import importlib.util
import io
import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.errors import ConfigError, one_line
from jaxtrain.tools.compare.logs import Log
from jaxtrain.tools.compare.sweeps import group_by_seed, group_name

logger = logging.getLogger(__name__)

_FORMATS = (".png", ".svg", ".pdf")
_CREATOR = "jaxtrain compare"
_MOST_PANELS, _COLUMNS = 12, 3
_BAND = {"alpha": 0.2, "linewidth": 0}


def check_plot(file: Path) -> None:
    """Raises a ConfigError if `file` cannot be drawn, before any log is read."""
    if file.suffix.lower() not in _FORMATS:
        raise ConfigError(f"--plot {file} must end in one of {', '.join(_FORMATS)}.")
    if file.is_file() and _CREATOR.encode() not in file.read_bytes():
        raise ConfigError(f"--plot {file} exists, and is no earlier plot. Choose another name.")
    if not importlib.util.find_spec("matplotlib"):
        raise ConfigError("--plot needs matplotlib: pip install matplotlib")


def plot(logs: Sequence[Log], keys: Sequence[str], file: Path) -> None:
    """Seeds are drawn as their mean, in a band of one deviation to each side.

    A log that goes by epochs gets an axis of its own, at the top.
    """
    import matplotlib
    from matplotlib.figure import Figure

    if not keys:
        raise ConfigError("Nothing has been logged yet, so there is nothing to plot.")
    if len(keys) > _MOST_PANELS:
        logger.warning("The plot has the first %d of %d figures.", _MOST_PANELS, len(keys))
    keys = keys[:_MOST_PANELS]
    groups = [[logs[number] for number in group] for group in group_by_seed(logs)]
    columns, rows = min(len(keys), _COLUMNS), math.ceil(len(keys) / _COLUMNS)
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure((5 * columns, 3.6 * rows + 0.25 * len(groups)), layout="constrained")
        lines: dict[int, Any] = {}
        for place, key in enumerate(keys, 1):
            lines |= _panel(figure.add_subplot(rows, columns, place), groups, key)
        order = sorted(lines)
        names = [_label(groups[number]) for number in order]
        figure.legend([lines[number] for number in order], names, loc="outside lower center")
        figure.savefig(
            drawn := io.BytesIO(),
            format=file.suffix[1:].lower(),
            dpi=120,
            metadata={"Creator": _CREATOR},
        )
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(drawn.getvalue())
    except OSError as error:
        raise ConfigError(f"--plot {file} cannot be written: {error.strerror}.") from None


def _label(group: Sequence[Log]) -> str:
    name = one_line(group_name(group))
    return f"{name} (mean ± deviation of {len(group)} seeds)" if len(group) > 1 else name


def _panel(panel: Any, groups: Sequence[Sequence[Log]], key: str) -> dict[int, Any]:
    """Gives each drawn group's line, by the group's number."""
    panel.set_ylabel(one_line(key))
    panel.grid(alpha=0.3)
    with_key = ([log for log in group if key in log.curves] for group in groups)
    drawn = {number: logs for number, logs in enumerate(with_key) if logs}
    kinds = sorted({logs[0].axis for logs in drawn.values() if logs[0].axis}, reverse=True)
    axes = {kind: panel.twiny() if place else panel for place, kind in enumerate(kinds)}
    for kind, own in axes.items():
        own.set_xlabel(kind)
    if not kinds:
        panel.set(xticks=[], xlim=(min(drawn) - 1, max(drawn) + 1))
    lines = {}
    for number, logs in drawn.items():
        curves, color = [log.curves[key] for log in logs], f"C{number}"
        if axis := logs[0].axis:
            lines[number] = _draw_curves(axes[axis], curves, color)
            continue
        # A result of `eval` has no step: it is a level beside curves, or else a point.
        mean, deviation = _mean_and_deviation([curve[0] for curve in curves])
        if kinds:
            lines[number] = panel.axhline(mean, color=color, linestyle="--")
            panel.axhspan(mean - deviation, mean + deviation, color=color, **_BAND)
        else:
            lines[number] = panel.errorbar(number, mean, deviation, fmt="o", color=color)[0]
    return lines


def _draw_curves(axes: Any, curves: Sequence[Mapping[float, float]], color: str) -> Any:
    """The mean over the steps that all curves span, and each curve alone beyond those."""
    first, last = max(map(min, curves)), min(map(max, curves))
    steps = sorted({step for curve in curves for step in curve if first <= step <= last})
    values = [
        np.interp(steps, sorted(curve), [curve[x] for x in sorted(curve)]) for curve in curves
    ]
    mean, deviation = _mean_and_deviation(values)
    [line] = axes.plot(steps, mean, color=color, marker="." if len(steps) < 50 else "")
    if len(curves) == 1:
        return line
    if len(steps) == 1:
        axes.errorbar(steps, mean, deviation, color=color)
    axes.fill_between(steps, mean - deviation, mean + deviation, color=color, **_BAND)
    for curve in curves:
        if min(curve) < first or max(curve) > last:
            alone = [np.nan if first < step < last else value for step, value in curve.items()]
            axes.plot(list(curve), alone, color=color, linewidth=0.6)
    return line


def _mean_and_deviation(values: Sequence[Any]) -> tuple[Any, Any]:
    """Over the first axis. The deviation is the sample's, and 0 for a single run."""
    with np.errstate(invalid="ignore", over="ignore"):
        return np.mean(values, axis=0), np.std(values, axis=0, ddof=min(len(values) - 1, 1))
