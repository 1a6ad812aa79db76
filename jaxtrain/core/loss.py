"""Losses and metrics as sums with weights, so that they are divided exactly once."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.tuple_batch import TupleBatch

Batch = Any
"""A pytree of arrays that share their first axis, the rows."""

LossFn = Callable[..., Any]
"""`loss_fn(model, batch, key)`: gives a loss per row, a scalar mean or a `Loss`.

It may also give `loss, metrics`: a dict whose values are means, or have a value per row.
"""

RESERVED = frozenset(
    {"loss", "weight", "grad_norm", "lr", "skipped", "skip_streak", "rows"}
    | {"epoch_loss", "examples", "tokens", "perplexity"}
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
    """What a `loss_fn` returns when its rows differ in weight, or when it has metrics.

    The objective is `sum(total) / sum(weight)` over the whole batch.

    Attributes:
        total: `[rows]`, each row's summed loss.
        weight: `[rows]`, each row's weight, such as its number of target tokens. By default 1;
            a scalar `total` and scalar metrics are then means over the rows.
        metrics: for each name, `[rows]` sums over `weight`, or a `(total, weight)` of its own.
        fused_total: a scalar to differentiate in place of `sum(total)`, for kernels that find
            their gradient in the forward pass. The step cannot mask a scalar, so it must
            itself leave out the rows whose `task_id` is -1.
    """

    total: jax.Array
    weight: jax.Array | None = None
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    fused_total: jax.Array | None = None


class RowSums(NamedTuple):
    """A loss and its metrics before any division: `(total, weight)` by name, each `[rows]`.

    `task_id` is `[rows]` too, or None if the figures cannot be told apart by task.
    """

    sums: dict[str, tuple[jax.Array, jax.Array]]
    task_id: jax.Array | None


def count_rows(batch: Batch) -> int:
    """The length of the first axis, which all of a batch's arrays (scalars aside) must share."""
    lengths = {
        jax.tree_util.keystr(path): np.shape(leaf)[0]
        for path, leaf in jax.tree.leaves_with_path(batch)
        if np.ndim(leaf)
    }
    if len(set(lengths.values())) != 1:
        raise ValueError(
            f"The arrays of a batch must share their first axis, the rows; found {lengths}."
        )
    return next(iter(lengths.values()))


def task_ids(batch: Batch) -> Any:
    """`[rows]`: each row's task, or -1 for padding. None if the batch does not say."""
    if isinstance(batch, TupleBatch):
        return batch.task_id
    return batch.get("task_id") if isinstance(batch, Mapping) else None


def is_scalar(result: Any) -> bool:
    """Whether what a `loss_fn` returned lacks a row axis, so that padding cannot be masked."""
    if _is_pair(result):
        loss, metrics = result
        return is_scalar(loss) or any(map(_is_mean, metrics.values()))
    return np.shape(result.total if isinstance(result, Loss) else result) == ()


def metric_names(result: Any) -> list[str]:
    """The names of the metrics in what a `loss_fn` returned."""
    if _is_pair(result):
        return [*metric_names(result[0]), *result[1]]
    return list(result.metrics) if isinstance(result, Loss) else []


def _is_pair(result: Any) -> bool:
    return isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)


def _is_mean(metric: Any) -> bool:
    return not isinstance(metric, tuple) and not np.ndim(metric)


def _as_loss(result: Any, rows: int) -> Loss:
    """Any form of result as a `Loss`. In `loss, metrics`, every row weighs the same in a metric."""
    if _is_pair(result):
        loss = _as_loss(result[0], rows)
        metrics = dict(loss.metrics)
        for name, metric in result[1].items():
            if name in metrics or isinstance(metric, Mapping):
                raise ValueError(f"The metric {name!r} is given twice, or is a dict of more.")
            values = jnp.broadcast_to(metric, rows) if _is_mean(metric) else metric
            metrics[name] = metric if isinstance(metric, tuple) else (values, jnp.ones(rows))
        return dataclasses.replace(loss, metrics=metrics)
    if not isinstance(result, Loss | jax.Array | np.ndarray | float):
        raise ValueError(
            f"loss_fn returned a {type(result).__name__}. Return one loss per row, a scalar mean "
            "or a jaxtrain.Loss; to report metrics too, `return loss, {name: value}`."
        )
    return result if isinstance(result, Loss) else Loss(jnp.asarray(result))


def to_sums(result: Any, batch: Batch) -> tuple[jax.Array, RowSums]:
    """Turns what a `loss_fn` returned into the scalar to differentiate and its float32 sums.

    Raises:
        ValueError: if the result or one of its metrics has the wrong type or shape.
    """
    rows, tasks = count_rows(batch), task_ids(batch)
    real = jnp.ones(rows, bool) if tasks is None else tasks >= 0
    loss = _as_loss(result, rows)
    has_scalar_total = is_scalar(loss)
    if loss.weight is None:

        def spread(value: Any) -> Any:
            return jnp.broadcast_to(value, rows) if has_scalar_total and _is_mean(value) else value

        metrics = {name: spread(metric) for name, metric in loss.metrics.items()}
        loss = Loss(spread(loss.total), jnp.ones(rows), metrics, loss.fused_total)

    def by_row(name: str, value: Any) -> jax.Array:
        value = jnp.asarray(value, jnp.float32)
        if value.shape == () and has_scalar_total:
            return jnp.where((jnp.arange(rows) == 0) & real.any(), value, 0)
        if value.shape != (rows,):
            raise ValueError(
                f"loss_fn gave {name} of shape {value.shape} for a batch of {rows} rows. It must "
                f"have shape ({rows},): sum or average over the other axes."
            )
        return jnp.where(real, value, 0)

    weight = by_row("a weight", loss.weight)
    sums = {"loss": (by_row("a loss", loss.total), weight)}
    for name, metric in loss.metrics.items():
        if name in RESERVED or name.startswith("lr/"):
            raise ValueError(f"The metric name {name!r} is one of jaxtrain's own. Choose another.")
        what = f"the metric {name!r}"
        if isinstance(metric, tuple):
            if len(metric) != 2:
                raise ValueError(f"As a tuple, {what} must be (total, weight).")
            sums[name] = by_row(what, metric[0]), by_row(f"a weight for {what}", metric[1])
        else:
            sums[name] = by_row(what, metric), weight
    objective = sums["loss"][0].sum() if loss.fused_total is None else loss.fused_total
    if np.shape(objective):
        raise ValueError(
            f"loss_fn gave a fused_total of shape {np.shape(objective)}. It must be a scalar."
        )
    return objective, RowSums(sums, None if is_scalar(result) else tasks)
