"""A text file's encoding: the one that the user names, or the one that chardet finds."""

import codecs
import io
import logging
from pathlib import Path

import chardet

from jaxtrain.data.files.content import open_bytes
from jaxtrain.errors import ConfigError, DataError

logger = logging.getLogger(__name__)

_BLOCK_BYTES = 4096
_SAMPLE_BYTES = 32 << 20
# Right answers have had 0.05 or more, and UTF-8 with a bad byte 0.025 or less.
_MIN_CONFIDENCE = 0.04

_UNKNOWN_BINARY = "application/octet-stream"
_MARKED = ["utf-8-sig", "utf-16", "utf-32"]  # chardet's names for text with a byte order mark.
_UNICODE = [*_MARKED, "ascii", "utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
# Rarer encodings would win by chance on short texts. HZ and UTF-7 would alter plain ASCII.
_LEGACY = [
    *("gb18030", "big5hkscs", "cp932", "euc_jis_2004", "iso2022_jp_2", "cp949", "cp874"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("iso8859-2", "iso8859-5", "koi8-r", "cp866", "mac-roman"),
]
# Stored runs' fingerprints rest on these codecs, which read a few signs unlike chardet's.
_READ_AS = {"ascii": "utf-8", "big5hkscs": "cp950", "euc_jis_2004": "euc_jp"}

_BAD_BYTES = "\udfff"  # Half of a surrogate pair, which no valid text holds.
codecs.register_error("jaxtrain.mark", lambda error: (_BAD_BYTES, error.end))  # type: ignore[attr-defined]


def choose_encoding(path: Path, encoding: str = "auto") -> tuple[str, bool]:
    """The codec to read `path` with, and whether it is a guess.

    A byte order mark decides; else `encoding`; else, for "auto", the content.

    Raises:
        DataError: The file is not text, or its encoding is unclear.
        ConfigError: `encoding` names no text encoding.
    """
    named = None if encoding == "auto" else _codec_name(encoding)
    with open_bytes(path) as file:
        start = file.read(_BLOCK_BYTES if named else _SAMPLE_BYTES)
    # chardet weighs only 16 KB, and takes GBK behind that much ASCII for cp1252.
    plain = 0 if start.isascii() else len(start) - len(start.lstrip(bytes(range(128))))
    found = chardet.detect(
        start[plain - plain % _BLOCK_BYTES :].removesuffix(b"\x1a"),  # Windows's `copy` adds it.
        max_bytes=_SAMPLE_BYTES,
        include_encodings=_UNICODE if named else _UNICODE + _LEGACY,
        no_match_encoding=None,
        prefer_superset=False,
        compat_names=False,
    )
    codec, kind = found["encoding"], found["mime_type"]
    # Control bytes alone do not overrule the user, since a log in colour has many.
    if codec is None and found["confidence"] and not (named and kind == _UNKNOWN_BINARY):
        raise DataError(
            f"{path} is a binary file ({kind}), not text. Save it as plain text, or a table as "
            "CSV. If it is text, set `encoding:`. Ready-made tokens end in .bin, .npy or .pt."
        )
    if codec in _MARKED:
        return codec, False
    if named in ("utf-16", "utf-32"):  # Without a mark, these names leave the byte order open.
        return codec if codec == f"{named}-be" else f"{named}-le", False
    if named:
        return named, False
    if codec is None or found["confidence"] < _MIN_CONFIDENCE:
        raise DataError(
            f"{path} line {first_bad_line(path, 'utf-8')} is not UTF-8, and the encoding is "
            "unclear. Repair that line, or set `encoding:` (gb18030, big5, shift_jis, cp1252, ...)."
        )
    codec = _READ_AS.get(codec, codec)
    return codec, codec != "utf-8"


def announce_guess(path: Path, codec: str) -> None:
    """Tells the user that an encoding was guessed, and how to overrule it."""
    logger.warning("Reading %s as %s, a guess. Set `encoding:` if that is wrong.", path, codec)


def first_bad_line(path: Path, codec: str) -> int:
    """The number of the first line that `codec` cannot decode."""
    line = 1
    with open_bytes(path) as file, io.TextIOWrapper(file, codec, "jaxtrain.mark") as reader:
        while chunk := reader.read(_BLOCK_BYTES):
            good, bad, _ = chunk.partition(_BAD_BYTES)
            line += good.count("\n")
            if bad:
                break
    return line


def _codec_name(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise ConfigError(
            f"unknown encoding {encoding!r}. Use auto, or a name such as utf-8, gb18030 or cp1252."
        ) from None
    return codecs.lookup(encoding).name
