"""Reading any text file as a stream of clean text. Every reader of data files starts here."""

import io
import logging
from collections.abc import Iterator
from pathlib import Path

from jaxtrain.data.files.content import open_bytes
from jaxtrain.data.files.encoding import choose_encoding, first_bad_line, require_text
from jaxtrain.errors import DataError

logger = logging.getLogger(__name__)

_CHUNK_CHARS = 1 << 16


def read_text(path: Path, encoding: str = "auto") -> Iterator[str]:
    """Yields a file's text in chunks, with LF line ends and no byte order mark.

    The file may be gzipped. The chunks depend on the text alone, not on how it was saved. A
    guessed encoding is logged.

    Raises:
        DataError: The file is unreadable or binary, or its encoding is unclear or wrong.
    """
    codec, guessed = choose_encoding(path, encoding)
    if guessed:
        announce_guess(path, codec)
    try:
        with open_bytes(path) as file, io.TextIOWrapper(file, codec, newline=None) as reader:
            chunk = reader.read(1).removeprefix("\ufeff")
            chunk += reader.read(_CHUNK_CHARS - len(chunk))
            line = 1
            while chunk:
                require_text(path, chunk, line)
                yield chunk
                line += chunk.count("\n")
                chunk = reader.read(_CHUNK_CHARS)
    except UnicodeError as error:
        raise DataError(
            f"{path} line {first_bad_line(path, codec)} is not valid {codec}. Repair that line, "
            "or set `encoding:` to the file's real encoding."
        ) from error


def announce_guess(path: Path, codec: str) -> None:
    """Tells the user that an encoding was guessed, and how to overrule it."""
    logger.warning("Reading %s as %s, a guess. Set `encoding:` if that is wrong.", path, codec)
