"""The usual set of callbacks."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxtrain.training.callbacks.callback import Callback
from jaxtrain.training.callbacks.model_checkpoint import ModelCheckpoint
from jaxtrain.training.callbacks.monitor import EarlyStopping
from jaxtrain.training.callbacks.samples import SampleGenerator
from jaxtrain.training.loggers.jsonl import JSONLLogger
from jaxtrain.training.loggers.progress_bar import ProgressBar
from jaxtrain.training.loggers.tensorboard import TensorBoardLogger


def default_callbacks(
    *,
    checkpoint: Mapping[str, Any] | None = None,
    early_stopping: Mapping[str, Any] | None = None,
    samples: Mapping[str, Any] | None = None,
    tensorboard: bool = True,
    progress_bar: bool = True,
) -> list[Callback]:
    """The set that the command line uses. It needs a trainer with a `run_dir`.

    Args:
        checkpoint: arguments of `ModelCheckpoint`.
        early_stopping: arguments of `EarlyStopping`; None leaves it out.
        samples: arguments of `SampleGenerator`; None leaves it out.
    """
    callbacks: list[Callback] = [JSONLLogger()]
    if tensorboard:
        callbacks.append(TensorBoardLogger())
    if progress_bar:
        callbacks.append(ProgressBar())
    callbacks.append(ModelCheckpoint(**(checkpoint or {})))
    if early_stopping is not None:
        callbacks.append(EarlyStopping(**early_stopping))
    if samples is not None:
        callbacks.append(SampleGenerator(**samples))
    return callbacks


def with_essentials(
    callbacks: Callback | Iterable[Callback] | None, has_run_dir: bool
) -> list[Callback]:
    """The user's callbacks, with those that every run folder needs."""
    if callbacks is None:
        return default_callbacks() if has_run_dir else [ProgressBar()]
    chosen: list[Callback] = [callbacks] if isinstance(callbacks, Callback) else list(callbacks)
    if has_run_dir and not any(isinstance(callback, JSONLLogger) for callback in chosen):
        chosen.insert(0, JSONLLogger())
    if has_run_dir and not any(isinstance(callback, ModelCheckpoint) for callback in chosen):
        chosen.append(ModelCheckpoint())
    return chosen
