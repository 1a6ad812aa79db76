"""Tokens a second under the real trainer, and their share of the devices' peak."""

import time
from collections.abc import Mapping

import numpy as np

from jaxtrain.config.sources import resolve
from jaxtrain.core.compile import create_sharded
from jaxtrain.core.sharding import make_mesh
from jaxtrain.recipes import assembly
from jaxtrain.tools.checks.outcome import Outcome, verdict
from jaxtrain.tools.checks.workload import Sizes
from jaxtrain.training.callbacks.callback import Logger
from jaxtrain.training.callbacks.diagnostics import ThroughputMonitor
from jaxtrain.training.callbacks.view import TrainerView
from jaxtrain.training.trainer import Trainer

_WINDOW = 10
_MOST_STEPS = 1000


class _Windows(Logger):
    """Keeps the figures of each logged window, and stops `seconds` after the first has ended."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._end = seconds, 0.0
        self.by_step: dict[int, dict[str, float]] = {}

    def log(self, trainer: TrainerView, values: Mapping[str, float]) -> None:
        self.by_step.setdefault(trainer.step, {}).update(values)
        if len(self.by_step) == 1:
            self._end = time.perf_counter() + self._seconds
        elif time.perf_counter() >= self._end:
            trainer.stop("the time is up")


def check_speed(sizes: Sizes) -> Outcome:
    """Trains with default settings. No speed is too low, but the loss must fall."""
    workload, mesh = sizes.large, make_mesh()
    rows = workload.rows * mesh.size
    optimizer = {"lr": 3e-4, "schedule": "constant", "warmup_steps": _WINDOW}
    config = resolve({"data": {"batch_size": rows}, "optimizer": optimizer})
    config = assembly.with_schedule_lengths(config, _MOST_STEPS)
    recipe = workload.recipe(rows * _WINDOW)
    windows, dtype = _Windows(sizes.seconds), assembly.compute_dtype(config)
    trainer = Trainer(
        create_sharded(lambda: assembly.initial_state(config, recipe), mesh),
        recipe.loss_fn,
        assembly.train_loader(config, recipe),
        callbacks=[ThroughputMonitor(), windows],
        compute_dtype=dtype,
        log_every=_WINDOW,
    )
    trainer.fit(steps=_MOST_STEPS)

    first, *timed = windows.by_step.values()  # The first holds the compilation.
    middle = sorted(timed, key=lambda window: window["perf/tokens_per_second"])[len(timed) // 2]
    speed, tflops = middle["perf/tokens_per_second"], middle["perf/tflops"]
    share, parameters = middle.get("perf/mfu"), trainer.state.sizes()["trained"]
    before, after = first["train/loss"], timed[-1]["train/loss"]
    peak = "this device's peak is unknown" if share is None else f"{share:.0%} of peak"
    lines = [
        f"{speed:,.0f} tokens a second, {tflops:.3g} TFLOP/s; {peak}",
        f"{parameters / 1e6:.1f}M parameters in {np.dtype(dtype or 'float32').name} on {rows} x "
        f"{workload.shape.max_len:,} tokens; loss {before:.2f} to {after:.2f} in {trainer.step} "
        "steps (must fall)",
    ]
    return verdict(
        after < before,
        "\n".join(lines),
        tokens_per_second=speed,
        tflops=tflops,
        share_of_peak=share,
        parameters=parameters,
        tokens_per_step=rows * workload.shape.max_len,
        first_loss=before,
        last_loss=after,
    )
