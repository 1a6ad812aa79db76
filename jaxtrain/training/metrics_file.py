"""Reads a run's `metrics.jsonl`, which may be growing. Imports no JAX."""

import contextlib
import json
import logging
import math
from pathlib import Path

logger = logging.getLogger(__name__)

Curves = dict[str, dict[float, float]]
"""Each key's values by step. A value that was not finite is NaN."""


def read_curves(run_dir: Path) -> Curves:
    """All that a run has logged. A last line that is still being written is passed over."""
    curves: Curves = {}
    file, damaged = run_dir / "metrics.jsonl", 0
    with contextlib.suppress(FileNotFoundError), file.open("rb") as lines:
        for line in lines:
            try:
                values = json.loads(line)
                step = int(values.pop("step"))
                for key, value in values.items():
                    curves.setdefault(key, {})[step] = math.nan if value is None else float(value)
            except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
                damaged += line.endswith(b"\n")
    if damaged:
        logger.warning("%s has %d damaged line(s), which are left out.", file, damaged)
    return curves
