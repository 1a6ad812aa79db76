"""Where a stored run stands, for `jaxtrain inspect RUN`. It only reads: the run may be live."""

import math
from pathlib import Path
from typing import Any

from jaxtrain.errors import one_line
from jaxtrain.training.checkpoints import store
from jaxtrain.training.checkpoints.checkpoint import read_info
from jaxtrain.training.checkpoints.layout import saved_steps
from jaxtrain.training.metrics_file import read_curves

_SHOWN_STEPS = 20


def run_report(run_dir: Path) -> tuple[dict[str, Any], list[str]]:
    """The checkpoints and the latest figures: ready for JSON, and as lines."""
    steps = saved_steps(run_dir)
    info = store.read(run_dir, "latest", read_info) if steps else {}
    report: dict[str, Any] = {
        "run_dir": str(run_dir),
        "step": info.get("step", 0),
        "checkpoints": steps,
        "best": next(iter(info.get("best", ())), None),
        "last": _last_figures(run_dir),
    }
    shown = ", ".join(map(str, steps[-_SHOWN_STEPS:])) or "none"
    earlier = (
        f"{len(steps) - _SHOWN_STEPS} earlier ones, then " if len(steps) > _SHOWN_STEPS else ""
    )
    lines = [f"{run_dir} is saved at step {report['step']:,}", f"  checkpoints: {earlier}{shown}"]
    if report["best"] is not None:
        lines.append(f"  best: {report['best']}")
    for key, last in report["last"].items():
        value = "not finite" if last["value"] is None else f"{last['value']:.6g}"
        lines.append(f"  {one_line(key)}: {value} at step {last['step']:,}")
    return report, lines


def _last_figures(run_dir: Path) -> dict[str, dict[str, Any]]:
    """Each key's latest value and its step."""
    latest = {key: max(curve.items()) for key, curve in sorted(read_curves(run_dir).items())}
    return {
        key: {"step": step, "value": value if math.isfinite(value) else None}
        for key, (step, value) in latest.items()
    }
