"""Finds the runs that differ only in their seed, and sums their figures up."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from jaxtrain.tools.compare.logs import Log

# The seed, where a run writes, and what it takes from its machine.
_NO_PART_OF_THE_EXPERIMENT = ("seed", "run_dir", "samples.dir", "cpu.devices")


def group_by_seed(logs: Sequence[Log]) -> list[list[int]]:
    """The logs' numbers, in groups that differ only in `seed`. Any other log is a group alone.

    A seed counts once in a group, as a repeated run would make the deviation seem smaller.
    """
    groups: list[list[int]] = []
    for number, log in enumerate(logs):
        for group in groups:
            if all(_is_another_seed(log, logs[member]) for member in group):
                group.append(number)
                break
        else:
            groups.append([number])
    return groups


def _is_another_seed(log: Log, other: Log) -> bool:
    if log.config is None or other.config is None or log.results_file != other.results_file:
        return False
    keys = {*log.config, *other.config}
    differing = {key for key in keys if log.config.get(key) != other.config.get(key)}
    return "seed" in differing and differing.issubset(_NO_PART_OF_THE_EXPERIMENT)


def group_name(logs: Sequence[Log]) -> str:
    """Such as `runs/seed{0,1,2}/test.json`, as a shell would spell the names."""
    names = [log.name for log in logs]
    if len(names) == 1:
        return names[0]
    start = _shared_start(names)
    end = _shared_start([name.removeprefix(start)[::-1] for name in names])[::-1]
    middles = ",".join(name.removeprefix(start).removesuffix(end) for name in names)
    return start + "{" + middles + "}" + end


def _shared_start(names: Sequence[str]) -> str:
    """It stops short of a number, so that seeds 10 and 11 stay whole."""
    shared = itertools.takewhile(lambda x: len(set(x)) == 1, zip(*names, strict=False))
    return "".join(letters[0] for letters in shared).rstrip("0123456789")


def summary(values: Sequence[float | None]) -> dict[str, Any]:
    """The `mean`, the sample deviation `std`, and the `count` of `values`.

    None is a value that was not finite. Then there is no mean: that of the others would flatter.
    """
    finite = [value for value in values if value is not None]
    is_whole = len(finite) == len(values)
    return {
        "mean": statistics.mean(finite) if is_whole else None,
        "std": statistics.stdev(finite) if is_whole and len(finite) > 1 else None,
        "count": len(values),
        "not_finite": len(values) - len(finite),
    }
