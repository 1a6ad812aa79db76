"""Reading any text file as a stream of clean text. Every reader of data files starts here."""

import io
from collections.abc import Iterator
from pathlib import Path

from jaxtrain.data.files.content import open_bytes
from jaxtrain.data.files.encoding import announce_guess, choose_encoding, first_bad_line
from jaxtrain.errors import DataError

_CHUNK_CHARS = 1 << 16


def read_text(path: Path, encoding: str = "auto") -> Iterator[str]:
    """Yields a file's text in chunks, with LF line ends and no byte order mark.

    The file may be compressed. The chunks depend on the text alone, not on how it was saved. A
    guessed encoding is logged.

    Raises:
        DataError: The file is unreadable or binary, or its encoding is unclear or wrong.
    """
    codec, guessed = choose_encoding(path, encoding)
    if guessed:
        announce_guess(path, codec)
    yield from decode_text(path, codec)


def decode_text(path: Path, codec: str) -> Iterator[str]:
    """As `read_text`, for a codec that `choose_encoding` has given."""
    try:
        with open_bytes(path) as file, io.TextIOWrapper(file, codec, newline=None) as reader:
            chunk = reader.read(1).removeprefix("\ufeff")
            chunk += reader.read(_CHUNK_CHARS - len(chunk))
            line = 1
            while chunk:
                if "\0" in chunk:
                    line += chunk.count("\n", 0, chunk.index("\0"))
                    raise DataError(
                        f"{path} line {line} has a NUL, as only a binary file does. Repair that "
                        "line, or set `encoding:` to the file's real encoding."
                    )
                yield chunk
                line += chunk.count("\n")
                chunk = reader.read(_CHUNK_CHARS)
    except UnicodeError as error:
        raise DataError(
            f"{path} line {first_bad_line(path, codec)} is not valid {codec}. Repair that line, "
            "or set `encoding:` to the file's real encoding."
        ) from error
