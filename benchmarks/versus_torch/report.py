"""The results as Markdown tables and as a plot."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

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


def table(result: Mapping[str, Any], machine: str) -> str:
    """One workload, with a column for each side."""
    sides = result["sides"]
    rows = [[result["title"], *(NAMES[mode] for mode in sides)], ["---"] * (1 + len(sides))]
    for key, (label, show) in _ROWS.items():
        cells = [show(side[key]) if key in side else "" for side in sides.values()]
        if any(cells):
            rows.append([label, *cells])
    library = "" if result["library"] == "PyTorch" else f" ({result['library']})"
    return "\n".join(f"| {' | '.join(row)} |" for row in rows) + (
        f"\n\n{result['speed_over_pytorch']:.2f} times the speed of "
        f"{NAMES[result['best_pytorch']]}{library}, on {machine}. "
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
