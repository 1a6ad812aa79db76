"""Text in scored and unscored pieces, and its ids."""

import bisect
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import tokenizers

from jaxtrain.data.tokenizer.pieces import encode_chunks
from jaxtrain.data.tokenizer.tokenizer import Tokenizer

_LONG_CHARS, _CHUNK_CHARS = 1 << 20, 1 << 16


class Piece(NamedTuple):
    """A stretch of text. With no text, it stands for the end-of-text token.

    Attributes:
        after: Stands for the text before it, so that a tokenizer which marks the start of its
            input, as Llama 2's does, puts no mark in the middle of a record.
    """

    text: str
    scored: bool
    after: str = ""


END = Piece("", scored=True)


class Passage(NamedTuple):
    """What a model reads in one go.

    Attributes:
        whole: The text is tokenized at once, as `apply_chat_template` does, and a token that has
            any scored text is scored. Otherwise no token spans two pieces, so a prompt has the
            ids that it has when it is given alone.
    """

    pieces: list[Piece]
    whole: bool = False


def encode_passages(tokenizer: Tokenizer, passages: Sequence[Passage]) -> list[list[int]]:
    """The ids of each piece of each passage, in order."""
    apart = [piece for p in passages if not p.whole for piece in p.pieces if piece.text]
    groups = [[piece.text for piece in p.pieces if piece.text] for p in passages if p.whole]
    encoded = {False: iter(_apart(tokenizer, apart)), True: iter(_together(tokenizer, groups))}
    end = [] if tokenizer.eot_id is None else [tokenizer.eot_id]
    return [next(encoded[p.whole]) if piece.text else end for p in passages for piece in p.pieces]


def _apart(tokenizer: Tokenizer, pieces: Sequence[Piece]) -> list[list[int]]:
    texts = [piece.text for piece in pieces]
    if tokenizer.piecewise or not tokenizer.marks_start:
        return _encoded(tokenizer, texts)
    leads = {after: tokenizer.encode(after) for after in {piece.after for piece in pieces}}
    joined = ["".join(_spaced(tokenizer, [piece.after, piece.text])) for piece in pieces]
    found = []
    for piece, ids in zip(pieces, _encoded(tokenizer, joined), strict=True):
        lead = leads[piece.after]
        found.append(ids[len(lead) :] if ids[: len(lead)] == lead else tokenizer.encode(piece.text))
    return found


def _encoded(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    """As `encode_batch`, in bounded memory."""
    ids = tokenizer.encode_batch([text if len(text) <= _LONG_CHARS else "" for text in texts])
    for number, text in enumerate(texts):
        if len(text) > _LONG_CHARS:
            chunks = (text[at : at + _CHUNK_CHARS] for at in range(0, len(text), _CHUNK_CHARS))
            ids[number] = list(itertools.chain.from_iterable(encode_chunks(tokenizer, chunks)))
    return ids


def _together(tokenizer: Tokenizer, groups: Sequence[list[str]]) -> list[list[int]]:
    """Each group is unscored and scored texts in turn."""
    groups = [_spaced(tokenizer, texts) for texts in groups]
    encodings = tokenizer.encode_with_offsets(["".join(texts) for texts in groups])
    found = []
    for texts, encoding in zip(groups, encodings, strict=True):
        starts = itertools.accumulate(map(len, texts[:-1]))
        cuts = [_cut(encoding, start, number % 2 == 0) for number, start in enumerate(starts)]
        ids = encoding.ids
        found += [ids[a:b] for a, b in itertools.pairwise([0, *cuts, len(ids)])]
    return found


def _cut(encoding: tokenizers.Encoding, character: int, starts_answer: bool) -> int:
    """The number of tokens before a character. One that spans the cut goes to the answer."""

    def is_past(token: int) -> bool:
        start, stop = encoding.token_to_chars(token) or (0, 0)
        return bool(stop > character if starts_answer else start >= character)

    return bisect.bisect_left(range(len(encoding)), True, key=is_past)


def _spaced(tokenizer: Tokenizer, texts: list[str]) -> list[str]:
    """Texts that follow each other, with a space before each end token that needs one."""
    if not tokenizer.spaced_stops:
        return texts
    stops = re.compile(f"(?<=[^ ])(?={'|'.join(map(re.escape, tokenizer.spaced_stops))})")
    lasts = ["", *(text[-1:] for text in texts[:-1])]
    return [stops.sub(" ", a + b)[len(a) :] for a, b in zip(lasts, texts, strict=True)]
