"""Moves a trainer into a checkpoint and back, firing the hooks that go with it."""

import dataclasses
import functools
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax

from jaxtrain.errors import ConfigError
from jaxtrain.training import checkpoint, checkpoint_shelf, processes
from jaxtrain.training.callbacks.model_checkpoint import ModelCheckpoint
from jaxtrain.training.progress import Progress

if TYPE_CHECKING:
    from jaxtrain.training.trainer import Trainer

logger = logging.getLogger(__name__)


class Saver:
    """A trainer's link to the disk. `ModelCheckpoint` callbacks decide what it keeps."""

    def __init__(self, trainer: "Trainer") -> None:
        self._trainer = trainer
        self._writer = checkpoint.Writer()
        self.check, self.wait = self._writer.check, self._writer.wait
        self.is_requested = False

    @property
    def is_enabled(self) -> bool:
        """Whether there is a run folder to save into."""
        return self._trainer.run_dir is not None

    def save(self) -> None:
        """Starts a checkpoint in the run folder. Older ones are pruned once it is whole."""
        trainer, self.is_requested = self._trainer, False
        if trainer.run_dir is None:
            return
        info = self._describe()
        policies = trainer.callbacks.of_type(ModelCheckpoint)
        info["best"] = policies[0].best_steps
        prune = functools.partial(
            checkpoint_shelf.prune,
            trainer.run_dir,
            max(policy.keep_last for policy in policies),
            {step for policy in policies for step in policy.kept_steps},
        )
        folder = checkpoint_shelf.path_of(trainer.run_dir, trainer.step)
        self._writer.save(folder, checkpoint.select(trainer.state, None), info, then=prune)

    def save_to(self, folder: Path, *, weights_only: bool) -> None:
        """Writes a checkpoint to a folder of the user's choice, and waits for it."""
        trainer = self._trainer
        is_ours = (folder / checkpoint.INFO).exists()
        if folder.exists() and not is_ours and (folder.is_file() or any(folder.iterdir())):
            raise ConfigError(f"{folder} exists and is no checkpoint. Choose a new folder.")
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
            "callbacks": callbacks,
        }

    def find(self, source: Path, which: int | str) -> Path:
        """The whole checkpoint that `source` and `which` name, the same for all processes."""
        self.wait()
        return Path(processes.on_main(lambda: str(checkpoint_shelf.find(source, which))))

    def resume(self, run_dir: Path) -> bool:
        """Loads the run's newest whole checkpoint. False if it has none."""
        step = processes.on_main(lambda: checkpoint_shelf.prepare_resume(run_dir))
        if step is not None:
            self.load(checkpoint_shelf.path_of(run_dir, step))
            logger.info("Resuming %s from step %d.", run_dir, step)
        return step is not None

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
        trainer.callbacks.fire("on_load_model")
        trainer.callbacks.restore_state(info["callbacks"])

    def load_weights(self, folder: Path) -> None:
        """Takes the weights alone from a checkpoint."""
        trainer = self._trainer
        trainer.state = jax.block_until_ready(checkpoint.restore_weights(folder, trainer.state))
        trainer.callbacks.fire("on_load_model")
