"""The results as Markdown tables and as a plot."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

NAMES = {
    "trainer": "jaxtrain",
    "bare": "Bare step",
    "eager": "PyTorch eager",
    "compiled": "torch.compile",
    "default": "PyTorch default",
}


def _with_quartiles(figures: Mapping[str, float], digits: int) -> str:
    median, low, high = (f"{figures[name]:,.{digits}f}" for name in ("median", "low", "high"))
    return f"{median} ({low}–{high})"


_ROWS: dict[str, Callable[[Mapping[str, Any]], str]] = {
    "ms a step": lambda side: _with_quartiles(side["step_ms"], int(side["step_ms"]["low"] < 100)),
    "Time over jaxtrain's": lambda side: _with_quartiles(side["time_over_trainer"], 2).replace(
        "1.00 (1.00–1.00)", "1"
    ),
    "Tokens a second": lambda side: f"{side['tokens_per_second']:,.0f}",
    "Share of the ceiling": lambda side: f"{side['share_of_ceiling']:.0%}",
    "Peak MB": lambda side: f"{side['peak_mb']:,.0f}",
    "First step, cold, s": lambda side: (
        f"{side['cold_start_s']:.1f}" if "cold_start_s" in side else ""
    ),
    "First step, cached, s": lambda side: f"{side['start_s']:.1f}",
}


def table(result: Mapping[str, Any]) -> str:
    """One workload, with a column for each side."""
    sides = result["sides"]
    rows = [
        [result["title"], *(NAMES[mode] for mode in sides)],
        ["---"] * (1 + len(sides)),
        *([name, *map(cell, sides.values())] for name, cell in _ROWS.items()),
    ]
    best = result["best_pytorch"]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) + (
        f"\n\n{sides[best]['time_over_trainer']['median']:.2f} times the speed of {NAMES[best]}. "
        f"Loss curves within {result['loss_gap']:.0e}; "
        f"ceiling {result['ceiling_gflops']:,.0f} GFLOP/s.\n"
    )


def plot(results: Mapping[str, Any], machine: str, path: Path) -> None:
    """Tokens a second, a panel for each workload."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(1.2 + 2.5 * len(results), 2.4), layout="constrained")
    panels = figure.subplots(1, len(results), sharey=True, squeeze=False)[0]
    for panel, result in zip(panels, results.values(), strict=True):
        for mode, side in reversed(result["sides"].items()):
            if mode == "bare":
                continue
            rate = {name: result["tokens"] / ms for name, ms in side["step_ms"].items()}
            error = [[rate["median"] - rate["high"]], [rate["low"] - rate["median"]]]
            colour = "#2166ac" if mode == "trainer" else "#b8b8b8"
            panel.barh(NAMES[mode], rate["median"], xerr=error, color=colour)
        panel.set_title(result["title"], fontsize=9)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"Thousand tokens a second (median and quartiles) on {machine}", fontsize=9)
    figure.savefig(path, dpi=110)
