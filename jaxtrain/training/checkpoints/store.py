"""A run's checkpoints as a set: which to resume from, which to read, and what to clear away."""

import contextlib
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from jaxtrain.errors import CheckpointError, ConfigError
from jaxtrain.storage.paths import as_path
from jaxtrain.training import processes
from jaxtrain.training.checkpoints import folders
from jaxtrain.training.checkpoints.checkpoint import find_damage, read_info
from jaxtrain.training.checkpoints.layout import INFO, beside, existing, saved_folders
from jaxtrain.training.directions import known_mode
from jaxtrain.training.run_folder import is_run, unused_name

logger = logging.getLogger(__name__)

T = TypeVar("T")
AUTO = "auto"
"""The best checkpoint by a validation figure, if the run has one, and else the latest."""


def prepare_resume(run_dir: Path) -> int | None:
    """The newest whole checkpoint's step, if any. Only for the holder of the run's lock.

    Damaged ones that are newer are set aside, and what a killed save left behind is removed.
    """
    step, damaged = _newest_whole(saved_folders(run_dir))
    for path, damage in damaged.items():
        folders.move(path, aside := unused_name(beside(path, "damaged")))
        logger.warning(
            "The checkpoint %s is damaged: %s. It is set aside as %s. Going back to step %s.",
            *(path, damage, aside.name, step),
        )
    for path in list(run_dir.glob("checkpoints/*")):
        if re.fullmatch(r"deleted|(\d+|frozen-\w+)\.(partial|deleted)", path.name):
            folders.remove(path)
        elif saved := re.fullmatch(r"(\d+|frozen-\w+)(\.replaced|\.orbax-.*)?", path.name):
            folders.tidy(path.with_name(saved[1]))
    return step


def read(source: Path, which: int | str, reader: Callable[[Path], T]) -> T:
    """Calls `reader` on the checkpoint that `find` gives. All processes call it.

    If a live run deletes that checkpoint meanwhile, it finds and reads another.
    """
    while True:
        folder = as_path(processes.on_main(lambda: str(find(source, which))))
        try:
            results = [reader(folder)]
        except Exception:  # Orbax raises a bare one.
            if not find_damage(folder):
                raise
            results = []
        if all(processes.gather(bool(results))):
            return results[0]


def find(source: Path, which: int | str = "latest") -> Path:
    """A whole checkpoint: `source` itself, or that run's `latest`, `best`, `AUTO` or STEP.

    Nothing is changed, so the run may be going on. It may delete the result: prefer `read`.
    """
    if (existing(source) / INFO).exists():
        return _whole(existing(source))
    if not is_run(source):
        raise ConfigError(f"{source} is not a run folder or a checkpoint. Check the path.")
    while True:  # What looks like damage is none if the run has moved on meanwhile.
        saved = saved_folders(source)
        try:
            newest, damaged = (
                _newest_whole(saved) if which in ("latest", "best", AUTO) else (None, {})
            )
            if not damaged or saved == saved_folders(source):
                for path, damage in damaged.items():
                    logger.warning("The checkpoint %s is damaged: %s.", path, damage)
                return _choose(source, saved, newest, which)
        except (OSError, CheckpointError, ConfigError):
            if saved == saved_folders(source):
                raise


def _choose(source: Path, saved: dict[int, Path], newest: int | None, which: int | str) -> Path:
    if newest is not None:
        if which == AUTO:
            return saved[_best_by_validation(saved, newest) or newest]
        if which == "latest":
            return saved[newest]
        if not (best := read_info(saved[newest])["best"]):
            raise ConfigError(
                f"{source} has no best checkpoint: it keeps none, or the monitored key has not "
                "been logged yet. Use the latest."
            )
        which = best[0]
    if str(which) not in map(str, saved):
        choices = ", ".join(["latest", "best", *map(str, list(saved)[-20:])])
        advice = f"Choose from: {choices}." if saved else "It has not saved any yet."
        named = "" if which == AUTO else f" {which!r}"
        raise ConfigError(f"{source} has no checkpoint{named}. {advice}")
    return _whole(saved[int(which)])


def _best_by_validation(saved: dict[int, Path], newest: int) -> int | None:
    info = read_info(saved[newest])
    states = (state for state in info["callbacks"].values() if isinstance(state, dict))
    key, mode = next((state["watching"] for state in states if "ranking" in state), ("", None))
    step = next(iter(info["best"]), None)
    # A stored run may have ranked an accuracy from the lowest up.
    if step not in saved or not str(key).startswith("val/") or known_mode(key) not in (mode, None):
        return None
    if step != newest and (damage := find_damage(saved[step])):
        logger.warning("The best checkpoint, %s, is damaged: %s.", saved[step], damage)
        return None
    return step


def describe(source: Path, folder: Path) -> str:
    """Which of a run's checkpoints `folder` is, in words."""
    info, newest = read_info(folder), max(saved_folders(source), default=0)
    step = info["step"]
    if step >= newest:
        return f"step {step}, the latest" + " and the best" * (info.get("best", [])[:1] == [step])
    with contextlib.suppress(OSError, ValueError, KeyError, CheckpointError):
        if read_info(saved_folders(source)[newest])["best"][:1] == [step]:
            return f"step {step}, the best; the latest is {newest}"
    return f"step {step}; the latest is {newest}"


def _newest_whole(saved: dict[int, Path]) -> tuple[int | None, dict[Path, str]]:
    damaged: dict[Path, str] = {}
    for step, path in reversed(saved.items()):
        if not (damage := find_damage(path)):
            return step, damaged
        damaged[path] = damage
    for path, damage in damaged.items():
        raise CheckpointError(
            f"Every checkpoint in {path.parent} is damaged ({path.name}: {damage}), and starting "
            "over would hide that. Restore one from a backup, or choose another run_dir."
        )
    return None, damaged


def _whole(path: Path) -> Path:
    if damage := find_damage(path):
        raise CheckpointError(f"The checkpoint {path} is damaged: {damage}. Use another.")
    return path


def prune_frozen(run_dir: Path) -> None:
    """Deletes the frozen weights that no checkpoint uses any more."""
    if (shared := [p for p in run_dir.glob("checkpoints/frozen-*") if not p.suffix])[1:]:
        with contextlib.suppress(OSError, ValueError):  # An unreadable one might need any.
            used = {read_info(folder).get("frozen") for folder in saved_folders(run_dir).values()}
            for path in (path for path in shared if path.name not in used):
                folders.remove(path)
