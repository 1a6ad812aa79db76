"""Tokenizing a long text in pieces, with the tokens that it would have as a whole."""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice

from jaxtrain.data.tokenizer import Tokenizer

_PIECE_CHARS = 1 << 14
_BATCH_CHARS = 1 << 19
_LONGEST_PIECE = 1 << 20
_CONTEXT_CHARS = 128
_TRIES = 32
_WORD_END = re.compile(r"(?<=\S)(?=\s)|(?<=[^\W\d])(?=[\W\d])|(?<=\d)(?=\D)")
# Unicode's white space, which is the tokenizer's. Python's has four more characters.
_SPACE = r"\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
_WORD = re.compile(f"[{_SPACE}]*+[^{_SPACE}]+|[{_SPACE}]+")
_REMEMBERED_CHARS = 1 << 21


def encode_chunks(tokenizer: Tokenizer, chunks: Iterable[str]) -> Iterator[list[int]]:
    """Yields lists that join into `tokenizer.encode("".join(chunks))`, in bounded memory.

    Each piece is encoded behind the text that precedes it, whose tokens are then dropped, so a
    tokenizer that marks the start of its input (as SentencePiece does) marks only the real start.
    """
    pieces = _cut(tokenizer, chunks)
    encode = _by_words(tokenizer) if _keeps_words_apart(tokenizer) else tokenizer.encode_batch
    while True:
        texts, skips, size = [], [], 0
        for text, skip in pieces:
            texts.append(text)
            skips.append(skip)
            if (size := size + len(text)) >= _BATCH_CHARS:
                break
        if not texts:
            return
        for ids, skip in zip(encode(texts), skips, strict=True):
            yield ids[skip:]


@functools.lru_cache(maxsize=1)
def _keeps_words_apart(tokenizer: Tokenizer) -> bool:
    """Whether it splits as GPT-2's does, so that a word's tokens are the same wherever it is."""
    definition = json.loads(tokenizer.to_json())
    splitter = definition["pre_tokenizer"] or {}
    return (
        definition["normalizer"] is None
        and splitter.get("type") == "ByteLevel"
        and splitter["use_regex"]
        and not splitter["add_prefix_space"]
        and not any(
            token["lstrip"] or token["rstrip"] or re.search(r"\s", token["content"])
            for token in definition["added_tokens"]
        )
    )


def _by_words(tokenizer: Tokenizer) -> Callable[[list[str]], list[list[int]]]:
    """An `encode_batch` that remembers words' tokens: looking one up is far quicker."""
    known: dict[str, tuple[int, ...]] = {}
    size = 0

    def encode(texts: list[str]) -> list[list[int]]:
        nonlocal size
        if size > _REMEMBERED_CHARS:
            known.clear()
            size = 0
        split = [_WORD.findall(text) for text in texts]
        new = list(set().union(*split).difference(known))
        known.update(zip(new, map(tuple, tokenizer.encode_batch(new)), strict=True))
        size += sum(map(len, new))
        return [list(chain.from_iterable(map(known.__getitem__, words))) for words in split]

    return encode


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
