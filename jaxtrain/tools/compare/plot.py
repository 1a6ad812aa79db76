"""Draws the curves of several logs, a panel for each figure."""

import importlib.util
import io
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxtrain.errors import ConfigError, one_line
from jaxtrain.tools.compare.logs import Log

logger = logging.getLogger(__name__)

_FORMATS = (".png", ".svg", ".pdf")
_CREATOR = "jaxtrain compare"
_MOST_PANELS, _COLUMNS = 12, 3


def check_plot(file: Path) -> None:
    """Raises a ConfigError if `file` cannot be drawn, before any log is read."""
    if file.suffix.lower() not in _FORMATS:
        raise ConfigError(f"--plot {file} must end in one of {', '.join(_FORMATS)}.")
    if file.is_file() and _CREATOR.encode() not in file.read_bytes():
        raise ConfigError(f"--plot {file} exists, and is no earlier plot. Choose another name.")
    if not importlib.util.find_spec("matplotlib"):
        raise ConfigError("--plot needs matplotlib: pip install matplotlib")


def plot(logs: Sequence[Log], keys: Sequence[str], file: Path) -> None:
    """A log that goes by epochs gets an axis of its own, at the top."""
    import matplotlib
    from matplotlib.figure import Figure

    if not keys:
        raise ConfigError("Nothing has been logged yet, so there is nothing to plot.")
    if len(keys) > _MOST_PANELS:
        logger.warning("The plot has the first %d of %d figures.", _MOST_PANELS, len(keys))
    keys = keys[:_MOST_PANELS]
    columns, rows = min(len(keys), _COLUMNS), math.ceil(len(keys) / _COLUMNS)
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):
        figure = Figure((5 * columns, 3.6 * rows + 0.25 * len(logs)), layout="constrained")
        lines: dict[int, Any] = {}
        for place, key in enumerate(keys, 1):
            lines |= _panel(figure.add_subplot(rows, columns, place), logs, key)
        order = sorted(lines)
        names = [one_line(logs[number].name) for number in order]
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


def _panel(panel: Any, logs: Sequence[Log], key: str) -> dict[int, Any]:
    """Gives each drawn log's line, by the log's number."""
    panel.set_ylabel(one_line(key))
    panel.grid(alpha=0.3)
    drawn = {number: log for number, log in enumerate(logs) if key in log.curves}
    kinds = sorted({log.axis for log in drawn.values()}, reverse=True)
    axes = {kind: panel.twiny() if place else panel for place, kind in enumerate(kinds)}
    for kind, own in axes.items():
        own.set_xlabel(kind)
    lines = {}
    for number, log in drawn.items():
        curve = log.curves[key]
        style = {"color": f"C{number}", "marker": "." if len(curve) < 50 else ""}
        [lines[number]] = axes[log.axis].plot(list(curve), list(curve.values()), **style)
    return lines
