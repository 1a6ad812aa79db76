"""Reading any text file as a stream of clean text. Every reader of data files starts here."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

from jaxtrain.data.files.content import open_bytes
from jaxtrain.data.files.encoding import announce_guess, choose_encoding, first_bad_line
from jaxtrain.errors import DataError

_CHUNK_CHARS = 1 << 16
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")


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
    yield from decode_text(path, codec)


def decode_text(path: Path, codec: str) -> Iterator[str]:
    """As `read_text`, for a codec that `choose_encoding` has given."""
    try:
        with open_bytes(path) as file, io.TextIOWrapper(file, codec, newline=None) as reader:
            chunk = reader.read(1).removeprefix("\ufeff")
            chunk += reader.read(_CHUNK_CHARS - len(chunk))
            line = 1
            while chunk:
                _require_text(path, chunk, line)
                yield chunk
                line += chunk.count("\n")
                chunk = reader.read(_CHUNK_CHARS)
    except UnicodeError as error:
        raise DataError(
            f"{path} line {first_bad_line(path, codec)} is not valid {codec}. Repair that line, "
            "or set `encoding:` to the file's real encoding."
        ) from error


def _require_text(path: Path, text: str, first_line: int) -> None:
    """Refuses a NUL, or more control characters than any prose or log has."""
    start = text[:4096]
    controls = _CONTROL.findall(start)
    if "\0" in text:
        control = "\0"
    elif len(controls) > 2 + len(start) // 50:
        control = controls[0]
    else:
        return
    line = first_line + text.count("\n", 0, text.index(control))
    raise DataError(
        f"{path} is a binary file, not text: line {line} has the control byte "
        f"{ord(control):#04x}. If it is text, repair that line or set `encoding:`. "
        "Ready-made tokens end in .bin, .npy or .pt."
    )
