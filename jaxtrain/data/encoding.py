"""Telling a text file's encoding from its bytes, or refusing to."""

import codecs
import re
from pathlib import Path

from jaxtrain.data.files import open_bytes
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
# Each is the widest of its family: gb18030 holds GBK, cp950 Big5, cp932 Shift-JIS, cp949 EUC-KR.
_LEGACY = ["gb18030", "cp950", "cp932", "euc_jp", "cp949", "cp1251", "koi8_r", "cp1253"]
_WESTERN_ALPHABETS = ["àâæçéèêëîïôœùûü", "äöüßé", "áéíóúüñ", "áâãàçéêíóôõúü", "àèéìòù", "åäöæøé"]
_WESTERN_SIGNS = set("‘’‚“”„«»‹›–—…•·€£¥¢©®™°±×÷§¶†¡¿ªº¼½¾²´µ\xa0\xad")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_NON_ASCII = re.compile(r"[^\x00-\x7f]")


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
            raise DataError(f"{path} is a binary file ({what}), not text. Save it as plain text.")
    for mark, codec in _BOMS.items():
        if head.startswith(mark):
            return codec, False
    if encoding in ("utf-16", "utf-32"):  # Without a mark, these names leave the byte order open.
        return _guess_wide(head, [f"{encoding}-le", f"{encoding}-be"]) or f"{encoding}-le", False
    if encoding != "auto":
        return encoding, False
    if (b"\0" in head or not _is_text(head, "utf-8")) and (wide := _guess_wide(head, _WIDE)):
        return wide, True
    if looks_binary(head.decode("latin-1")):
        raise binary_error(path)
    if b"\x1b$B" in head and head.isascii():
        return "iso2022_jp", True
    line = first_bad_line(path, "utf-8")
    return ("utf-8", False) if line is None else (_guess_legacy(path, line), True)


def looks_binary(text: str) -> bool:
    """Whether `text` has a NUL, or more control characters than any prose or log."""
    return "\0" in text or len(_CONTROL.findall(text)) > 2 + len(text) // 50


def binary_error(path: Path) -> DataError:
    """The refusal of a file that `looks_binary`."""
    return DataError(
        f"{path} is a binary file, not text: it has NUL or other control bytes. Save it as UTF-8 "
        "text, or set `encoding:` if it is text. Ready-made tokens end in .bin, .npy or .pt."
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


def _is_text(head: bytes, codec: str) -> bool:
    try:
        return not looks_binary(codecs.getincrementaldecoder(codec)().decode(head))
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
    if len(_NON_ASCII.findall(as_utf8)) - bad >= bad:
        raise DataError(
            f"{path} is mostly UTF-8, but line {line} has a byte that is not. Repair that line, or "
            "set `encoding:` if the file is in another encoding."
        )
    if codec := "cp1252" if _reads_as_western(sample) else _guess_by_language(sample):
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


def _reads_as_western(sample: bytes) -> bool:
    """Whether cp1252 gives one language's accents and usual signs.

    charset-normalizer often takes such text for a neighbouring code page, with wrong accents.
    """
    text = sample.decode("cp1252", "replace")
    accents = [c.lower() for c in _NON_ASCII.findall(text) if c not in _WESTERN_SIGNS]
    sign_inside_word = re.search(r"[A-Za-z][£¥¢±¼½¾¡¿º¶][a-z]", text)
    if sign_inside_word or re.search(r"[\xa1-\xff]{4}", text) or len(accents) > len(text) / 4:
        return False
    return any(set(accents) <= set(alphabet) for alphabet in _WESTERN_ALPHABETS)


def _guess_by_language(sample: bytes) -> str | None:
    from charset_normalizer import from_bytes  # Slow to import, and UTF-8 never needs it.

    matches = from_bytes(sample, cp_isolation=_LEGACY, preemptive_behaviour=False)
    best = matches.best()
    return best.encoding if best and best.chaos < 0.1 and best.coherence > 0.1 else None
