"""The ids that a model reads before it answers: the same as it was trained on."""

import itertools
from collections.abc import Callable, Sequence

from jaxtrain.data.records.record import Format, Record
from jaxtrain.data.text.passages import Passage, encode_passages
from jaxtrain.data.text.record_text import render_history, render_prompt, render_record
from jaxtrain.data.tokenizer.chat_template import Message
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError


def encode_prompt(
    tokenizer: Tokenizer, prompt: str | Sequence[Message], format: Format | None = None
) -> list[int]:
    """The ids of a prompt, or of a chat so far and of the cue to answer it.

    A chat goes through the tokenizer's chat template, or else the default one. An empty prompt is
    end-of-text, as before a new document.

    Args:
        prompt: a text, or turns such as `{"role": "user", "content": "Hi"}`.
        format: of a text: `completion` ends it with a newline, and `chat` makes it a user's turn.

    Example:
        >>> from jaxtrain.data.tokenizer.vocabulary import byte_tokenizer
        >>> tokenizer = byte_tokenizer()
        >>> tokenizer.decode(encode_prompt(tokenizer, [{"role": "user", "content": "Hi"}]))
        'User:\\nHi\\nAssistant:\\n'
    """
    return passage_ids(tokenizer, prompt_passage(tokenizer, prompt, format))


def prompt_passage(
    tokenizer: Tokenizer,
    prompt: str | Sequence[Message],
    format: Format | None,
    encode: Callable[[Record], Record] | None = None,
) -> Passage:
    """The prompt's text. A recipe's `encode` gets it as a record whose answer is empty."""
    if isinstance(prompt, str):
        # Python turns the undecodable bytes of an argument into lone surrogates.
        if any("\ud800" <= character <= "\udfff" for character in prompt):
            raise ConfigError(f"The prompt {prompt!r:.60} is not UTF-8. Set the terminal to UTF-8.")
        prompt = prompt.replace("\r\n", "\n")
        if encode is None or format in (None, "text"):
            return render_prompt(prompt, format or "text", tokenizer)
    elif encode is None:
        return render_history(prompt, tokenizer)
    if not isinstance(prompt, str):
        turns = [(message["role"], message["content"]) for message in prompt]
        record = Record("chat", [*turns, ("assistant", "")])
    elif format == "chat":
        record = Record("chat", [("user", prompt), ("assistant", "")])
    else:
        record = Record("completion", (prompt, ""))
    assert encode is not None
    passage = render_record(encode(record), tokenizer).passages[-1]
    end = max((n + 1 for n, piece in enumerate(passage.pieces) if not piece.scored), default=0)
    return passage._replace(pieces=passage.pieces[:end])


def passage_ids(tokenizer: Tokenizer, passage: Passage) -> list[int]:
    """The ids of a prompt's text, and at least one."""
    ids = list(itertools.chain.from_iterable(encode_passages(tokenizer, [passage])))
    if not ids and tokenizer.eot_id is None:
        raise ConfigError(
            "The prompt is empty, and the tokenizer has no end-of-text to start from."
        )
    return ids or [tokenizer.eot_id or 0]
