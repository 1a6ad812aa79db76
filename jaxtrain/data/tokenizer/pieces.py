"""Tokenizing a long text in pieces, with the tokens that it would have as a whole."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice

from jaxtrain.data.tokenizer.tokenizer import Tokenizer

_PIECE_CHARS = 1 << 14
_BATCH_CHARS = 1 << 19
_LONGEST_PIECE = 1 << 20
_CONTEXT_CHARS = 128
_TRIES = 32
_WORD_END = re.compile(r"(?<=\S)(?=\s)|(?<=[^\W\d])(?=[\W\d])|(?<=\d)(?=\D)")


def encode_chunks(
    tokenizer: Tokenizer, chunks: Iterable[str], threads: int = 1
) -> Iterator[list[int]]:
    """Yields lists that join into `tokenizer.encode("".join(chunks))`, in bounded memory.

    Each piece is encoded behind the text that precedes it, whose tokens are then dropped, so a
    tokenizer that marks the start of its input (as SentencePiece does) marks only the real start.
    The bound on memory is shared between so many `threads` that do this at once.
    """
    pieces = _cut(tokenizer, chunks)
    while True:
        texts, skips, size = [], [], 0
        for text, skip in pieces:
            texts.append(text)
            skips.append(skip)
            if (size := size + len(text)) >= _BATCH_CHARS // threads:
                break
        if not texts:
            return
        for ids, skip in zip(tokenizer.encode_batch(texts), skips, strict=True):
            yield ids[skip:]


def _cut(tokenizer: Tokenizer, chunks: Iterable[str]) -> Iterator[tuple[str, int]]:
    """Yields each piece behind its context, with the number of tokens in that context."""
    text, skip, searched = "", 0, _PIECE_CHARS
    for chunk in chunks:
        text += chunk
        while (end := len(text) - _CONTEXT_CHARS) > searched:
            word_ends = (match.start() for match in _WORD_END.finditer(text, searched, end))
            cut = _first_safe(tokenizer, text, word_ends)
            if cut is None and end > _LONGEST_PIECE:
                cut = _first_safe(tokenizer, text, range(searched, end)) or end
            if cut is None:
                searched = end
                break
            yield text[:cut], skip
            text, searched = text[cut - _CONTEXT_CHARS :], _PIECE_CHARS
            skip = len(tokenizer.encode(text[:_CONTEXT_CHARS]))
    if text:
        yield text, skip


def _first_safe(tokenizer: Tokenizer, text: str, cuts: Iterable[int]) -> int | None:
    """The first cut where what follows leaves the tokens before it as they are."""
    for cut in islice(cuts, _TRIES):
        start = cut - _CONTEXT_CHARS
        before, across = tokenizer.encode_batch(
            [text[start:cut], text[start : cut + _CONTEXT_CHARS]]
        )
        if across[: len(before)] == before:
            return cut
    return None
