"""The training loop: the order of steps, hooks, logs, evaluations and saves."""

import contextlib
import logging
import signal
import time
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxtrain.errors import CheckpointError, Interrupted, NonFiniteError
from jaxtrain.training import processes
from jaxtrain.training.signals import deferred_signals
from jaxtrain.training.tally import Tally

if TYPE_CHECKING:
    from jaxtrain.training.trainer import Trainer

logger = logging.getLogger(__name__)


class Loop:
    """One call of `Trainer.fit`, from `on_train_begin` to `on_train_end`."""

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer, self.fire = trainer, trainer.callbacks.fire
        self.signal = 0  # As received by this process; the next three as agreed by all.
        self.interrupted, self.stopping, self.saving = 0, False, False
        self.unread: list[tuple[int, dict[str, Any]]] = []
        self.streak = 0
        self.last_state: Any = None  # Before `on_train_end`, whose changes are not saved.
        self.clock = (time.perf_counter(), trainer.step, trainer.progress.window.weight)
        self.boundary: tuple[int, Any] | None = None

    def run(self) -> None:
        """Trains until the run's length is reached, a callback stops it, or something fails."""
        trainer = self.trainer
        with deferred_signals(lambda number: setattr(self, "signal", number)):
            try:
                self.fire("on_train_begin")
                self.train()
                trainer.saver.wait()
                self.agree()
                self.raise_if_interrupted()
            except BaseException as error:
                self.fail(error)
                raise
            self.last_state = trainer.state
            if failure := trainer.callbacks.fire_despite_errors("on_train_end"):
                raise failure

    def train(self) -> None:
        trainer = self.trainer
        self.mark_boundary()
        self.agree()
        progress = trainer.progress
        is_evaluated = trainer.evaluator is None or "val/tokens" in progress.logged
        is_closed = not trainer.step or (is_evaluated and not progress.counts)
        # A signal cut an evaluation short, or the run's length was lowered to where it stands.
        if progress.pending or (self.is_last_step and not is_closed):
            self.finish_step()
        elif self.is_last_step and trainer.step:
            logger.info("The run is finished: it is at step %d. Nothing to train.", trainer.step)
        if self.is_last_step:
            return
        with contextlib.closing(trainer.loader.stream(trainer.step)) as batches:
            while not self.is_last_step:
                self.begin_epoch_if_due()
                self.take_step(batches)
                self.finish_step()

    @property
    def is_last_step(self) -> bool:
        return self.stopping or self.trainer.step >= self.trainer.total_steps

    def begin_epoch_if_due(self) -> None:
        trainer = self.trainer
        trainer.epoch, trainer.batch_idx = divmod(trainer.step, trainer.steps_per_epoch)
        if trainer.progress.epochs_begun <= trainer.epoch:
            self.fire("on_train_epoch_begin")
            trainer.progress.epochs_begun = trainer.epoch + 1
            self.mark_boundary()

    def take_step(self, batches: Any) -> None:
        trainer = self.trainer
        self.fire("on_fetch_data_begin")
        trainer.batch, trainer.batch_step = next(batches), trainer.step
        self.fire("on_fetch_data_end")
        self.fire("on_train_batch_begin", trainer.batch)
        vote = self.start_vote()

        if trainer.callbacks.uses_gradients:
            self.fire("on_before_backward")
            gradients = trainer.train_step.compute_gradients(trainer.state, trainer.batch)
            trainer.grads, trainer.metrics = gradients.grads, _public(gradients.metrics)
            self.fire("on_after_backward")
            self.fire("on_before_optimizers_step")
            gradients = gradients._replace(grads=trainer.grads)
            self.advance(*trainer.train_step.apply_gradients(trainer.state, gradients))
            del gradients
            self.fire("on_after_optimizers_step")
            self.fire("on_before_zero_grad")
            trainer.grads = None
            self.fire("on_after_zero_grad")
        else:
            self.advance(*trainer.train_step(trainer.state, trainer.batch))

        self.fire("on_train_batch_end", trainer.metrics)
        # Reading the step before waits for no work just launched, and bounds the device's queue.
        self.read_metrics(leave=1)
        self.agree(vote)

    def advance(self, state: Any, metrics: dict[str, Any]) -> None:
        trainer = self.trainer
        self.boundary = None
        trainer.advance(state)
        trainer.metrics, trainer.progress.pending = _public(metrics), self.plan()
        self.unread.append((trainer.step, metrics))

    def plan(self) -> list[str]:
        """What is due after this step, in order. An evaluation that is due twice runs once."""
        trainer, step, length = self.trainer, self.trainer.step, self.trainer.steps_per_epoch
        by_epochs = trainer.eval_every.by_epochs(step, length)
        due = [
            ("log", trainer.log_every.due(step, length)),
            ("evaluate", trainer.eval_every.by_steps(step) and not by_epochs),
            ("end_epoch", step % length == 0),
            ("evaluate", by_epochs),
        ]
        return [phase for phase, is_due in due if is_due]

    def finish_step(self) -> None:
        """Does what is pending, and then saves if there is a reason to."""
        trainer = self.trainer
        if trainer.progress.pending:
            self.work_off_pending()
            self.agree()
        if self.is_last_step and not trainer.progress.pending:
            trainer.progress.pending = ["log", "evaluate"]
            self.work_off_pending()
            self.check_finite(trainer.step, limit=trainer.step)
            self.agree()
        self.mark_boundary()
        if self.saving or trainer.saver.is_due or self.interrupted or self.is_last_step:
            self.save()
        trainer.saver.check()
        self.raise_if_interrupted()

    def raise_if_interrupted(self) -> None:
        trainer = self.trainer
        if self.interrupted:
            processes.on_main(trainer.saver.wait)  # No process may leave before the save is whole.
            saved = "; run it again to go on" if trainer.saver.is_enabled else ""
            name = signal.Signals(self.interrupted).name
            raise Interrupted(
                self.interrupted, f"{name} ended the run at step {trainer.step}{saved}."
            )

    def work_off_pending(self) -> None:
        pending = self.trainer.progress.pending
        self.read_metrics()
        while pending:
            if pending[0] == "evaluate":
                self.mark_boundary()
                if not self.evaluate():
                    return
                del pending[0]
            else:
                self.boundary = None  # These two empty their sums, so they cannot be redone.
                (self.log if pending.pop(0) == "log" else self.end_epoch)()

    def read_metrics(self, leave: int = 0) -> None:
        trainer, progress = self.trainer, self.trainer.progress
        names = trainer.loader.task_names
        while len(self.unread) > leave:
            step, metrics = self.unread.pop(0)
            metrics = jax.device_get(metrics)
            if (tasks := metrics["rows"].task_id) is None:
                tasks = trainer.loader.sampler.draw(step - 1)[0]
            drawn = np.bincount(tasks[tasks >= 0], minlength=len(names))
            for name, count in zip(names, drawn.tolist(), strict=True):
                progress.count(f"train/examples/{name}", count)
            shown = metrics.keys() & ({"lr"} if metrics["skipped"] else {"lr", "grad_norm"})
            progress.last = {f"train/{name}": float(metrics[name]) for name in sorted(shown)}
            self.streak = int(metrics["skip_streak"])
            if metrics["skipped"]:
                logger.warning("Step %d was skipped: its loss or gradient is not finite.", step)
                progress.count("train/skipped", 1)
                self.check_finite(step, trainer.max_skipped)
            else:
                sums = Tally.of(metrics["rows"], names)
                progress.window.add(sums)
                progress.epoch.add(sums)
                trainer.recent_loss = float(metrics["loss"])

    def check_finite(self, step: int, limit: int) -> None:
        if self.streak and self.streak >= limit:
            raise NonFiniteError(
                f"The loss or gradient was not finite on {self.streak} step(s) in a row, from step "
                f"{step - self.streak + 1} to step {step}. None of them changed the weights. "
                "Check the data of those steps, as for a label out of range, or lower the "
                "learning rate."
            )

    def log(self) -> None:
        trainer, progress = self.trainer, self.trainer.progress
        if not progress.counts:
            return
        values = {**progress.window.means("train"), **progress.last}
        values |= dict(sorted(progress.counts.items())) | progress.window.weights("train")
        now, (then, first_step, earlier_weight) = time.perf_counter(), self.clock
        if trainer.step > first_step:
            values["perf/step_ms"] = 1000 * (now - then) / (trainer.step - first_step)
            values["perf/tokens_per_second"] = (progress.window.weight - earlier_weight) / (
                now - then
            )
        self.clock = (now, trainer.step, 0)
        progress.window, progress.counts = Tally(), {}
        trainer.log(values)

    def end_epoch(self) -> None:
        trainer = self.trainer
        trainer.epoch_metrics = trainer.progress.epoch.means("train")
        trainer.progress.epoch = Tally()
        if "train/loss" in trainer.epoch_metrics:
            trainer.epoch_metrics["train/epoch_loss"] = trainer.epoch_metrics["train/loss"]
            trainer.log({"train/epoch_loss": trainer.epoch_metrics["train/epoch_loss"]})
        self.fire("on_train_epoch_end")

    def evaluate(self) -> bool:
        """Evaluates, once a step at most. False if a signal cut it short."""
        trainer, before = self.trainer, self.trainer.state
        if trainer.evaluator is None or "val/tokens" in trainer.progress.logged:
            return True
        if not self.agree() and trainer.run_evaluation(interrupted=self.agree) is not None:
            return True
        trainer.state = before  # A hook may have swapped weights in, meaning to swap them back.
        return False

    def start_vote(self) -> Any:
        trainer = self.trainer
        return processes.start_vote(
            [self.signal, trainer.stop_reason is not None, trainer.saver.is_requested]
        )

    def agree(self, vote: Any = None) -> bool:
        """Settles with all processes whether to stop or save. True if a signal has come."""
        if vote is None or jax.process_count() == 1:
            vote = self.start_vote()
        self.interrupted, self.stopping, self.saving = vote()
        if self.stopping and self.trainer.stop_reason is None:
            self.trainer.stop("another process asked to stop")
        return bool(self.interrupted)

    def save(self) -> None:
        self.read_metrics()
        # Weights that give NaN must not push out the checkpoints from before the trouble.
        self.trainer.saver.save(prune=not self.streak)
        self.mark_boundary()

    def mark_boundary(self) -> None:
        """Notes that the state and all callbacks agree on where the run stands."""
        self.boundary = (self.trainer.callbacks.stateful_calls, self.trainer.state)

    def fail(self, error: BaseException) -> None:
        """Tells the callbacks, and saves what is safe to save. `error` stays the one raised."""
        trainer = self.trainer
        trainer.exception = error
        calls, state = self.boundary or (None, None)
        at_boundary = calls == trainer.callbacks.stateful_calls and state is trainer.state
        # Other processes may not have failed, and would never join a save.
        worth_saving = at_boundary and trainer.step > 0 and jax.process_count() == 1
        worth_saving &= not isinstance(error, NonFiniteError | CheckpointError)
        trainer.callbacks.fire_despite_errors("on_exception", error)
        try:
            if isinstance(error, Exception):
                with contextlib.suppress(Exception):  # For a further `fit` from memory.
                    self.read_metrics()
            if worth_saving and isinstance(error, Exception):
                self.save()
            if isinstance(error, Exception | Interrupted):
                trainer.saver.wait()
        except Exception as failure:
            if isinstance(error, Interrupted):  # It would claim that the run is saved.
                raise
            logger.warning("The run could not be saved after the error: %s", failure)
        finally:
            trainer.callbacks.fire_despite_errors("on_train_end")


def _public(metrics: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in metrics.items() if name != "rows"}
