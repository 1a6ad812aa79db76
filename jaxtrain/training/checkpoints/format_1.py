"""Reads checkpoints of format 1, which number their arrays and list SHA-256 sums."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

SUMS = "SHA256SUMS"


def array_keys(names: Iterable[str]) -> dict[str, str]:
    """Orbax's key for each array, given all names in the order of checkpoint.json."""
    return {name: f"a{number}" for number, name in enumerate(names)}


def find_damage(folder: Path) -> str | None:
    """What is wrong with a folder that has `SUMS`, in a few words; None if it is whole."""
    *lines, closing = (folder / SUMS).read_text("utf-8", "replace").splitlines(True) or [""]
    if closing != f"# {hashlib.sha256(''.join(lines).encode()).hexdigest()}\n":
        return f"{SUMS} is itself damaged"
    for line in lines:
        expected, _, name = line.rstrip("\n").partition("  ")
        with (folder / name).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != expected:
                return f"{name} does not match its checksum"
    return None
