"""`ProgressBar`: a live bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import datetime
import logging
import sys
import time
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from jaxtrain.errors import one_line, printable
from jaxtrain.training.callbacks.callback import Logger
from jaxtrain.training.callbacks.view import TrainerView
from jaxtrain.training.tally import perplexity


class ProgressBar(Logger):
    """Shows the run on standard error, with a line for each epoch, evaluation and sample.

    The bar shows the loss of one step back, so that it never waits for the device.
    """

    def __init__(self) -> None:
        self._bar: Progress | None = None
        self._first: tuple[float, int] | None = None
        self._reward: float | None = None
        self._epoch_began = time.monotonic()

    def on_train_begin(self, trainer: TrainerView) -> None:
        self._first, self._epoch_began = None, time.monotonic()
        if trainer.step:
            is_done = trainer.step >= trainer.total_steps
            left = "nothing to train" if is_done else f"going on to {trainer.total_steps}"
            self._notice(trainer, f"The run is at step {trainer.step}: {left}.")
        console = Console(stderr=True)
        if trainer.is_main_process and console.is_terminal:
            text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True))
            self._bar = Progress(
                text,
                BarColumn(bar_width=None),
                console=console,
                transient=True,
                refresh_per_second=2,
                redirect_stdout=False,
            )
            self._bar.add_task("compiling", total=trainer.total_steps, completed=trainer.step)
            self._bar.start()

    def on_train_epoch_begin(self, trainer: TrainerView) -> None:
        self._epoch_began = time.monotonic()

    def on_train_batch_end(self, trainer: TrainerView, metrics: dict[str, Any]) -> None:
        # The clock starts after the first step, which is mostly compilation.
        self._first = self._first or (time.monotonic(), trainer.step)
        if self._bar:
            status = self._status(trainer, trainer.recent_loss)
            self._bar.update(self._bar.task_ids[0], completed=trainer.step, description=status)

    def log(self, trainer: TrainerView, values: Mapping[str, float]) -> None:
        self._reward = values.get("train/reward", self._reward)
        if ("train/loss" in values or "perf/step_ms" in values) and not self._bar:
            self._print(trainer, self._status(trainer, values.get("train/loss")))
        if "train/epoch_loss" in values:
            loss, took = (
                _loss(trainer, values["train/epoch_loss"]),
                time.monotonic() - self._epoch_began,
            )
            self._print(trainer, f"epoch {trainer.epoch + 1} done  mean {loss}  in {took:.1f} s")
        if "val/loss" in values or "val/tokens" in values:
            figures = {k: v for k, v in values.items() if not k.startswith("val/tokens")}
            if sum(key.startswith("val/tokens/") for key in values) == 1:  # The one task is all.
                figures = {key: value for key, value in figures.items() if key.count("/") == 1}
            shown = "  ".join(f"{one_line(key)} {value:.5g}" for key, value in figures.items())
            self._print(trainer, f"step {trainer.step}  {shown}")

    def log_text(self, trainer: TrainerView, tag: str, text: str) -> None:
        if tag == "samples/0":
            self._print(trainer, f"--- sample at step {trainer.step} ---\n{text}\n---")

    def on_train_end(self, trainer: TrainerView) -> None:
        if self._bar:
            self._bar.stop()
        self._bar = None
        if trainer.stop_reason is not None:
            self._notice(
                trainer, f"Stopped at step {trainer.step}: {one_line(trainer.stop_reason)}."
            )

    def _notice(self, trainer: TrainerView, text: str) -> None:
        """For what the trainer logs too, which Python shows only if it is asked to."""
        if not logging.getLogger("jaxtrain").isEnabledFor(logging.INFO):
            self._print(trainer, text)

    def _status(self, trainer: TrainerView, loss: float | None) -> str:
        epochs = -(-trainer.total_steps // trainer.steps_per_epoch)
        parts = [
            f"epoch {trainer.epoch + 1}/{epochs}",
            f"step {trainer.step}/{trainer.total_steps}",
        ]
        if loss is not None:
            parts.append(_loss(trainer, loss))
        if self._reward is not None:
            parts.append(f"reward {self._reward:.4g}")
        if self._first and trainer.step > self._first[1]:
            seconds = (time.monotonic() - self._first[0]) / (trainer.step - self._first[1])
            left = datetime.timedelta(seconds=round(seconds * (trainer.total_steps - trainer.step)))
            parts += [f"{1000 * seconds:.0f} ms/step", f"{left} left"]
        return "  ".join(parts)

    def _print(self, trainer: TrainerView, text: str) -> None:
        if self._bar:
            self._bar.console.out(printable(text), highlight=False)
        elif trainer.is_main_process and sys.stderr:
            print(printable(text), file=sys.stderr, flush=True)


def _loss(trainer: TrainerView, loss: float) -> str:
    return f"loss {loss:.4f}" + (f"  ppl {perplexity(loss):.5g}" if trainer.perplexity else "")
