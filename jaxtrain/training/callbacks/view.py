"""`TrainerView`: the part of the trainer that the built-in callbacks use."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from jax.sharding import Mesh

from jaxtrain.core.custom_step import StepFn
from jaxtrain.core.states import States
from jaxtrain.training.callbacks.handler import CallbackHandler
from jaxtrain.training.checkpoints.saver import Saver
from jaxtrain.training.evaluation import Evaluator
from jaxtrain.training.iterables.loader import Loader
from jaxtrain.training.progress import Progress


class TrainerView(Protocol):
    """A type only: hooks get the `Trainer` itself, which describes these members."""

    config: Any
    callbacks: CallbackHandler
    loader: Loader
    evaluator: Evaluator | None
    saver: Saver
    run_dir: Path | None
    mesh: Mesh
    is_main_process: bool
    perplexity: bool
    step_fn: StepFn | None

    state: States
    progress: Progress
    total_steps: int
    epoch: int
    grads: Any
    recent_loss: float | None
    val_results: dict[str, float]
    stop_reason: str | None
    exception: BaseException | None
    save_is_due: bool

    @property
    def step(self) -> int: ...
    @property
    def steps_per_epoch(self) -> int: ...

    def stop(self, reason: str) -> None: ...
    def request_save(self) -> None: ...
    def log(self, values: Mapping[str, Any]) -> None: ...
    def log_text(self, tag: str, text: str) -> None: ...
    def log_image(self, tag: str, image: np.ndarray) -> None: ...
    def load_model(self, path: str | os.PathLike[str], checkpoint: int | str) -> None: ...
