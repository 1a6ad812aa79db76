"""Adds up losses and metrics by task on the host, in float64, and divides once."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxtrain.core.loss import RowSums


@dataclasses.dataclass
class Tally:
    """For each name, `[total, weight]` by task, and under "" for rows of any task."""

    sums: dict[str, dict[str, list[float]]] = dataclasses.field(default_factory=dict)

    def add(self, rows: RowSums, task_names: Sequence[str]) -> None:
        """Adds host arrays: `[rows]` of one batch, or `[batches, rows]` of several.

        Batches are added one after another, so how they are grouped never changes the rounding.
        """
        groups: dict[str, np.ndarray | bool] = {"": True}
        if rows.task_id is not None:
            present = [i for i in np.unique(rows.task_id).tolist() if i != -1]
            groups |= {task_names[i]: rows.task_id == i for i in present}
        for name, pair in rows.sums.items():
            both, own = np.array(pair, np.float64), self.sums.setdefault(name, {})
            for task, chosen in groups.items():
                by_batch = np.where(chosen, both, 0).sum(-1)
                running = np.column_stack([own.get(task, (0.0, 0.0)), by_batch]).cumsum(1)
                own[task] = running[:, -1].tolist()

    @property
    def weight(self) -> float:
        """The summed weight of the loss. A `step_fn` may have none; all its metrics weigh alike."""
        if not self.sums:
            return 0.0
        return self.sums.get("loss", next(iter(self.sums.values())))[""][1]

    def means(self, prefix: str) -> dict[str, float]:
        """`PREFIX/NAME` and `PREFIX/NAME/TASK`, for all that has any weight."""
        return {
            _key(prefix, name, task): total / weight
            for name in sorted(self.sums, key=lambda name: (name != "loss", name))
            for task, (total, weight) in sorted(self.sums[name].items())
            if weight
        }

    def weights(self, prefix: str) -> dict[str, float]:
        """The loss's weights, as `PREFIX/tokens` and `PREFIX/tokens/TASK`."""
        by_task = sorted(self.sums.get("loss", {}).items())
        return {_key(prefix, "tokens", task): _plain(weight) for task, (_, weight) in by_task}


def _key(prefix: str, name: str, task: str) -> str:
    return f"{prefix}/{name}/{task}" if task else f"{prefix}/{name}"


def _plain(count: float) -> float:
    return int(count) if count.is_integer() else count


def perplexity(loss: float) -> float:
    """`exp(loss)`, which is infinite rather than an error for a huge loss."""
    with np.errstate(over="ignore"):
        return float(np.exp(loss))
