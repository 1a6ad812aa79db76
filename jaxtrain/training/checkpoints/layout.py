"""The format's number, and where checkpoints are in a run folder. Imports no JAX."""

import json
import re
from pathlib import Path
from typing import Any

from jaxtrain import __version__
from jaxtrain.errors import CheckpointError
from jaxtrain.storage.paths import is_remote

FORMAT = 2
INFO = "checkpoint.json"
SUMS = "checksums.json"
COMMIT_FILES = (SUMS, "SHA256SUMS", "commit_success.txt")
"""A bucket has no rename, so a checkpoint there counts once it has one of these, written last."""


def stamp() -> dict[str, Any]:
    """The keys that say who wrote a folder or a checkpoint."""
    return {"format": FORMAT, "jaxtrain": __version__}


def check_format(file: Path) -> None:
    """Refuses a JSON file stamped with a later format. Damage is for the caller to find."""
    try:
        stored = json.loads(file.read_bytes())
        newer = stored["format"] > FORMAT
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return
    if newer:
        raise CheckpointError(
            f"{file.parent} has format {stored['format']}, written by jaxtrain "
            f"{stored.get('jaxtrain', '(version unknown)')}. This is jaxtrain {__version__}, "
            f"which reads formats up to {FORMAT}. Upgrade jaxtrain to open it."
        )


def path_of(run_dir: Path, step: int) -> Path:
    """Where the checkpoint of `step` is written."""
    return run_dir / "checkpoints" / str(step)


def beside(folder: Path, suffix: str) -> Path:
    """The path `FOLDER.suffix`."""
    return folder.with_name(f"{folder.name}.{suffix}")


def is_committed(folder: Path) -> bool:
    """Whether a save into `folder` has ended."""
    if is_remote(folder):
        return any((folder / name).exists() for name in COMMIT_FILES)
    return folder.exists()


def existing(folder: Path) -> Path:
    """`folder`, or where its checkpoint waits while a save replaces it."""
    replaced = beside(folder, "replaced")
    return replaced if not is_committed(folder) and is_committed(replaced) else folder


def saved_folders(run_dir: Path) -> dict[int, Path]:
    """A run's checkpoints by step, damaged or not, oldest first."""
    names = {path.name.removesuffix(".replaced") for path in run_dir.glob("checkpoints/*")}
    steps = sorted(int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name))
    folders = {step: existing(path_of(run_dir, step)) for step in steps}
    return {step: f for step, f in folders.items() if not is_remote(f) or is_committed(f)}


def saved_steps(run_dir: Path) -> list[int]:
    """The steps that a run has checkpoints for, damaged or not, oldest first."""
    return list(saved_folders(run_dir))
