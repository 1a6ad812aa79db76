"""`Saver`: all that training asks of the checkpoint store. It knows no trainer and no hooks."""

import contextlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxtrain.core.states import States
from jaxtrain.errors import CheckpointError, ConfigError
from jaxtrain.training import processes, run_folder
from jaxtrain.training.checkpoints import checkpoint, folders, layout, store
from jaxtrain.training.checkpoints.fingerprint import fingerprint
from jaxtrain.training.checkpoints.writer import DELETED, Retention, Writer


class Saver:
    """Writes and finds checkpoints. Every process calls it alike and gets the same answers.

    A checkpoint is a state and an `info`: JSON-ready data that holds at least the `step`.
    """

    def __init__(self, run_dir: Path | None) -> None:
        self.run_dir = run_dir
        self._writer = Writer()
        self.check, self.wait = self._writer.check, self._writer.wait
        self._frozen_folder: Path | None = None

    def save(self, state: States, info: Mapping[str, Any], retention: Retention | None) -> None:
        """Starts a checkpoint in the run folder, and returns once `state` may be donated.

        When it is whole, those that `retention` does not keep are deleted. None keeps all.
        """
        run_dir = self.run_dir
        assert run_dir is not None
        folder = layout.path_of(run_dir, info["step"])

        def clear_up() -> None:
            folders.remove(folder.with_name(DELETED))
            store.prune_frozen(run_dir)

        processes.on_main(lambda: _raise_format(run_dir))
        arrays, info = checkpoint.select(state, None), {**info, **checkpoint.describe_states(state)}
        if frozen := checkpoint.select(state, ["frozen"]):
            info = {**info, "frozen": self._save_frozen(folder.parent, frozen, info["step"])}
        changing = {name: array for name, array in arrays.items() if name not in frozen}
        self._writer.save(folder, changing, info, retention, then=clear_up)

    def _save_frozen(self, parent: Path, frozen: dict[str, jax.Array], step: int) -> str:
        """Stores frozen weights once, under a name made from their content: hooks may change it."""
        folder = parent / f"frozen-{fingerprint(frozen)}"
        if folder != self._frozen_folder:
            self.wait()  # The last save's pruning must not see a folder that nothing uses yet.
            # One of format 1 is written anew, so that plain Orbax finds these by their paths too.
            sums = folder / layout.SUMS
            if processes.on_main(lambda: not sums.exists() or checkpoint.find_damage(folder)):
                self._writer.save(folder, frozen, {"step": step})
            self._frozen_folder = folder
        return folder.name

    def destination(self, path: Path, *, weights_only: bool = False) -> Path:
        """`path` in full, for `save_to`. Raises a ConfigError if saving there would lose files."""
        folder = path.expanduser().resolve()
        processes.on_main(lambda: _check_replaceable(folder, weights_only))
        return folder

    def save_to(
        self, folder: Path, state: States, info: Mapping[str, Any], *, weights_only: bool
    ) -> None:
        """Writes a checkpoint that stands alone to a `destination`, and waits for it."""
        arrays = checkpoint.select(state, checkpoint.WEIGHTS if weights_only else None)
        self._writer.save(folder, arrays, {**info, **checkpoint.describe_states(state)})
        self.wait()

    def saved_steps(self) -> list[int]:
        """The steps that the run folder has checkpoints for."""
        run_dir = self.run_dir
        return processes.on_main(lambda: layout.saved_steps(run_dir)) if run_dir else []

    def has_later_than(self, step: int) -> bool:
        """Whether the run in the folder has got past `step`."""
        return max(self.saved_steps(), default=0) > step

    def read(self, source: Path, which: int | str, reader: Callable[[Path], Any]) -> Any:
        """As `store.read`, once the save in progress has ended."""
        self.wait()
        return store.read(source.expanduser(), which, reader)

    def prepare_resume(self) -> Path | None:
        """The run's newest whole checkpoint, if any. Only for the holder of the run's lock."""
        run_dir = self.run_dir
        assert run_dir is not None
        with contextlib.suppress(CheckpointError):  # A second Ctrl-C leaves a save running.
            self.wait()
        self._frozen_folder = None
        step = processes.on_main(lambda: store.prepare_resume(run_dir))
        return None if step is None else layout.path_of(run_dir, step)


def _raise_format(run_dir: Path) -> None:
    """Raises the run's format number, so that older versions refuse its new checkpoints."""
    marker, stored = run_dir / run_folder.MARKER, {}
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        stored = dict(json.loads(marker.read_bytes()))
    if stored.get("format") != layout.FORMAT:
        run_folder.write_file(marker, json.dumps(stored | layout.stamp()) + "\n")


def _check_replaceable(folder: Path, weights_only: bool) -> None:
    """Refuses to save over anything but an empty folder, or a checkpoint and nothing else."""
    names = {path.name for path in folder.glob("*")}
    ours = {layout.INFO, "arrays", folders.STEP_METADATA, *layout.COMMIT_FILES}
    needed = {layout.INFO, "arrays"} if layout.is_committed(folder) else {folders.STEP_METADATA}
    if folder.is_file() or (names and not needed <= names <= ours):
        raise ConfigError(
            f"{folder} holds files that are no part of a checkpoint, and saving would delete "
            "them. Choose a new folder."
        )
    if (
        weights_only
        and layout.INFO in names
        and b'"progress"' in (folder / layout.INFO).read_bytes()
    ):
        raise ConfigError(
            f"{folder} is a checkpoint, and saving the weights alone there would delete its "
            "optimizer's state. Choose a new folder."
        )
