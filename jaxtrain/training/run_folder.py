"""The run folder: its lock, and safe writes into it. Imports no JAX."""

import contextlib
import json
import logging
import os
import re
from collections.abc import Iterator
from pathlib import Path

from jaxtrain import __version__
from jaxtrain.errors import CheckpointError, ConfigError
from jaxtrain.storage.locks import check_held, locked
from jaxtrain.storage.paths import is_remote
from jaxtrain.training.checkpoints.layout import FORMAT, check_format, stamp

logger = logging.getLogger(__name__)

MARKER = "run.json"
_CHECKPOINT_INFOS = "checkpoints/*/checkpoint.json"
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
    """Whether `folder` is a run folder. Raises CheckpointError for one of a later format.

    Other tools write a `run.json` too. Without one of ours, our checkpoints tell.
    """
    marker = _read(folder / MARKER)
    if _is_whole(marker):
        check_format(folder / MARKER)
    if b'"jaxtrain":' in marker:
        return True
    try:
        return any(b'"jaxtrain":' in _read(file) for file in folder.glob(_CHECKPOINT_INFOS))
    except OSError:
        return False


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError:  # A bucket that fails raises no OSError.
        return b""


def _is_whole(marker: bytes) -> bool:
    """Whether `run.json` is undamaged: it may state a later format only with a later version."""
    try:
        stored = json.loads(marker)
        is_later = _numbers(stored["jaxtrain"]) > _numbers(__version__)
        return stored["format"] >= 1 and (stored["format"] <= FORMAT or is_later)
    except (ValueError, LookupError, TypeError, RecursionError):
        return False


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", version)]


def claim(folder: Path) -> contextlib.ExitStack:
    """Creates or opens a run folder, and locks it until the result is closed.

    The lock ends with the process, however that dies; see `locked`.
    """
    taken = [name for name in _OUR_NAMES if _exists(folder / name)]
    if taken and not is_run(folder):
        raise ConfigError(
            f"run_dir {folder} is no jaxtrain run, yet it holds "
            f"{', '.join(taken)}, which a run would overwrite. Choose another run_dir. If it was "
            f"a run whose {MARKER} is lost or damaged, it has no checkpoint: delete the folder."
        )
    held = contextlib.ExitStack()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held.enter_context(locked(folder / ".lock", guards=folder))
        if not _is_whole(_read(folder / MARKER)):
            if taken:
                logger.warning("%s was missing or damaged, and is written again.", folder / MARKER)
            write_file(folder / MARKER, json.dumps(stamp()) + "\n")
    except BlockingIOError:
        raise CheckpointError(
            f"{folder} is locked: another run is writing to it. Wait for that one to end, or "
            "choose another run_dir."
        ) from None
    except BaseException as error:
        held.close()
        if isinstance(error, OSError):
            raise ConfigError(f"run_dir {folder} cannot be written: {error}") from error
        raise
    return held


def _exists(path: Path) -> bool:
    return path.exists() if is_remote(path) else os.path.exists(path)


def write_file(path: Path, content: str | bytes) -> None:
    """Replaces a file in one move, so that a kill leaves either the old or the new."""
    data = content.encode() if isinstance(content, str) else content
    with writing(path):
        if is_remote(path):
            path.write_bytes(data)
            return
        check_held(path)
        partial = path.with_name(f".{path.name}.partial")
        partial.write_bytes(data)
        sync(partial)
        partial.replace(path)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turns an OSError into a CheckpointError that names `path`, as a full disk's does not."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(
            f"{path} cannot be written: {error.strerror or error}. Mend that, and run it again."
        ) from error


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def unused_name(path: Path) -> Path:
    """`path`, or `path-2`, `path-3` and so on: the first that does not exist."""
    candidate, number = path, 1
    while candidate.exists():
        number += 1
        candidate = path.with_name(f"{path.name}-{number}")
    return candidate
