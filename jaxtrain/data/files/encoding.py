"""Telling a text file's encoding from its bytes, or refusing to."""

import codecs
import re
from pathlib import Path

from jaxtrain.data.files.code_pages import guess_code_page
from jaxtrain.data.files.content import open_bytes
from jaxtrain.errors import ConfigError, DataError

_BLOCK = 1 << 16
_BOMS = {  # The mark of UTF-32-LE starts with that of UTF-16-LE, so the order matters.
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
    "\ufeff".encode("gb18030"): "gb18030",
}
_CONTAINERS = {
    b"%PDF-": "a PDF",
    b"{\\rtf": "an RTF document",
    b"PK\x03\x04": "a zip archive, Office document or EPUB",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
}
_WIDE = ["utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"]
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")


def choose_encoding(path: Path, encoding: str = "auto") -> tuple[str, bool]:
    """The codec to read `path` with, and whether it is a guess.

    A byte order mark decides; else `encoding`; else, for "auto", the content.

    Raises:
        DataError: The file is not text, or its encoding is unclear.
        ConfigError: `encoding` names no text encoding.
    """
    if encoding != "auto":
        encoding = _codec_name(encoding)
    with open_bytes(path) as file:
        head = file.read(_BLOCK)
    for magic, what in _CONTAINERS.items():
        if head.startswith(magic):
            raise DataError(
                f"{path} is a binary file ({what}), not text. Save it as plain text, or a table "
                "as CSV."
            )
    for mark, codec in _BOMS.items():
        if head.startswith(mark):
            return codec, False
    if encoding in ("utf-16", "utf-32"):  # Without a mark, these names leave the byte order open.
        return _guess_wide(head, [f"{encoding}-le", f"{encoding}-be"]) or f"{encoding}-le", False
    if encoding != "auto":
        return encoding, False
    if (b"\0" in head or not _is_text(head, "utf-8")) and (wide := _guess_wide(head, _WIDE)):
        return wide, True
    require_text(path, head.decode("latin-1"))
    if b"\x1b$B" in head and head.isascii():
        return "iso2022_jp", True
    line = first_bad_line(path, "utf-8")
    return ("utf-8", False) if line is None else (_guess_legacy(path, line), True)


def require_text(path: Path, text: str, first_line: int = 1) -> None:
    """Raises `DataError` if `text`, the part of `path` from `first_line` on, is binary."""
    if control := _binary_mark(text):
        line = first_line + text.count("\n", 0, text.index(control))
        raise DataError(
            f"{path} is a binary file, not text: line {line} has the control byte "
            f"{ord(control):#04x}. If it is text, repair that line or set `encoding:`. "
            "Ready-made tokens end in .bin, .npy or .pt."
        )


def first_bad_line(path: Path, codec: str) -> int | None:
    """The number of the first line that `codec` cannot decode, if any."""
    decoder = codecs.getincrementaldecoder(codec)()
    feeds = returns = 0  # A file ends its lines with LF, CR or both.
    with open_bytes(path) as file:
        while True:
            block, failed = file.read(_BLOCK), False
            try:
                text = decoder.decode(block, final=not block)
            except UnicodeDecodeError as error:
                text, failed = error.object[: error.start].decode(codec, "ignore"), True
            feeds, returns = feeds + text.count("\n"), returns + text.count("\r")
            if failed or not block:
                return max(feeds, returns) + 1 if failed else None


def _codec_name(encoding: str) -> str:
    try:
        "a".encode(encoding)
    except (LookupError, ValueError):
        raise ConfigError(
            f"unknown encoding {encoding!r}. Use auto, or a name such as utf-8, gb18030 or cp1252."
        ) from None
    return codecs.lookup(encoding).name


def _binary_mark(text: str) -> str | None:
    """A NUL, or the first of more control characters than any prose or log has."""
    if "\0" in text:
        return "\0"
    controls = _CONTROL.findall(text, 0, 4096)
    return controls[0] if len(controls) > 2 + min(len(text), 4096) // 50 else None


def _is_text(head: bytes, codec: str) -> bool:
    try:
        return not _binary_mark(codecs.getincrementaldecoder(codec)().decode(head))
    except UnicodeDecodeError:
        return False


def _guess_wide(head: bytes, choices: list[str]) -> str | None:
    """Most bytes decode as UTF-16 somehow, so look for the spaces and punctuation of real text."""
    for codec in choices:
        if _is_text(head, codec):
            text = head.decode(codec, "ignore")
            breaks = sum(map(text.count, " \n\r\t,，。"))
            unprintable = sum(not (c.isprintable() or c.isspace()) for c in text)
            if breaks > max(len(text) / 100, 4 * unprintable) or (text and text.isascii()):
                return codec
    return None


def _guess_legacy(path: Path, line: int) -> str:
    sample = _non_ascii_lines(path)
    as_utf8 = sample.decode("utf-8", "replace")
    bad = as_utf8.count("\ufffd")
    if sum(not character.isascii() for character in as_utf8) - bad >= bad:
        raise DataError(
            f"{path} is mostly UTF-8, but line {line} has a byte that is not. Repair that line, or "
            "set `encoding:` if the file is in another encoding."
        )
    if codec := guess_code_page(sample):
        return codec
    raise DataError(
        f"{path} is not UTF-8 (see line {line}) and its encoding is unclear. Set `encoding:` "
        "(gb18030, big5, shift_jis, cp1252, cp1250, ...), or save the file as UTF-8."
    )


def _non_ascii_lines(path: Path) -> bytes:
    """The first lines that tell encodings apart, however much ASCII comes before them."""
    sample = bytearray()
    with open_bytes(path) as file:
        while len(sample) < _BLOCK and (block := file.read(_BLOCK) + file.readline(_BLOCK)):
            if not block.isascii():
                sample += b"".join(line for line in block.splitlines(True) if not line.isascii())
    # No supported encoding uses a byte below "0" inside a character, so this cut splits none.
    whole = re.match(rb"(?s).*[\x00-\x2f]", sample) if len(sample) >= _BLOCK else None
    return bytes(whole[0] if whole else sample)
