"""`Saver`: all that training asks of the checkpoint store. It knows no trainer and no hooks."""

import contextlib
import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxtrain.core.state import TrainState
from jaxtrain.errors import CheckpointError
from jaxtrain.storage import as_path
from jaxtrain.training import processes
from jaxtrain.training.checkpoints import checkpoint, layout, store
from jaxtrain.training.checkpoints.fingerprint import fingerprint


@dataclasses.dataclass(frozen=True)
class Retention:
    """Which checkpoints stay: the newest `keep_last`, and those of `steps`."""

    keep_last: int
    steps: Collection[int]


class Saver:
    """Writes, finds and reads checkpoints. Every process calls it alike and gets the same answers.

    A checkpoint is a state and an `info`: JSON-ready data that holds at least the `step`.
    """

    def __init__(self, run_dir: Path | None) -> None:
        self.run_dir = run_dir
        self._writer = checkpoint.Writer()
        self._frozen_folder: Path | None = None

    def save(self, state: TrainState, info: Mapping[str, Any], retention: Retention | None) -> None:
        """Starts a checkpoint in the run folder, and returns once `state` may be donated.

        When it is whole, those that `retention` does not keep are deleted. None keeps all.
        """
        run_dir = self.run_dir
        assert run_dir is not None

        def prune() -> None:
            if retention is not None:
                store.prune(run_dir, retention.keep_last, retention.steps)

        folder = store.path_of(run_dir, info["step"])
        arrays = checkpoint.select(state, None)
        if frozen := checkpoint.select(state, ["frozen"]):
            info = {**info, "frozen": self._save_frozen(folder.parent, frozen, info["step"])}
        changing = {name: array for name, array in arrays.items() if name not in frozen}
        self._writer.save(folder, changing, info, then=prune)

    def _save_frozen(self, parent: Path, frozen: dict[str, jax.Array], step: int) -> str:
        """Stores frozen weights once, under a name made from their content: hooks may change it."""
        folder = parent / f"frozen-{fingerprint(frozen)}"
        if folder != self._frozen_folder:
            self.wait()  # The last save's pruning must not see a folder that nothing uses yet.
            is_missing_or_damaged = processes.on_main(lambda: checkpoint.find_damage(folder))
            if is_missing_or_damaged:
                self._writer.save(folder, frozen, {"step": step})
            self._frozen_folder = folder
        return folder.name

    def destination(self, path: Path) -> Path:
        """`path` in full, for `save_to`. Raises a ConfigError if saving there would lose files."""
        folder = path.expanduser().resolve()
        processes.on_main(lambda: checkpoint.check_replaceable(folder))
        return folder

    def save_to(
        self, folder: Path, state: TrainState, info: Mapping[str, Any], *, weights_only: bool
    ) -> None:
        """Writes a checkpoint that stands alone to a `destination`, and waits for it."""
        arrays = checkpoint.select(state, checkpoint.WEIGHTS if weights_only else None)
        self._writer.save(folder, arrays, info)
        self.wait()

    def check(self) -> None:
        """Raises the error of a save that has failed, without waiting for one that runs."""
        self._writer.check()

    def wait(self) -> None:
        """Waits for the save in progress, and raises its error if it fails."""
        self._writer.wait()

    def saved_steps(self) -> list[int]:
        """The steps that the run folder has checkpoints for."""
        run_dir = self.run_dir
        return processes.on_main(lambda: layout.saved_steps(run_dir)) if run_dir else []

    def has_later_than(self, step: int) -> bool:
        """Whether the run in the folder has got past `step`."""
        return max(self.saved_steps(), default=0) > step

    def find(self, source: Path, which: int | str) -> Path:
        """The whole checkpoint that is `source`, or is its `latest`, `best` or STEP."""
        self.wait()
        source = source.expanduser()
        return as_path(processes.on_main(lambda: str(store.find(source, which))))

    def prepare_resume(self) -> Path | None:
        """The run's newest whole checkpoint, if any. Only for the holder of the run's lock."""
        run_dir = self.run_dir
        assert run_dir is not None
        with contextlib.suppress(CheckpointError):  # A second Ctrl-C leaves a save running.
            self.wait()
        self._frozen_folder = None
        step = processes.on_main(lambda: store.prepare_resume(run_dir))
        return None if step is None else store.path_of(run_dir, step)

    def read_info(self, folder: Path) -> dict[str, Any]:
        """The `info` of a whole checkpoint."""
        return checkpoint.read_info(folder)

    def read_state(self, folder: Path, like: TrainState) -> TrainState:
        """The state of a whole checkpoint, laid out as `like` is."""
        return checkpoint.restore(folder, like)

    def read_weights(self, folder: Path, into: TrainState) -> TrainState:
        """`into` with the weights of a whole checkpoint."""
        return jax.block_until_ready(checkpoint.restore_weights(folder, into))
