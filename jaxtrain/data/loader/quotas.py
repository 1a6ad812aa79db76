"""From task weights to each task's exact number of rows in any run of batches.

Stored runs resume through these functions, so their results must never change. Shares are exact
fractions: floating-point powers and sums may differ between machines.
"""

import bisect
import decimal
import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from jaxtrain.errors import ConfigError, did_you_mean

Weights = Mapping[str, float | Mapping[int, float]]
Schedule = list[tuple[int, float]]  # (first step, weight), in order, from step 0

MAX_TEMPERATURE = 100


def read_schedules(names: Sequence[str], weights: Weights | None) -> list[Schedule]:
    """One checked schedule for each task. A task that `weights` leaves out weighs 1."""
    weights = {} if weights is None else weights
    if not isinstance(weights, Mapping):
        raise ConfigError(f"weights must map task names to weights, but it is {weights!r}.")
    for name in weights.keys() - set(names):
        raise ConfigError(
            f"weights names {name!r}, but the tasks are {list(names)}."
            + did_you_mean(str(name), names)
        )
    return [_read_schedule(name, weights.get(name, 1)) for name in names]


def _read_schedule(name: str, given: Any) -> Schedule:
    schedule = {}
    for step, weight in (given if isinstance(given, Mapping) else {0: given}).items():
        # JSON turns the steps of a schedule into strings.
        if not str(step).isdecimal() or int(step) in schedule:
            raise ConfigError(
                f"weights: the schedule of task {name!r} has the step {step!r}. "
                "Use whole numbers from 0, each once."
            )
        if not _is_number(weight) or not 0 <= weight < 1e300:
            raise ConfigError(
                f"weights: task {name!r} has the weight {weight!r}. Use a finite number, 0 or more."
            )
        schedule[int(step)] = float(weight)
    if 0 not in schedule:
        raise ConfigError(f"weights: the schedule of task {name!r} needs a weight for step 0.")
    return sorted(schedule.items())


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


class Mixture:
    """The tasks' shares over time: weight times `size ** temperature`, over the sum of those.

    `starts[i]` is the first step of a stretch in which the shares are `shares[i]`.
    """

    def __init__(
        self, sizes: Sequence[int], schedules: Sequence[Schedule], temperature: float | None
    ) -> None:
        if temperature is not None and not (
            _is_number(temperature) and abs(temperature) <= MAX_TEMPERATURE
        ):
            raise ConfigError(
                f"temperature is {temperature!r}. Use a number within ±{MAX_TEMPERATURE}: "
                "0 weighs tasks equally, and 1 by their size."
            )
        power = decimal.Context(prec=20, rounding=decimal.ROUND_HALF_EVEN).power
        exponent = decimal.Decimal(repr(float(temperature or 0)))
        scales = [Fraction(power(size, exponent)) for size in sizes]
        changes = [dict(schedule) for schedule in schedules]
        self.starts = sorted({step for change in changes for step in change})
        self.shares: list[list[Fraction]] = []
        weights = [Fraction(0)] * len(sizes)
        for step in self.starts:
            for task, change in enumerate(changes):
                if step in change:
                    # Through its decimal form, so that 0.1 and 0.3 mix exactly as 1 and 3 do.
                    weights[task] = Fraction(repr(change[step])) * scales[task]
            if not (total := sum(weights)):
                raise ConfigError(f"weights: every task weighs 0 at step {step}. Raise one.")
            self.shares.append([weight / total for weight in weights])

    def at(self, step: int) -> list[Fraction]:
        """Each task's share of the batch of `step`."""
        return self.shares[bisect.bisect_right(self.starts, step) - 1]


class Quotas:
    """Deals batches of `rows` rows to tasks. `shares[i]` holds from batch number `starts[i]` on.

    In every batch a task gets its share, rounded down or up. With constant shares its running
    total is off by at most `ceil(log2(tasks)) / 2` rows, however long the run.
    """

    def __init__(
        self, rows: int, starts: Sequence[int], shares: Sequence[Sequence[Fraction]]
    ) -> None:
        self._starts = starts
        self._edges = []
        for stretch in shares:
            unit = math.lcm(*(share.denominator for share in stretch))
            parts = (int(share * unit) * rows for share in stretch)
            self._edges.append((unit, [0, *itertools.accumulate(parts)]))
        # A stretch counts as if its shares had held from batch 0, less an offset. So a schedule
        # that restates the present shares changes nothing.
        self._offsets = [[0] * len(shares[0])]
        for i, start in enumerate(starts[1:]):
            before, after = self._totals(i, start), _deal(*self._edges[i + 1], start)
            self._offsets.append([a - b for a, b in zip(before, after, strict=True)])

    def totals(self, batches: int) -> list[int]:
        """Each task's rows in the first `batches` batches."""
        return self._totals(bisect.bisect_right(self._starts, batches) - 1, batches)

    def _totals(self, stretch: int, batches: int) -> list[int]:
        dealt = _deal(*self._edges[stretch], batches)
        return [a + b for a, b in zip(dealt, self._offsets[stretch], strict=True)]


def _deal(unit: int, edges: Sequence[int], batches: int) -> list[int]:
    """Rows after `batches` batches, if task i is due `(edges[i+1] - edges[i]) / unit` in each.

    A group of tasks gets its due rounded up in `ups` of the batches and rounded down in the rest.
    Halving the group hands those on so that the same is true of both halves, down to single tasks.
    """

    def split(low: int, high: int, ups: int) -> list[int]:
        if high - low == 1:
            return [(edges[high] - edges[low]) // unit * batches + ups]
        middle = (low + high) // 2
        a, b = (edges[middle] - edges[low]) % unit, (edges[high] - edges[middle]) % unit
        if a + b < unit:  # When the group rounds up, one half does.
            left = _portion(ups, a, a + b)
            right = ups - left
        else:  # When the group rounds down, one half does.
            left = batches - _portion(batches - ups, unit - a, 2 * unit - a - b)
            right = batches + ups - left
        return split(low, middle, left) + split(middle, high, right)

    return split(0, len(edges) - 1, 0)


def _portion(count: int, part: int, whole: int) -> int:
    """`count * part / whole`, rounded half up."""
    return (2 * count * part + whole) // (2 * whole) if part else 0
