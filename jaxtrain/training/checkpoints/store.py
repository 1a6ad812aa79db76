"""A run's checkpoints as a set: which to resume from, which to read, and which to delete."""

import contextlib
import logging
import re
import shutil
from collections.abc import Collection
from pathlib import Path

from jaxtrain.errors import CheckpointError, ConfigError
from jaxtrain.training.checkpoints import checkpoint
from jaxtrain.training.checkpoints.layout import saved_steps
from jaxtrain.training.run_folder import is_run, unused_name

logger = logging.getLogger(__name__)


def path_of(run_dir: Path, step: int) -> Path:
    """Where the checkpoint of `step` is written."""
    return run_dir / "checkpoints" / str(step)


def _existing(run_dir: Path, step: int) -> Path:
    # A kill between the two renames that replace a checkpoint leaves only the old one.
    path = path_of(run_dir, step)
    return path if path.exists() else path.with_name(f"{step}.replaced")


def _newest_whole(run_dir: Path) -> tuple[int | None, list[Path]]:
    damaged: list[Path] = []
    for step in reversed(saved_steps(run_dir)):
        path = _existing(run_dir, step)
        if not (damage := checkpoint.find_damage(path)):
            return step, damaged
        logger.warning("The checkpoint %s is damaged: %s.", path, damage)
        damaged.append(path)
    if damaged:
        raise CheckpointError(
            f"Every checkpoint in {run_dir / 'checkpoints'} is damaged, and starting over would "
            "hide that. Restore one from a backup, or choose another run_dir to begin anew."
        )
    return None, damaged


def prepare_resume(run_dir: Path) -> int | None:
    """The newest whole checkpoint's step, if any. Only for the holder of the run's lock.

    Damaged ones that are newer are set aside, and what a killed save left behind is removed.
    """
    step, damaged = _newest_whole(run_dir)
    for path in damaged:
        aside = path.rename(unused_name(path.with_name(f"{path.name}.damaged")))
        logger.warning("It is set aside as %s; the run goes on from step %s.", aside, step)
    for saved in saved_steps(run_dir):
        _existing(run_dir, saved).rename(path_of(run_dir, saved))
    for path in run_dir.glob("checkpoints/*"):
        if re.fullmatch(r"(\d+|frozen-\w+)\.(partial|replaced|deleted)", path.name):
            shutil.rmtree(path)
    return step


def find(source: Path, which: int | str = "latest") -> Path:
    """A whole checkpoint: `source` itself, or the `latest`, `best` or STEP of that run folder.

    Nothing is changed, so the run may be going on.
    """
    if (source / checkpoint.INFO).exists():
        return _whole(source)
    if not is_run(source):
        raise ConfigError(f"{source} is not a run folder or a checkpoint. Check the path.")
    steps = saved_steps(source)
    if which in ("latest", "best") and (newest := _newest_whole(source)[0]) is not None:
        if which == "latest":
            return _existing(source, newest)
        best = checkpoint.read_info(_existing(source, newest))["best"]
        if not best:
            raise ConfigError(
                f"{source} has no best checkpoint: it keeps none, or the monitored key has not "
                "been logged yet. Use the latest."
            )
        which = best[0]
    if str(which) not in map(str, steps):
        choices = ", ".join(["latest", "best", *map(str, steps[-20:])])
        advice = f"Choose from: {choices}." if steps else "It has not saved any yet."
        raise ConfigError(f"{source} has no checkpoint {which!r}. {advice}")
    return _whole(_existing(source, int(which)))


def _whole(path: Path) -> Path:
    if damage := checkpoint.find_damage(path):
        raise CheckpointError(f"The checkpoint {path} is damaged: {damage}. Use another.")
    return path


def prune(run_dir: Path, keep_last: int, keep: Collection[int]) -> None:
    """Deletes all but the newest `keep_last` checkpoints (one at least) and those in `keep`."""
    for step in saved_steps(run_dir)[: -max(keep_last, 1)]:
        if step not in keep:
            # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
            path = _existing(run_dir, step)
            shutil.rmtree(path.rename(path.with_name(f"{step}.deleted")))
    if (shared := [p for p in run_dir.glob("checkpoints/frozen-*") if not p.suffix])[1:]:
        folders = [_existing(run_dir, step) for step in saved_steps(run_dir)]
        with contextlib.suppress(OSError, ValueError):  # An unreadable one might need any.
            used = {checkpoint.read_info(folder).get("frozen") for folder in folders}
            for path in (path for path in shared if path.name not in used):
                shutil.rmtree(path.rename(path.with_suffix(".deleted")))
