"""jaxtrain's side is the real `jaxtrain train`, with one more callback."""

import itertools
import json
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import jax

from jaxtrain import Callback, Trainer
from jaxtrain.core.compile import TrainStep
from jaxtrain.core.placement import place_batch
from jaxtrain.tools.benchmark import turns
from jaxtrain.tools.benchmark.workload import OWN_WEIGHTS


class Turns(Callback):
    """Holds the trainer up between turns.

    Args:
        mode: `check` first writes the job to `folder`, answers before any step, and then trains
            with nothing random. `bare` leaves the loop at its start, and calls the compiled step
            itself. In any other mode the real loop runs.
    """

    def __init__(self, mode: str, folder: str) -> None:
        self._mode, self._folder = mode, Path(folder)
        self._loss: Any = math.nan

    def on_train_begin(self, trainer: Trainer) -> None:
        if (self._folder / OWN_WEIGHTS).exists():
            trainer.load_model(self._folder / OWN_WEIGHTS)
        self._server = turns.serve(lambda: float(self._loss), _device_peak, self._product)
        if self._mode == "check":
            self._check(trainer)
        if self._mode == "bare":
            self._bare(trainer)

    def on_train_batch_end(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        self._loss = metrics["loss"]
        next(self._server)

    def _check(self, trainer: Trainer) -> None:
        # Not at the top: the timed sides should not pay for it, and may be another checkout's.
        from jaxtrain.tools.benchmark import denoising, job

        batches = job.export(trainer, self._folder)
        next(self._server)
        if "noisy" in batches[0]:
            self._run_steps(denoising.check_step(trainer), trainer.state, batches)

    def _bare(self, trainer: Trainer) -> None:
        assert isinstance(trainer.train_step, TrainStep)
        rows = map(trainer.loader.batch, range(trainer.total_steps))
        batches = [place_batch(batch, trainer.mesh, maskable=True) for batch in rows]
        step = trainer.train_step.trace(trainer.state, batches[0]).lower().compile()
        self._run_steps(step, trainer.state, itertools.cycle(batches))

    def _run_steps(self, step: Callable[..., Any], state: Any, batches: Iterable[Any]) -> None:
        for batch in batches:
            state, metrics = step(state, batch)
            self._loss = metrics["loss"]
            next(self._server)

    def _product(self) -> Callable[[], Any]:
        from jaxtrain.core import target  # Another checkout may lack it, and is never asked.

        dtype = "bfloat16" if target.current().has_bfloat16 else "float32"
        size = json.loads((self._folder / "job.json").read_text())["product_size"]
        x = jax.random.normal(jax.random.key(0), (size, size), dtype)
        return lambda: (x @ x).block_until_ready()


def _device_peak() -> float | None:
    return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
