"""The run folder: its lock, and safe writes into it. Imports no JAX."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

from jaxtrain.errors import CheckpointError, ConfigError
from jaxtrain.locks import check_held, locked
from jaxtrain.storage import is_remote
from jaxtrain.training.checkpoints.layout import check_format, stamp

MARKER = "run.json"
_OUR_NAMES = (
    MARKER,
    "config.yaml",
    "metrics.jsonl",
    "tokenizer.json",
    "checkpoints",
    "tensorboard",
    "samples",
)


def is_run(folder: Path) -> bool:
    """Whether `folder` is a run folder. Raises CheckpointError for one of a later format."""
    check_format(folder / MARKER)
    try:
        # Other tools write a `run.json` too. A damaged one is ours if our checkpoints are there.
        is_marked = b'"jaxtrain":' in (folder / MARKER).read_bytes()
    except OSError:
        return False
    return is_marked or any(folder.glob("checkpoints/*/checkpoint.json"))


def claim(folder: Path) -> contextlib.ExitStack:
    """Creates or opens a run folder, and locks it until the result is closed.

    The lock ends with the process, however that dies; see `locked`.
    """
    taken = [name for name in _OUR_NAMES if _exists(folder / name)]
    if taken and not is_run(folder):
        raise ConfigError(
            f"run_dir {folder} is no jaxtrain run, yet it holds "
            f"{', '.join(taken)}, which a run would overwrite. Choose another run_dir."
        )
    held = contextlib.ExitStack()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held.enter_context(locked(folder / ".lock", guards=folder))
        if not is_run(folder):
            write_file(folder / MARKER, json.dumps(stamp()) + "\n")
    except BlockingIOError:
        raise CheckpointError(
            f"{folder} is locked: another run is writing to it. Wait for that one to end, or "
            "choose another run_dir."
        ) from None
    except OSError as error:
        held.close()
        raise ConfigError(f"run_dir {folder} cannot be written: {error}") from error
    return held


def _exists(path: Path) -> bool:
    return path.exists() if is_remote(path) else os.path.exists(path)


def write_file(path: Path, text: str) -> None:
    """Replaces a file in one move, so that a kill leaves either the old or the new."""
    if is_remote(path):
        path.write_text(text, encoding="utf-8")
        return
    check_held(path)
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    sync(partial)
    partial.replace(path)


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    with _opened(path) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def unused_name(path: Path) -> Path:
    """`path`, or `path-2`, `path-3` and so on: the first that does not exist."""
    candidate, number = path, 1
    while candidate.exists():
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
    return candidate
