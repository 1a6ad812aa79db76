"""Moves a trainer into a checkpoint and back, firing the hooks that go with it."""

import contextlib
import dataclasses
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from jaxtrain.errors import CheckpointError, ConfigError
from jaxtrain.training import processes, run_folder
from jaxtrain.training.callbacks.model_checkpoint import ModelCheckpoint
from jaxtrain.training.checkpoints import checkpoint, plain_data, store
from jaxtrain.training.checkpoints.fingerprint import fingerprint
from jaxtrain.training.progress import Progress

if TYPE_CHECKING:
    from jaxtrain.training.trainer import Trainer

logger = logging.getLogger(__name__)


class Saver:
    """A trainer's link to the disk. `ModelCheckpoint` callbacks decide what it keeps.

    Attributes:
        is_requested: this process wants a save, which the others must hear of first.
        is_due: every process wants a save at this step, and knows that the others do.
    """

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._writer = checkpoint.Writer()
        self.check, self.wait = self._writer.check, self._writer.wait
        self.is_requested = self.is_due = False
        self._shared: Path | None = None

    @property
    def is_enabled(self) -> bool:
        """Whether there is a run folder to save into."""
        return self._trainer.run_dir is not None

    def save(self, *, prune: bool = True) -> None:
        """Starts a checkpoint in the run folder. Older ones are pruned once it is whole."""
        trainer, self.is_requested, self.is_due = self._trainer, False, False
        if (run_dir := trainer.run_dir) is None:
            return
        policies = trainer.callbacks.of_type(ModelCheckpoint)
        for policy in policies:
            policy.note_save(trainer.step)
        info = self._describe() | {"best": policies[0].best_steps}
        keep_last = max(policy.keep_last for policy in policies)
        kept = {step for policy in policies for step in policy.kept_steps}

        def then() -> None:
            if prune:
                store.prune(run_dir, keep_last, kept)

        folder = store.path_of(run_dir, trainer.step)
        arrays = checkpoint.select(trainer.state, None)
        if frozen := checkpoint.select(trainer.state, ["frozen"]):
            info["frozen"] = self._share(folder.parent, frozen)
        own = {name: array for name, array in arrays.items() if name not in frozen}
        self._writer.save(folder, own, info, then)

    def _share(self, shelf: Path, frozen: dict[str, jax.Array]) -> str:
        """Stores frozen weights once, under a name made from their content: hooks may change it."""
        folder = shelf / f"frozen-{fingerprint(frozen)}"
        if folder != self._shared:
            self.wait()  # The last save's pruning must not see a folder that nothing uses yet.
            if processes.on_main(lambda: checkpoint.find_damage(folder)):
                self._writer.save(folder, frozen, {"step": self._trainer.step})
            self._shared = folder
        return folder.name

    def saved_steps(self) -> list[int]:
        """The steps that the run folder has checkpoints for, the same for all processes."""
        run_dir = self._trainer.run_dir
        return processes.on_main(lambda: run_folder.saved_steps(run_dir)) if run_dir else []

    def has_later_than(self, step: int) -> bool:
        """Whether the run in the folder has got past `step`."""
        return max(self.saved_steps(), default=0) > step

    def save_to(self, folder: Path, *, weights_only: bool) -> None:
        """Writes a checkpoint to a folder of the user's choice, and waits for it."""
        trainer, folder = self._trainer, folder.expanduser().resolve()
        processes.on_main(lambda: checkpoint.check_replaceable(folder))
        if weights_only:
            trainer.callbacks.fire("on_save_model")
        info = {"step": trainer.step} if weights_only else self._describe()
        arrays = checkpoint.select(trainer.state, checkpoint.WEIGHTS if weights_only else None)
        self._writer.save(folder, arrays, info)
        self.wait()

    def _describe(self) -> dict[str, Any]:
        trainer = self._trainer
        trainer.catch_up()
        callbacks = trainer.callbacks.collect_state()
        trainer.callbacks.fire("on_save_model")
        return {
            "step": trainer.step,
            "progress": dataclasses.asdict(trainer.progress),
            "loader": trainer.loader.describe(),
            "results": plain_data.encode([trainer.epoch_metrics, trainer.val_results]),
            "callbacks": callbacks,
        }

    def find(self, source: Path, which: int | str) -> Path:
        """The whole checkpoint that `source` and `which` name, the same for all processes."""
        self.wait()
        source = source.expanduser()
        return Path(processes.on_main(lambda: str(store.find(source, which))))

    def resume(self, run_dir: Path) -> None:
        """Loads the run's newest whole checkpoint, if it has one."""
        with contextlib.suppress(CheckpointError):  # A second Ctrl-C leaves a save running.
            self.wait()
        self._shared = None
        step = processes.on_main(lambda: store.prepare_resume(run_dir))
        if step is not None:
            self.load(store.path_of(run_dir, step))
            logger.info("Resuming %s from step %d.", run_dir, step)

    def load(self, folder: Path) -> None:
        """Takes everything from a checkpoint, unless this trainer would go on differently."""
        trainer, info = self._trainer, checkpoint.read_info(folder)
        if "progress" not in info:
            raise ConfigError(f"{folder} holds weights alone. Load it with load_model.")
        if differences := trainer.loader.differences(info["loader"], info["step"]):
            raise ConfigError(
                "\n  ".join([f"{folder} was trained on other batches:", *differences])
                + "\nTo change these, start a new run from its weights: choose another run_dir, "
                "and set model.pretrained to this run or call trainer.load_model."
            )
        trainer.state = checkpoint.restore(folder, trainer.state)
        trainer.set_progress(Progress.from_dict(info["progress"]))
        trainer.epoch_metrics, trainer.val_results = plain_data.decode(info["results"])
        self.is_requested = self.is_due = False
        trainer.callbacks.fire("on_load_model")
        trainer.callbacks.restore_state(info["callbacks"])

    def load_weights(self, folder: Path) -> None:
        """Takes the weights alone from a checkpoint."""
        trainer = self._trainer
        trainer.state = jax.block_until_ready(checkpoint.restore_weights(folder, trainer.state))
        trainer.callbacks.fire("on_load_model")
