"""The format's number, and where checkpoints are in a run folder. Imports no JAX."""

import json
import re
from pathlib import Path
from typing import Any

from jaxtrain import __version__
from jaxtrain.errors import CheckpointError

FORMAT = 1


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


def saved_steps(folder: Path) -> list[int]:
    """The steps that a run has checkpoints for, whole or not, oldest first."""
    names = {path.name.removesuffix(".replaced") for path in folder.glob("checkpoints/*")}
    return sorted(int(name) for name in names if re.fullmatch("0|[1-9][0-9]*", name))
