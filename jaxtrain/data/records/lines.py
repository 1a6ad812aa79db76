"""What every reader of records shares: lines of bounded length, and rows that know their place."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxtrain.data.files.text import read_text
from jaxtrain.errors import DataError

MAX_RECORD_CHARS = 1 << 24


class BadRecord(Exception):
    """One unusable record, which may be skipped. The text goes on from "FILE line N"."""


class Misread(BadRecord):
    """A record that would not mean what its file does. It is never just skipped."""


class NoShape(BadRecord):
    """A row whose fields make no record."""


class Row(NamedTuple):
    """A record as a file holds it, or a `BadRecord`. `place` is such as "line 3"."""

    place: str
    value: Any


def check_length(length: int, path: Path, line: int, limit: int | None = None) -> None:
    """Raises a DataError if the record that starts at `line` is past the limit."""
    if length > (limit := limit or MAX_RECORD_CHARS):
        raise DataError(
            f"{path} line {line} starts a record of over {limit:,} characters. Split "
            "it, or save running text as .txt."
        )


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Yields lines with their ends. Unlike `str.splitlines`, it never cuts at U+2028.

    Files that were joined keep their byte order marks, and Windows's `copy` ends them with a
    Ctrl-Z. Both are dropped.
    """
    start: list[str] = []
    size, number = 0, 1
    for chunk in read_text(path, encoding):
        *ends, rest = chunk.split("\n")
        for end in ends:
            check_length(size + len(end), path, number)
            yield "".join([*start, end, "\n"]).removeprefix("\ufeff")
            start, size, number = [], 0, number + 1
        start.append(rest)
        size += len(rest)
        check_length(size, path, number)
    if last := "".join(start).removeprefix("\ufeff").removesuffix("\x1a"):
        yield last
