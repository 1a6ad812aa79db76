"""A step's metrics as one array, so that the host fetches them in one transfer."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.core.loss import RowSums
from jaxtrain.core.optimizers import is_rate

_SCALARS = ("loss", "skipped", "skip_streak", "grad_norm")


class TableLayout(NamedTuple):
    """What a table's lines hold: `scalars`, a total and a weight for each of `sums`, task ids."""

    scalars: tuple[str, ...]
    sums: tuple[str, ...]
    has_tasks: bool

    def read_scalars(self, table: np.ndarray) -> dict[str, float]:
        """The scalars of one step's table."""
        return dict(zip(self.scalars, table[: len(self.scalars), 0].tolist(), strict=True))

    def read_rows(self, tables: np.ndarray) -> RowSums:
        """The `[steps, rows]` sums of `[steps, lines, rows]` tables."""
        lines = iter(tables.swapaxes(0, 1)[len(self.scalars) :])
        sums = {name: (next(lines), next(lines)) for name in self.sums}
        return RowSums(sums, next(lines).astype(np.int64) if self.has_tasks else None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """A `[lines, rows]` table. Scalars repeat along it, so that it stays split as the rows are."""

    table: jax.Array
    layout: TableLayout = dataclasses.field(metadata={"static": True})


@jax.jit
def pack(metrics: dict[str, Any]) -> Packed:
    """The metrics of a training step that has `per_row` set."""
    sums, task_id = metrics["rows"]
    scalars = tuple(name for name in metrics if name in _SCALARS or is_rate(name))
    lines = [metrics[name] for name in scalars]
    lines += [line for pair in sums.values() for line in pair]
    if task_id is not None:
        lines.append(task_id)
    # Flags, streaks and task ids are small whole numbers, which a float holds exactly.
    table = jnp.stack(jnp.broadcast_arrays(*lines), dtype=float)
    return Packed(table, TableLayout(scalars, tuple(sums), task_id is not None))
