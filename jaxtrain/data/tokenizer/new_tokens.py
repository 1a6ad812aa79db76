"""The tokens that `tokenizer.add` puts at the end of a vocabulary."""

import re
from collections.abc import Sequence

import tokenizers

from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError

MAX_NEW_TOKENS = 100_000
_RANGE = re.compile(r"\{([0-9]{1,9})\.\.([0-9]{1,9})\}")


def spelled_out(entries: Sequence[str]) -> list[str]:
    """Each token once. A range counts as in a shell, and its first number sets the width.

    >>> spelled_out(["<OCR>", "<loc_{08..10}>"])
    ['<OCR>', '<loc_08>', '<loc_09>', '<loc_10>']
    """
    tokens: list[str] = []
    for entry in entries:
        before, *rest = _RANGE.split(entry)
        if not entry.strip() or len(rest) > 3 or (rest and int(rest[0]) > int(rest[1])):
            raise ConfigError(
                f"tokenizer.add has {entry!r:.80}. Give a token, or one rising range of them, as "
                "in '<loc_{0..999}>'."
            )
        numbers = range(int(rest[0]), int(rest[1]) + 1) if rest else range(1)
        if len(tokens) + len(numbers) > MAX_NEW_TOKENS:
            raise ConfigError(f"tokenizer.add has over {MAX_NEW_TOKENS:,} tokens. Add fewer.")
        if rest:
            width = len(rest[0]) if rest[0].startswith("0") else 0
            tokens += [f"{before}{number:0{width}d}{rest[2]}" for number in numbers]
        else:
            tokens.append(entry)
    return list(dict.fromkeys(tokens))


def with_new_tokens(tokenizer: Tokenizer, entries: Sequence[str]) -> Tokenizer:
    """`tokenizer`, reading each of `entries` as one token. One that it has keeps its id."""
    if not entries:
        return tokenizer
    backend = tokenizers.Tokenizer.from_str(tokenizer.to_json())
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    # They are not special, so that `skip_special_tokens` in `transformers` leaves them in answers.
    backend.add_tokens(
        [
            tokenizers.AddedToken(text, normalized=False, special=False)
            for text in spelled_out(entries)
            if text not in known
        ]
    )
    return Tokenizer(backend.to_str(), tokenizer.settings, piecewise=tokenizer.piecewise)


def new_ids(tokenizer: Tokenizer | None, entries: Sequence[str]) -> tuple[int, ...]:
    """The ids of `entries` in a tokenizer that has been given them."""
    if tokenizer is None or not entries:
        return ()
    return tuple(ids[-1] for ids in tokenizer.encode_batch(spelled_out(entries)))
