"""Checksums over a folder's files. Orbax itself loads flipped bits without a word."""

import hashlib
from pathlib import Path

from jaxtrain.training.run_folder import sync

SUMS = "SHA256SUMS"


def seal(folder: Path) -> None:
    """Lists every file's hash as `sha256sum` would, and forces all of it onto the disk."""
    paths = sorted(folder.rglob("*"))
    lines = [f"{_hash(p)}  {p.relative_to(folder).as_posix()}\n" for p in paths if p.is_file()]
    listing = "".join(lines)
    (folder / SUMS).write_text(listing + _closing_line(listing), encoding="utf-8")
    for path in (*paths, folder / SUMS, folder):
        sync(path)


def find_damage(folder: Path) -> str | None:
    """What is wrong with a sealed folder, in a few words; None if it is whole."""
    if not (folder / SUMS).is_file():
        return f"{SUMS} is missing"
    *lines, closing = (folder / SUMS).read_text("utf-8", "replace").splitlines(True) or [""]
    if closing != _closing_line("".join(lines)):
        return f"{SUMS} is itself damaged"
    for line in lines:
        expected, _, name = line.rstrip("\n").partition("  ")
        if not (folder / name).is_file():
            return f"{name} is missing"
        if _hash(folder / name) != expected:
            return f"{name} does not match its checksum"
    return None


def _closing_line(listing: str) -> str:
    return f"# {hashlib.sha256(listing.encode()).hexdigest()}\n"


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
