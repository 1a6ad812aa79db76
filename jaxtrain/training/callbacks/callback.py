"""`Callback` with its 25 hooks, in firing order, and `Logger`."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

Trainer: TypeAlias = Any
"""Hooks get a `jaxtrain.Trainer`. An override may say so, or name just the part that it uses."""


class Callback:
    """Override the hooks that you need. Each runs on the host, on every process.

    Attributes:
        callback_name: the key of its saved state. By default the class's name; a second callback
            of one class gets `Name#2`.
        logs: the keys that it logs, so that other callbacks may monitor them.
    """

    callback_name: str = ""
    logs: Sequence[str] = ()

    def on_setup_parallel_model(self, trainer: Trainer) -> None:
        """Before the state is placed on the devices."""

    def on_after_trainer_initialized(self, trainer: Trainer) -> None:
        """At the end of the trainer's constructor."""

    def on_load_model(self, trainer: Trainer) -> None:
        """After weights were loaded, alone or on a resume."""

    def on_load_checkpoint(self, trainer: Trainer, state: Any) -> None:
        """On a resume, with what `on_save_checkpoint` returned."""

    def on_sanity_check_begin(self, trainer: Trainer) -> None:
        """Before a new run tries a few validation batches."""

    def on_sanity_check_end(self, trainer: Trainer, results: dict[str, float]) -> None:
        """After that trial. Its results are not logged."""

    def on_train_begin(self, trainer: Trainer) -> None:
        """Before the first step of each `fit`, resumed or not."""

    def on_train_epoch_begin(self, trainer: Trainer) -> None:
        """Before an epoch's first step. A resume in the middle of the epoch does not repeat it."""

    def on_fetch_data_begin(self, trainer: Trainer) -> None:
        """Before the loader is asked for a batch."""

    def on_fetch_data_end(self, trainer: Trainer) -> None:
        """`trainer.batch` and `trainer.indices` are the new batch's."""

    def on_train_batch_begin(self, trainer: Trainer, batch: dict[str, Any]) -> None:
        """Before the step. Changes to `batch` or `trainer.batch` are trained on."""

    def on_before_backward(self, trainer: Trainer) -> None:
        """Before the loss and its gradients are computed, which is one call."""

    def on_after_backward(self, trainer: Trainer) -> None:
        """`trainer.grads` and this step's `trainer.metrics` exist."""

    def on_before_optimizers_step(self, trainer: Trainer) -> None:
        """The last moment to replace `trainer.grads`. They are not yet clipped."""

    def on_after_optimizers_step(self, trainer: Trainer) -> None:
        """`trainer.state` and `trainer.step` have advanced."""

    def on_before_zero_grad(self, trainer: Trainer) -> None:
        """The last moment to read `trainer.grads`."""

    def on_after_zero_grad(self, trainer: Trainer) -> None:
        """`trainer.grads` is released."""

    def on_train_batch_end(self, trainer: Trainer, metrics: dict[str, Any]) -> None:
        """After the step's launch. `float(metrics["loss"])` waits for the device."""

    def on_evaluate_begin(self, trainer: Trainer) -> None:
        """Before an evaluation. One that a signal cuts short begins again on resume."""

    def on_evaluate_end(self, trainer: Trainer, results: dict[str, float]) -> None:
        """After it. Keys added to `results` are logged with the rest."""

    def on_train_epoch_end(self, trainer: Trainer) -> None:
        """After a whole epoch, whose means are in `trainer.epoch_metrics`."""

    def on_exception(self, trainer: Trainer, exception: BaseException) -> None:
        """When an error or a signal ends `fit`."""

    def on_train_end(self, trainer: Trainer) -> None:
        """Always, once `on_train_begin` has fired, and after the last save is on the disk."""

    def on_save_checkpoint(self, trainer: Trainer) -> Any:
        """Returns what to remember: numbers, text, arrays, and containers of them."""

    def on_save_model(self, trainer: Trainer) -> None:
        """Just before weights are saved, alone or in a checkpoint."""


HOOKS = tuple(name for name in vars(Callback) if name.startswith("on_"))
GRADIENT_HOOKS = HOOKS[HOOKS.index("on_before_backward") : HOOKS.index("on_train_batch_end")]


class Logger(Callback):
    """A callback that also gets whatever is logged, by the trainer or by other callbacks."""

    def log(self, trainer: Trainer, values: Mapping[str, float]) -> None:
        """Numbers that belong to `trainer.step`."""

    def log_text(self, trainer: Trainer, tag: str, text: str) -> None:
        """Plain text, such as a sample."""

    def log_image(self, trainer: Trainer, tag: str, image: np.ndarray) -> None:
        """A uint8 `[height, width, channels]` image."""
