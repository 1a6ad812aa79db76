"""Guessing the legacy encoding of text that is not Unicode, only where the evidence is strong.

charset-normalizer alone confuses the Latin code pages with one another, and has no confidence in
most Japanese, Korean or short Chinese text. So those are recognised by their characters here.
"""

import re

_NON_ASCII = re.compile(r"[^\x00-\x7f]")
_WESTERN_ALPHABETS = ["àâæçéèêëîïôœùûü", "äöüßé", "áéíóúüñ", "áâãàçéêíóôõúü", "àèéìòù", "åäöæøé"]
_WESTERN_SIGNS = set("‘’‚“”„«»‹›–—…•·€£¥¢©®™°±×÷§¶†¡¿ªº¼½¾²´µ\xa0\xad")
# A sign inside a word, or the runs of high bytes that two-byte characters make.
_UNLIKE_WESTERN = re.compile(r"[A-Za-z][£¥¢±¼½¾¡¿º¶][a-z]|[\xa1-\xff]{4}|[¢£¥§©®±µ¶¼½¾][\xa1-\xff]")

# Each national standard keeps its everyday characters in one range of codes.
_HANGUL = ("euc_kr", b"\xb0\xa1", b"\xc8\xfe")
_KANA = ("euc_jp", b"\xa4\xa1", b"\xa5\xf6")
_KANJI = ("euc_jp", b"\xb0\xa1", b"\xcf\xd3")
_SIMPLIFIED = ("gb2312", b"\xb0\xa1", b"\xd7\xf9")
_TRADITIONAL = ("big5", b"\xa4\x40", b"\xc6\x7e")
# The widest codec of each family. Korean and Japanese bytes also spell everyday Chinese
# characters, but not the other way round, so they come first.
_EAST_ASIAN = {
    "cp949": [_HANGUL],
    "cp932": [_KANA, _KANJI],
    "euc_jp": [_KANA, _KANJI],
    "gb18030": [_SIMPLIFIED, _TRADITIONAL],
    "cp950": [_TRADITIONAL],
}


def guess_code_page(sample: bytes) -> str | None:
    """The codec under which `sample` reads as a real language, or None if unsure."""
    if _reads_as_western(sample):
        return "cp1252"
    for codec in _EAST_ASIAN:
        if _reads_as_east_asian(sample, codec):
            return codec

    from charset_normalizer import from_bytes  # Slow to import, and seldom needed.

    alphabets = ["cp1251", "koi8_r", "cp866", "cp1253"]
    best = from_bytes(sample, cp_isolation=alphabets, preemptive_behaviour=False).best()
    mostly_ascii = sum(byte >= 0x80 for byte in sample) < len(sample) / 3
    sure = best and best.chaos < 0.1 and best.coherence > 0.6 and not mostly_ascii
    return best.encoding if best and sure else None


def _reads_as_western(sample: bytes) -> bool:
    """Whether cp1252 gives usual signs, and one language's accents or English with loanwords."""
    text = sample.decode("cp1252", "replace")
    accents = [c.lower() for c in _NON_ASCII.findall(text) if c not in _WESTERN_SIGNS]
    if _UNLIKE_WESTERN.search(text) or len(accents) > len(text) / 4:
        return False
    english = text.count(" the ") >= len(accents) / 4
    alphabets = ["".join(_WESTERN_ALPHABETS)] if english else _WESTERN_ALPHABETS
    foreign = min(sum(accent not in alphabet for accent in accents) for alphabet in alphabets)
    return foreign <= len(accents) / 50


def _reads_as_east_asian(sample: bytes, codec: str) -> bool:
    try:
        letters = [c for c in _NON_ASCII.findall(sample.decode(codec)) if c.isalpha()][:2000]
    except UnicodeDecodeError:
        return False
    ranges = _EAST_ASIAN[codec]
    if len(letters) < 16 or (_KANA in ranges and _share(letters, [_KANA]) < 0.2):
        return False
    return _share(letters, ranges) >= (0.95 if _HANGUL in ranges else 0.85)


def _share(letters: list[str], ranges: list[tuple[str, bytes, bytes]]) -> float:
    inside = sum(
        any(low <= letter.encode(codec, "ignore") <= high for codec, low, high in ranges)
        for letter in letters
    )
    return inside / len(letters)
