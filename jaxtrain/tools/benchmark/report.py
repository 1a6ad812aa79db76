"""The results as Markdown tables and as a plot."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxtrain.errors import one_line

NAMES = {
    "trainer": "jaxtrain",
    "bare": "Bare step",
    "baseline": "Other checkout",
    "eager": "PyTorch eager",
    "compiled": "torch.compile",
    "default": "PyTorch default",
}


def _with_quartiles(figures: Mapping[str, float], digits: int) -> str:
    median, low, high = (f"{figures[name]:,.{digits}f}" for name in ("median", "low", "high"))
    return f"{median} ({low}–{high})"


_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "step_ms": ("ms a step", lambda ms: _with_quartiles(ms, int(ms["low"] < 100))),
    "time_over_trainer": (
        "Time over jaxtrain's",
        lambda ratio: _with_quartiles(ratio, 2).replace("1.00 (1.00–1.00)", "1"),
    ),
    "tokens_per_second": ("Tokens a second", "{:,.0f}".format),
    "targets_per_second": ("Scored targets a second", "{:,.1f}".format),
    "share_of_ceiling": ("Share of the ceiling", "{:.0%}".format),
    "mfu": ("MFU", "{:.0%}".format),
    "peak_mb": ("Peak MB", "{:,.0f}".format),
    "cold_start_s": ("First step, cold, s", "{:.1f}".format),
    "start_s": ("First step, cached, s", "{:.1f}".format),
}


def table(result: Mapping[str, Any]) -> str:
    """One workload, with a column for each side."""
    sides, title = result["sides"], one_line(result["title"]).replace("|", "\\|")
    rows = [[title, *(NAMES[mode] for mode in sides)]]
    for key, (label, show) in _ROWS.items():
        cells = [show(side[key]) if key in side else "" for side in sides.values()]
        if any(cells):
            rows.append([label, *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = [f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows]
    lines += [
        "",
        f"{result['speed_over_pytorch']:.2f} times the speed of {NAMES[result['best_pytorch']]}, "
        f"on {result['machine']}. PyTorch's model: {result['library']}.",
        f"Loss curves within {result['loss_gap']:.0e}; "
        f"ceiling {result['ceiling_gflops']:,.0f} GFLOP/s.",
        *(f"{NAMES[mode]} failed, and is left out." for mode in result["failed_sides"]),
    ]
    return "\n".join(lines) + "\n"


def plot(results: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Tokens a second, a panel for each workload."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(6, 1.2 + 2.5 * len(results)), 2.4), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for panel, result in zip(panels, results, strict=True):
        for mode, side in reversed(result["sides"].items()):
            if mode == "bare":
                continue
            rate = {name: result["tokens"] / ms for name, ms in side["step_ms"].items()}
            error = [[rate["median"] - rate["high"]], [rate["low"] - rate["median"]]]
            colour = "#2166ac" if mode == "trainer" else "#b8b8b8"
            panel.barh(NAMES[mode], rate["median"], xerr=error, color=colour)
        panel.set_title(one_line(result["title"]), fontsize=9, parse_math=False)
        panel.spines[["top", "right"]].set_visible(False)
    label = f"Thousand tokens a second (median and quartiles)\non {results[0]['machine']}"
    figure.supxlabel(label, fontsize=9)
    figure.savefig(path, dpi=110)
