"""One pass over the validation sets, in which every row counts once."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtrain.core.accumulation import map_microbatches
from jaxtrain.core.compile import EvalStep
from jaxtrain.core.loss import RowSums, count_rows
from jaxtrain.core.placement import place_batch, real_rows, without_text
from jaxtrain.core.sharding import use_mesh
from jaxtrain.core.state import TrainState
from jaxtrain.core.states import States, joined
from jaxtrain.errors import ConfigError
from jaxtrain.training import processes
from jaxtrain.training.batch_fn import EVALUATION, BatchFn, batch_key, with_key
from jaxtrain.training.iterables.loader import Loader
from jaxtrain.training.progress_lines import with_progress
from jaxtrain.training.tally import Tally, perplexity


class Metric(Protocol):
    """A figure that is no mean, such as macro-F1 or BLEU. It runs on the host."""

    def reset(self) -> None:
        """Forgets all rows."""

    def update(self, predictions: Any, batch: dict[str, Any]) -> None:
        """Takes `predict_fn`'s result and its batch: every process's rows, with no padding."""

    def compute(self) -> float | Mapping[str, float]:
        """One figure, logged as `val/NAME`, or several, as `val/NAME/KEY`."""


class Evaluator:
    """Evaluates states on several named loaders, or on one whose name is empty."""

    def __init__(
        self,
        step: EvalStep,
        loaders: Mapping[str, Loader],
        mesh: Mesh,
        predict_fn: Callable[[Any, Any], Any] | None,
        metrics: Mapping[str, Metric],
        with_perplexity: bool,
        batch_fn: BatchFn | None = None,
    ) -> None:
        if bool(metrics) != (predict_fn is not None):
            raise ConfigError("predict_fn and metrics go together: pass both, or neither.")
        self.loaders = dict(loaders)
        self.metrics, self._batch_fn = metrics, batch_fn and with_key(batch_fn)
        self._step, self._mesh, self.with_perplexity = step, mesh, with_perplexity

        def predict(state: TrainState, batch: Any) -> Any:
            def microbatch(rows: Any, _: Any) -> Any:
                predictions = predict_fn(state.ema_model, rows) if predict_fn else None
                _check_rows(predictions, count_rows(rows))
                return predictions

            with use_mesh(mesh):
                return map_microbatches(microbatch, batch, step.accumulation)

        self._predict = jax.jit(predict, out_shardings=NamedSharding(mesh, PartitionSpec()))

    def task_names(self) -> list[str]:
        """The names that figures by task are logged under."""
        return [name for group in self.loaders for name in self._names(group)]

    def metric_names(self, states: States, prepare: Callable[[Any], Any]) -> list[str]:
        """The names of the loss's own metrics, on a batch that has been through `prepare`."""
        return self._step.metric_names(joined(states), prepare(next(self._batches())[1]))

    def run(
        self,
        states: States,
        limit: int | None = None,
        interrupted: Callable[[], bool] = lambda: False,
    ) -> dict[str, float] | None:
        """The `val/` figures of the first `limit` batches; None if it was `interrupted`."""
        state, tally, unread = joined(states), Tally(), []

        def read(rows: RowSums, names: list[str]) -> None:
            tally.add(jax.device_get(rows), names)

        for metric in self.metrics.values():
            metric.reset()
        batches = with_progress(itertools.islice(self._batches(), limit), "Batches evaluated")
        for index, (group, batch) in enumerate(batches):
            if interrupted():
                return None
            if self._batch_fn:
                key = functools.partial(batch_key, states, EVALUATION, index)
                batch = self._batch_fn(states, batch, key)
            unread.append((self._step(state, batch, index)["rows"], self._names(group)))
            if self.metrics:
                self._update_metrics(state, batch)
            if len(unread) > 1:  # Reading one batch behind keeps the device busy.
                read(*unread.pop(0))
        read(*unread.pop())

        results = {**tally.means("val"), **tally.weights("val")}
        if self.with_perplexity and "val/loss" in results:
            results["val/perplexity"] = perplexity(results["val/loss"])
        for name, metric in self.metrics.items():
            value = metric.compute()
            if isinstance(value, Mapping):
                results |= {f"val/{name}/{key}": float(part) for key, part in value.items()}
            else:
                results[f"val/{name}"] = float(value)
        return results

    def _batches(self) -> Iterator[tuple[str, dict[str, Any]]]:
        return (
            (group, batch) for group, loader in self.loaders.items() for batch in loader.sweep()
        )

    def _names(self, group: str) -> list[str]:
        tasks = self.loaders[group].task_names
        if not group:
            return tasks
        return [group] if len(tasks) == 1 else [f"{group}/{task}" for task in tasks]

    def _update_metrics(self, state: TrainState, batch: dict[str, Any]) -> None:
        placed = place_batch(without_text(batch), self._mesh, maskable=True)
        predictions = jax.device_get(self._predict(state, placed))
        leaves, structure = jax.tree.flatten(batch)
        parts = [jax.tree.unflatten(structure, part) for part in processes.gather(leaves)]
        whole = jax.tree.map(lambda *x: np.concatenate(x), *parts) if len(parts) > 1 else batch
        real = real_rows(whole)

        def unpadded(values: Any) -> np.ndarray:
            # Each process's rows may have been padded further, to divide by its devices.
            by_process = values.reshape(len(parts), -1, *values.shape[1:])
            return np.concatenate(by_process[:, : len(real) // len(parts)])[real]

        predictions = jax.tree.map(unpadded, predictions)
        whole = jax.tree.map(
            lambda x: np.asarray(x)[real] if np.ndim(x) else x,
            whole,
            is_leaf=lambda x: isinstance(x, list),
        )
        for metric in self.metrics.values():
            metric.update(predictions, whole)


def _check_rows(predictions: Any, rows: int) -> None:
    for values in jax.tree.leaves(predictions):
        if np.shape(values)[:1] != (rows,):
            raise ValueError(
                f"predict_fn gave an array of shape {np.shape(values)} for a batch of {rows} "
                "rows. Each of its results needs one entry per row."
            )
