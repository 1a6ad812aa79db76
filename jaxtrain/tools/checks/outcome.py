"""What a check finds."""

import dataclasses
import math
from typing import Any, Literal

import numpy as np

Status = Literal["ok", "failed", "skipped"]


@dataclasses.dataclass(frozen=True)
class Outcome:
    """One check's verdict.

    Attributes:
        summary: what was measured and the limit that it was held to, in a line or a few.
        figures: the same as numbers, for `--json`.
    """

    status: Status
    summary: str
    figures: dict[str, Any] = dataclasses.field(default_factory=dict)


def verdict(is_right: bool, summary: str, **figures: Any) -> Outcome:
    """The outcome of a check that ran to its end."""
    return Outcome("ok" if is_right else "failed", summary, figures)


def relative_error(found: Any, expected: Any) -> float:
    """The norm of the difference over that of `expected`. A NaN gives infinity, so `max` works."""
    found, expected = np.asarray(found, np.float64), np.asarray(expected, np.float64)
    error = float(np.linalg.norm(found - expected) / max(float(np.linalg.norm(expected)), 1e-30))
    return error if math.isfinite(error) else math.inf
