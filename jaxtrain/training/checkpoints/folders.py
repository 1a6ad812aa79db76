"""Checksums, moves and removals of a checkpoint's folder, on a disk or in a bucket."""

import json
import shutil
from pathlib import Path
from typing import Any

from etils.epath.backend import fsspec_backend

from jaxtrain.storage.locks import check_held
from jaxtrain.storage.paths import crc32c_of, is_remote
from jaxtrain.training.checkpoints.layout import COMMIT_FILES, SUMS, beside, existing, is_committed
from jaxtrain.training.run_folder import sync

STEP_METADATA = "_CHECKPOINT_METADATA"
UNFINISHED = "orbax-checkpoint-tmp"


def checksums(folder: Path) -> dict[str, str]:
    """Each file's size and CRC-32C. A bucket lists its own, so nothing is downloaded."""
    if is_remote(folder):
        prefix = f"{folder}/".removeprefix("gs://")
        files = _on_bucket("find", folder, detail=True).items()
        return {name.removeprefix(prefix): f"{x['size']} {x.get('crc32c')}" for name, x in files}
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    return {p.relative_to(folder).as_posix(): f"{p.stat().st_size} {crc32c_of(p)}" for p in paths}


def seal(folder: Path) -> None:
    """Stores the checksums, as Orbax loads flipped bits without a word, and syncs the folder."""
    sums = checksums(folder)
    sums.pop(STEP_METADATA, None)  # Orbax has yet to add the time to it. No restore reads it.
    check_held(folder)
    (folder / SUMS).write_text(json.dumps(sums, indent=0), encoding="utf-8")
    if not is_remote(folder):
        for path in (*folder.rglob("*"), folder):
            sync(path)


def find_damage(folder: Path) -> str | None:
    """What is wrong with a sealed folder, in a few words; None if it is whole."""
    try:
        expected = json.loads((folder / SUMS).read_bytes()).items()
    except (ValueError, AttributeError, RecursionError):
        return f"{SUMS} is itself damaged"
    found = checksums(folder)
    for name, checksum in expected:
        if found.get(name) != checksum:
            return f"{name} does not match its checksum" if name in found else f"{name} is missing"
    return None


def move(source: Path, target: Path) -> None:
    """Moves a checkpoint, so that one of the two places holds it whole at every moment."""
    remove(target)
    if not is_remote(source):
        source.rename(target)
        return
    names = checksums(source)
    last = [name for name in COMMIT_FILES if name in names]
    for name in [*(names.keys() - last), *last]:
        _on_bucket("cp_file", source / name, str(target / name))
    remove(source)


def remove(folder: Path) -> None:
    """Deletes a folder, if it is there. In a bucket it first ceases to count as a checkpoint."""
    check_held(folder)
    if not is_remote(folder):
        shutil.rmtree(folder, ignore_errors=True)
    elif folder.exists():
        for name in reversed(COMMIT_FILES):
            (folder / name).unlink(missing_ok=True)
        folder.rmtree(missing_ok=True)  # type: ignore[attr-defined]


def tidy(folder: Path) -> None:
    """Clears up after a save into `folder`. If it did not end, what it replaced comes back."""
    if not is_committed(folder):
        remove(folder)
    if (old := existing(folder)) != folder:
        move(old, folder)
    for suffix in ("replaced", UNFINISHED):
        remove(beside(folder, suffix))


def _on_bucket(method: str, path: Path, *arguments: Any, **options: Any) -> Any:
    from jaxtrain.storage.buckets import with_retries  # Its client takes a second to import.

    call = getattr(fsspec_backend.fs(path), method)
    return with_retries(path, lambda: call(str(path), *arguments, **options))
