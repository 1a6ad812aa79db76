"""`Trainer`: what users and callbacks see of a run. The order of events is in `loop.py`."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxtrain.core.compile import CustomStep, TrainStep, loop_steps
from jaxtrain.core.custom_step import StepFn
from jaxtrain.core.loss import LossFn
from jaxtrain.core.memory import memory_advice
from jaxtrain.core.states import States, named_states, only_rate
from jaxtrain.errors import ConfigError
from jaxtrain.intervals import Every, Interval
from jaxtrain.storage.paths import PathLike, as_path
from jaxtrain.training import own_step, processes, run_folder
from jaxtrain.training.batch_fn import TRAINING, BatchFn, batch_key, with_key
from jaxtrain.training.callbacks.callback import Callback, Logger
from jaxtrain.training.callbacks.defaults import with_essentials
from jaxtrain.training.callbacks.handler import CallbackHandler
from jaxtrain.training.callbacks.monitor import Monitor
from jaxtrain.training.callbacks.view import TrainerView
from jaxtrain.training.checkpoints.checkpoint import read_info, restore_weights
from jaxtrain.training.checkpoints.saver import Saver
from jaxtrain.training.determinism import resume_caveat
from jaxtrain.training.devices import adopt_state, choose_mesh
from jaxtrain.training.evaluation import Evaluator, Metric
from jaxtrain.training.iterables.loader import ENDLESS, IterableLoader, as_loader, as_validation
from jaxtrain.training.loop import Loop
from jaxtrain.training.meter import Meter
from jaxtrain.training.monitored_keys import check_monitors, default_key, logged_keys
from jaxtrain.training.progress import Progress
from jaxtrain.training.resume import describe_run, restore_run
from jaxtrain.training.run import Run, RunField
from jaxtrain.training.schedule import Schedule

logger = logging.getLogger(__name__)


class Trainer:
    """Runs the compiled step over a loader, with evaluation, callbacks and exact resume.

    Args:
        state: the state to start from. An untrained one that is on `mesh` already is donated.
        loss_fn: as for `train_step`. With a `step_fn` it only evaluates, and may be None.
        loader: a `TaskLoader`, or any iterable of batches, whose first is read at once.
        val_loader: one loader, or several by name.
        callbacks: None means `default_callbacks()`. With a `run_dir`, a `ModelCheckpoint` and a
            `JSONLLogger` are added unless the list has them.
        run_dir: where the run is kept. Without it nothing is written.
        accumulation: microbatches in a step, and in a batch of evaluation.
        compute_dtype: the dtype that `loss_fn` gets the parameters in.
        mesh: by default the state's own, or else data parallelism over all devices.
        log_every, eval_every: steps, `"N epochs"`, a list of both, or 0 for the last step only.
        predict_fn: `predict_fn(model, batch)` gives `[rows, ...]` arrays for `metrics`.
        metrics: host-side objects with `reset`, `update` and `compute`, by name.
        sanity_batches: validation batches that run before a new run's first step.
        max_skipped: this many non-finite steps in a row end the run with a NonFiniteError.
        perplexity: reports `exp(loss)` too, which suits a language model.
        step_fn: a pure `step_fn(states, batch) -> (states, metrics)` in place of `train_step`.
            `state` is then any pytree of states, and what takes a model gets that tree of models.
        batch_fn: `batch_fn(state, batch)` prepares each batch on the host, in evaluation too.
            If it has a parameter `key`, that gets one which depends on the seed and the step.
        batch_shapes_fn: stands in for a costly `batch_fn` where only shapes and dtypes count.
        config: the run's settings, kept for callbacks to read. The command gives its `Config`.

    Attributes:
        step: steps taken. `epoch` and `batch_idx`, the place within it, count from 0.
        batch: this process's rows of the current step, on the host.
        metrics: the latest step's, as device scalars that wait for it only when read.
        grads: the gradients, from `on_after_backward` to `on_before_zero_grad`.
        epoch_metrics: the `train/` means of the latest finished epoch.
        val_results: the `val/` figures of the latest evaluation.
        recent_loss: a loss from one step back, as a float that costs no wait.
        stop_reason, exception: why `fit` is ending early, if it is.
    """

    total_steps = RunField[int]()
    epoch = RunField[int]()
    batch_idx = RunField[int]()
    batch = RunField[Any]()
    batch_step = RunField[int]()
    grads = RunField[Any]()
    metrics = RunField[dict[str, Any]]()
    recent_loss = RunField[float | None]()
    epoch_metrics = RunField[dict[str, float]]()
    val_results = RunField[dict[str, float]]()
    stop_reason = RunField[str | None]()
    exception = RunField[BaseException | None]()
    progress = RunField[Progress]()
    save_is_due = RunField[bool]()

    def __init__(
        self,
        state: States,
        loss_fn: LossFn | None,
        loader: Iterable[Any] | IterableLoader,
        val_loader: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
        callbacks: Iterable[Callback] | None = None,
        run_dir: PathLike | None = None,
        *,
        accumulation: int = 1,
        compute_dtype: DTypeLike | None = None,
        mesh: Mesh | None = None,
        log_every: Every = 50,
        eval_every: Every = "1 epoch",
        predict_fn: Callable[[Any, Any], Any] | None = None,
        metrics: Mapping[str, Metric] | None = None,
        sanity_batches: int = 2,
        max_skipped: int = 5,
        perplexity: bool = False,
        step_fn: StepFn | None = None,
        batch_fn: BatchFn | None = None,
        batch_shapes_fn: BatchFn | None = None,
        config: Any = None,
    ) -> None:
        own_step.check_arguments(state, loss_fn, step_fn, val_loader, accumulation, compute_dtype)
        self.config = config
        validation, self.loader = as_validation(val_loader), as_loader(loader)
        self.run_dir = None if run_dir is None else as_path(run_dir).expanduser().absolute()
        self.log_every = Interval.parse(log_every, "log_every")
        self.eval_every = Interval.parse(eval_every, "eval_every")
        self.sanity_batches, self.max_skipped = sanity_batches, max_skipped
        self.perplexity, self.step_fn, self._batch_fn = perplexity, step_fn, batch_fn
        self._batch_shapes_fn = batch_shapes_fn or batch_fn
        self.process_index, self.is_main_process = jax.process_index(), jax.process_index() == 0
        self.mesh = choose_mesh(mesh, state, self.loader.batch_size, accumulation)
        view: TrainerView = self  # Has the type checker confirm what the callbacks rely on.
        self.callbacks = CallbackHandler(with_essentials(callbacks, run_dir is not None), view)

        self.train_step: TrainStep | CustomStep
        if loss_fn is not None:
            self.train_step, step = loop_steps(loss_fn, self.mesh, accumulation, compute_dtype)
        if step_fn is not None:
            own_step.check_callbacks(self.callbacks)
            self.train_step = CustomStep(step_fn, self.mesh)
        self.evaluator = None
        if validation and loss_fn is not None:
            self.evaluator = Evaluator(
                step, validation, self.mesh, predict_fn, metrics or {}, perplexity, batch_fn
            )
        for monitor in self.callbacks.of_type(Monitor):
            monitor.monitor = monitor.monitor or default_key(self.evaluator)

        self.saver = Saver(self.run_dir)
        steps = [int(member.step) for member in named_states(state).values()]
        self._run = run = Run(state, Progress(step=min(steps)), self.callbacks)
        self._given_step = min(steps)
        self._meter: Meter | None = None  # There is one only during `fit`.
        self._is_current = False  # Whether memory, and not the run folder, says where the run is.
        self._is_shared = any(steps)  # Whether the caller may hold the state, from a `fit`.

        self.callbacks.fire("on_setup_parallel_model")
        run.state, run.mesh = adopt_state(run.state, self.mesh, None), self.mesh
        self._is_as_given = True
        self.callbacks.fire("on_after_trainer_initialized")

    @property
    def state(self) -> States:
        """The current state, which may be replaced. Its arrays die at the next step."""
        return self._run.state

    @state.setter
    def state(self, state: States) -> None:
        self._run.replace_state(state)
        self._is_as_given = False

    @property
    def step(self) -> int:
        """The number of steps taken, known without asking the device."""
        return self._run.progress.step

    @property
    def steps_per_epoch(self) -> int:
        """The length of the loader; `sys.maxsize` if it has none."""
        return len(self.loader)

    @property
    def indices(self) -> np.ndarray:
        """The row numbers of `batch` within their tasks; -1 for padding."""
        return self.loader.indices(self.batch_step)

    @property
    def lr(self) -> float | None:
        """The latest step's rate times `state.lr_scale`, if the optimizer tells just one."""
        return only_rate(self.state)

    def fit(self, steps: int | None = None, epochs: int | None = None) -> States:
        """Trains until `steps` or `epochs` in total, going on from any checkpoint in `run_dir`.

        The state that it gives stays usable: a further `fit` works on a copy.

        Raises:
            Interrupted: after a signal such as SIGTERM, once the step is finished and saved.
            NonFiniteError: after `max_skipped` non-finite steps in a row.
            CheckpointError: if a save fails, the folder is in use, or every checkpoint is damaged.
        """
        length = steps if epochs is None else epochs
        has_both = steps is not None and epochs is not None
        if length is None or has_both or length < 0 or length % 1:
            raise ConfigError(f"Give fit one whole number: steps ({steps}) or epochs ({epochs}).")
        if epochs is not None and self.steps_per_epoch == ENDLESS:
            raise ConfigError("The loader has no length, so it has no epochs. Give fit its steps.")
        self.total_steps = int(length) * (1 if epochs is None else self.steps_per_epoch)
        self.stop_reason = self.exception = self.grads = None
        with memory_advice(), contextlib.ExitStack() as held:
            if (folder := self.run_dir) is not None:
                self.loader.content  # noqa: B018 - before a step or a hook can change the rows.
                processes.on_main(lambda: bool(held.enter_context(run_folder.claim(folder))))
                if not self._is_current or self.saver.has_later_than(self.step):
                    self._resume()
            if self._is_as_given and 0 < self._given_step == self.step >= self.total_steps:
                raise ConfigError(
                    f"The state has taken {self.step} steps, and fit counts them among its "
                    f"{self.total_steps}, so nothing would be trained. Ask for more, or begin at "
                    "step 0 with TrainState.create(state.model, optimizer)."
                )
            if self._is_shared:
                self._run.copy_state()
                self._is_shared = False
            self._check_before_training()
            run, loader, step = self._run, self.loader, self.train_step
            schedule = Schedule(self.steps_per_epoch, self.log_every, self.eval_every)
            self._meter = meter = Meter(run, loader, self.max_skipped)
            loop = Loop(
                run, loader, step, schedule, meter, self.evaluator, self.saver, self._batch_fn
            )
            self._is_current = False
            try:
                trained = loop.fit()
            finally:
                self._meter = None
        # A further `fit` goes on from memory, with any changes made to `state` meanwhile. But not
        # from what `on_train_end` put there, nor in a script that is catching up with its run.
        self._is_current = self.state is trained and self.step <= self.total_steps
        self._is_shared = True
        return self.state

    def _resume(self) -> None:
        if folder := self.saver.prepare_resume():
            self._restore(folder)
            logger.info("Resuming %s from step %d.%s", self.run_dir, self.step, resume_caveat())

    def _restore(self, folder: Path) -> None:
        restore_run(self._run, self.loader, folder)
        self._is_as_given = self._is_shared = False

    def _check_before_training(self) -> None:
        """Checks the monitored keys and runs the sanity batches, so that mistakes show at once."""

        def find_keys() -> list[str]:
            return logged_keys(
                self.state, self.step, self.train_step, self.loader, self.evaluator, self._to_trace
            )

        if isinstance(self.loader, IterableLoader):
            self.loader.announce(is_saved=bool(self.run_dir), is_evaluated=bool(self.evaluator))
        if isinstance(self.train_step, CustomStep):
            batch = self._to_trace(self.loader.batch(self.step))
            own_step.check_traced(self.callbacks, self.train_step, self.state, batch)
        check_monitors(self.callbacks, self.evaluator, find_keys)
        is_new_run = not self.progress.epochs_begun
        if is_new_run and self.evaluator and self.sanity_batches:
            self.callbacks.fire("on_sanity_check_begin")
            results = self.evaluator.run(self.state, limit=self.sanity_batches)
            self.callbacks.fire("on_sanity_check_end", results)

    def _to_trace(self, batch: Any) -> Any:
        """A loader's batch, with the shapes that a step gets."""
        if self._batch_shapes_fn is None:
            return batch
        prepare = with_key(self._batch_shapes_fn)
        return prepare(self.state, batch, lambda: batch_key(self.state, TRAINING, self.step))

    def evaluate(self) -> dict[str, float]:
        """The `val/` figures of `state` over every validation row. `fit` logs them too."""
        is_fitting = self._meter is not None
        if self._is_as_given and not is_fitting and self.saver.has_later_than(self.step):
            logger.warning(
                "Evaluating the state that the Trainer was given, not the run in %s. For the "
                "run's weights, first call trainer.load_model(trainer.run_dir).",
                self.run_dir,
            )
        if self.evaluator is None:
            raise ConfigError("There is nothing to evaluate on. Give the Trainer a val_loader.")
        self.callbacks.fire("on_evaluate_begin")
        results = self.evaluator.run(self.state) or {}
        self._run.report_evaluation(results, log=is_fitting)
        return results

    def stop(self, reason: str = "stop() was called") -> None:
        """Ends `fit` after this step, which is logged, evaluated and saved."""
        self._run.stop(reason)

    def request_save(self) -> None:
        """Asks for a checkpoint in the run folder, once this step's hooks have all run."""
        self._run.save_requested = True

    def log(self, values: Mapping[str, Any]) -> None:
        """Sends numbers to every `Logger`. A key keeps the first value that it got at a step."""
        self._run.log(values)

    def log_text(self, tag: str, text: str) -> None:
        """Sends text to every `Logger` that can show it."""
        for target in self.callbacks.of_type(Logger):
            target.log_text(self, tag, text)

    def log_image(self, tag: str, image: np.ndarray) -> None:
        """Sends a uint8 `[height, width, channels]` image to every `Logger` that can show it."""
        for target in self.callbacks.of_type(Logger):
            target.log_image(self, tag, image)

    def save_model(self, path: PathLike) -> None:
        """Writes the weights alone to the folder `path`."""
        folder = self.saver.destination(as_path(path), weights_only=True)
        self.callbacks.fire("on_save_model")
        self.saver.save_to(folder, self.state, {"step": self.step}, weights_only=True)

    def load_model(self, path: PathLike, checkpoint: int | str = "latest") -> None:
        """Takes the weights alone from a saved model, a checkpoint or a run folder."""
        self.state = self.saver.read(
            as_path(path), checkpoint, lambda folder: restore_weights(folder, self.state)
        )
        self.callbacks.fire("on_load_model")

    def save_checkpoint(self, path: PathLike) -> None:
        """Writes the state, the loop's place and the callbacks' states to the folder `path`."""
        folder = self.saver.destination(as_path(path))
        if self._meter is not None:
            self._meter.read()
        info = describe_run(self._run, self.loader)
        self.saver.save_to(folder, self.state, info, weights_only=False)

    def load_checkpoint(self, path: PathLike, checkpoint: int | str = "latest") -> None:
        """Takes everything from a checkpoint or a run folder; `fit` then goes on from there."""
        if self._meter is not None:
            raise ConfigError("load_checkpoint cannot be called during fit; load_model can.")
        self.saver.read(as_path(path), checkpoint, self._go_on_from)

    def _go_on_from(self, folder: Path) -> None:
        step = read_info(folder)["step"]
        if self.saver.has_later_than(step):
            raise ConfigError(
                f"{self.run_dir} has checkpoints later than step {step}, which going on from "
                "there would overwrite. Load it into a trainer with another run_dir."
            )
        self._restore(folder)
        self._is_current = True
