"""The training loop: the order of steps, hooks, logs, evaluations and saves.

Read `Loop.train` first. The methods after it are its parts, and then what happens on an error.
"""

import contextlib
import logging
import signal
from typing import Any, NamedTuple

import jax

from jaxtrain.core.compile import CustomStep, TrainStep
from jaxtrain.core.states import States
from jaxtrain.errors import CheckpointError, Interrupted, NonFiniteError, StorageError, is_disk_full
from jaxtrain.terminal import lossy_output
from jaxtrain.training import processes
from jaxtrain.training.agreement import Agreement
from jaxtrain.training.batch_fn import TRAINING, BatchFn, batch_key, with_key
from jaxtrain.training.checkpoints.saver import Saver
from jaxtrain.training.evaluation import Evaluator
from jaxtrain.training.iterables.loader import Loader
from jaxtrain.training.meter import Meter
from jaxtrain.training.resume import save_run
from jaxtrain.training.run import Run
from jaxtrain.training.schedule import Schedule
from jaxtrain.training.signals import deferred_signals

logger = logging.getLogger(__name__)


class SafePoint(NamedTuple):
    """A moment at which the state and all callbacks agreed on where the run stood."""

    state: States
    stateful_calls: int
    logged: list[str]


class Loop:
    """One call of `Trainer.fit`, from `on_train_begin` to `on_train_end`."""

    def __init__(
        self,
        run: Run,
        loader: Loader,
        train_step: TrainStep | CustomStep,
        schedule: Schedule,
        meter: Meter,
        evaluator: Evaluator | None,
        saver: Saver,
        batch_fn: BatchFn | None,
    ) -> None:
        self.run, self.loader, self.train_step = run, loader, train_step
        self.batch_fn = batch_fn and with_key(batch_fn)
        self.schedule, self.meter, self.evaluator, self.saver = schedule, meter, evaluator, saver
        self.fire, self.progress = run.callbacks.fire, run.progress
        self.agreed = Agreement(run)
        self.safe_point: SafePoint | None = None

    def fit(self) -> States:
        """Trains, and gives the state from before `on_train_end`, whose changes are not saved."""
        with deferred_signals(self.agreed.note_signal), lossy_output():
            try:
                self.fire("on_train_begin")
                self.train()
                self.saver.wait()
                self.agreed.settle()
                self.raise_if_interrupted()
            except BaseException as error:
                self.fail(error)
                raise
            state = self.run.state
            if failure := self.run.callbacks.fire_despite_errors("on_train_end"):
                raise failure
        return state

    def train(self) -> None:
        """Takes steps until the run's length is reached or a hook stops it."""
        run, progress, fire = self.run, self.progress, self.fire
        self.finish_resumed_step()
        if self.is_over:
            return
        with contextlib.closing(self.loader.stream(progress.step)) as batches:
            while not self.is_over:
                run.epoch, run.batch_idx = divmod(progress.step, self.schedule.steps_per_epoch)
                if progress.epochs_begun <= run.epoch:
                    fire("on_train_epoch_begin")
                    progress.epochs_begun = run.epoch + 1
                    self.mark_safe_point()

                fire("on_fetch_data_begin")
                run.batch, run.batch_step = next(batches), progress.step
                fire("on_fetch_data_end")

                fire("on_train_batch_begin", run.batch)
                if self.batch_fn:
                    run.batch = self.batch_fn(run.state, run.batch, self.batch_key)
                vote = self.agreed.start_vote()
                if run.callbacks.uses_gradients:
                    self.step_in_halves()
                else:
                    self.advance(*self.train_step(run.state, run.batch))
                fire("on_train_batch_end", run.metrics)

                # Reading the step before waits for no work just launched, and bounds the queue.
                self.meter.read(leave=1)
                self.agreed.settle(vote)
                self.finish_step()

    def batch_key(self) -> jax.Array:
        """This step's random key for a `batch_fn`."""
        return batch_key(self.run.state, TRAINING, self.progress.step)

    @property
    def is_over(self) -> bool:
        return self.agreed.stop or self.progress.step >= self.run.total_steps

    def finish_resumed_step(self) -> None:
        """Does what a signal cut short, or ends a run whose length was lowered to where it is."""
        progress = self.progress
        self.mark_safe_point()
        self.agreed.settle()
        ends_here = self.is_over and progress.step > 0
        lacks_figures = progress.has_unlogged_steps or self.lacks_evaluation
        if progress.pending or (ends_here and lacks_figures):
            self.finish_step()
        elif ends_here:
            logger.info("The run is finished: it is at step %d. Nothing to train.", progress.step)

    def step_in_halves(self) -> None:
        """The step as two compiled calls, so that hooks can see and replace the gradients."""
        assert isinstance(self.train_step, TrainStep)
        run = self.run
        self.fire("on_before_backward")
        gradients = self.train_step.compute_gradients(run.state, run.batch)
        run.grads, run.metrics = gradients.grads, _without_rows(gradients.metrics)
        self.fire("on_after_backward")
        self.fire("on_before_optimizers_step")
        gradients = gradients._replace(grads=run.grads)
        self.advance(*self.train_step.apply_gradients(run.state, gradients))
        del gradients
        self.fire("on_after_optimizers_step")
        self.fire("on_before_zero_grad")
        run.grads = None
        self.fire("on_after_zero_grad")

    def advance(self, state: States, metrics: dict[str, Any]) -> None:
        """Stores a step's new state and metrics, and counts the step."""
        progress = self.progress
        self.safe_point = None
        self.run.state, self.run.metrics = state, _without_rows(metrics)
        progress.step += 1
        progress.logged = []
        progress.pending = self.schedule.due_after(progress.step)
        self.meter.add(progress.step, metrics)

    def finish_step(self) -> None:
        """Logs, evaluates and saves, as far as these are due. The last step gets all three."""
        progress, agreed = self.progress, self.agreed
        if progress.pending:
            self.do_pending()
            agreed.settle()
        if self.is_over and not progress.pending:
            progress.pending = ["log", "evaluate"]
            self.do_pending()
            # A run too short to reach `max_skipped` still fails if it skipped every step.
            self.meter.check_finite(progress.step, limit=progress.step)
            agreed.settle()
        self.mark_safe_point()
        if self.run.save_is_due or agreed.save or agreed.signal or self.is_over:
            self.save()
        self.saver.check()
        self.raise_if_interrupted()

    def do_pending(self) -> None:
        """Empties `progress.pending`. An evaluation that a signal cuts short stays in it."""
        run, pending = self.run, self.progress.pending
        self.meter.read()
        while pending:
            if pending[0] == "evaluate":
                self.mark_safe_point()
                if self.lacks_evaluation and not self.evaluate():
                    return
                pending.pop(0)
                continue
            self.safe_point = None  # The other two empty their sums, so they cannot be redone.
            if pending.pop(0) == "log":
                run.log(self.meter.close_window())
            else:
                run.epoch_metrics = self.meter.close_epoch()
                if "train/epoch_loss" in run.epoch_metrics:
                    run.log({"train/epoch_loss": run.epoch_metrics["train/epoch_loss"]})
                self.fire("on_train_epoch_end")

    @property
    def lacks_evaluation(self) -> bool:
        return self.evaluator is not None and not self.progress.is_evaluated

    def evaluate(self) -> bool:
        """Evaluates and logs. False if a signal cut it short."""
        assert self.evaluator is not None
        run, state_before = self.run, self.run.state
        if self.agreed.is_interrupted():
            return False
        self.fire("on_evaluate_begin")
        results = self.evaluator.run(run.state, interrupted=self.agreed.is_interrupted)
        if results is None:
            # A hook may have swapped weights in, meaning to swap them back at the end.
            run.replace_state(state_before)
            return False
        run.report_evaluation(results, log=True)
        return True

    def save(self) -> None:
        self.meter.read()
        # Weights that give NaN must not push out the checkpoints from before the trouble.
        save_run(self.run, self.loader, self.saver, prune=not self.meter.skip_streak)
        self.mark_safe_point()

    def raise_if_interrupted(self) -> None:
        if number := self.agreed.signal:
            processes.on_main(self.saver.wait)  # No process may leave before the save is whole.
            name = signal.Signals(number).name
            advice = "; run it again to go on" if self.saver.run_dir else ""
            raise Interrupted(number, f"{name} ended the run at step {self.progress.step}{advice}.")

    def mark_safe_point(self) -> None:
        run = self.run
        self.safe_point = SafePoint(
            run.state, run.callbacks.stateful_calls, [*self.progress.logged]
        )

    def can_save_after(self, error: BaseException) -> bool:
        """Whether nothing has moved since the last safe point, so that a resume would be exact."""
        if isinstance(error, NonFiniteError | CheckpointError | StorageError):
            return False
        if jax.process_count() > 1 and not getattr(error, "is_on_all_processes", False):
            return False  # The others may not have failed, and would never join a save.
        point, run = self.safe_point, self.run
        is_there = (
            point is not None
            and point.stateful_calls == run.callbacks.stateful_calls
            and point.state is run.state
        )
        return all(processes.gather(is_there and self.progress.step > 0))

    def fail(self, error: BaseException) -> None:
        """Tells the callbacks, and saves what is safe to save. `error` stays the one raised."""
        self.run.exception = error
        self.meter.add_up()
        can_save = self.can_save_after(error)
        self.run.callbacks.fire_despite_errors("on_exception", error)
        try:
            if isinstance(error, Exception):
                with contextlib.suppress(Exception):  # For a further `fit` from memory.
                    self.meter.read()
                if can_save and self.safe_point:
                    # Later lines may not have been written. A resume removes and redoes them.
                    self.progress.logged = self.safe_point.logged
                    self.save()
            if isinstance(error, Exception | Interrupted):
                self.saver.wait()
        except Exception as failure:
            if isinstance(error, Interrupted):  # It would claim that the run is saved.
                raise
            if not is_disk_full(error):  # That is one fault, and gets one message.
                logger.warning("The run could not be saved after the error: %s", failure)
        finally:
            self.run.callbacks.fire_despite_errors("on_train_end")


def _without_rows(metrics: dict[str, Any]) -> dict[str, Any]:
    """The metrics that hooks see. The sums by row are the meter's."""
    return {name: value for name, value in metrics.items() if name != "rows"}
