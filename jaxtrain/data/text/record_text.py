"""The text that a record is trained as, in scored and unscored pieces.

Each piece is tokenized alone, so no token straddles a prompt's end, and a prompt gives the same
tokens in training and in generation.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jaxtrain.data.records.record import Format, Record
from jaxtrain.data.tokenizer.chat_template import render_turns
from jaxtrain.data.tokenizer.tokenizer import Tokenizer

Turn = Sequence[str]
"""A role (system, user, assistant or tool) and what it says."""


class Piece(NamedTuple):
    """A stretch of text. With no text, it stands for the end-of-text token."""

    text: str
    scored: bool


END = Piece("", scored=True)


def render(record: Record, tokenizer: Tokenizer | None = None) -> list[Piece]:
    """The pieces of a record. The last is scored."""
    if record.format == "chat":
        return render_chat(record.content, tokenizer)
    if record.format == "text":
        return [Piece(_prefix(tokenizer) + record.content, True), END]
    prompt, completion = record.content
    return [*render_prompt(prompt, "completion", tokenizer), Piece(completion, True), END]


def render_prompt(prompt: str, format: Format, tokenizer: Tokenizer | None) -> list[Piece]:
    """What the model reads before it answers `prompt`."""
    if format == "chat" and prompt:
        return render_chat([("user", prompt)], tokenizer)
    needs_separator = format == "completion" and prompt and not prompt[-1].isspace()
    return [Piece(_prefix(tokenizer) + prompt + ("\n" if needs_separator else ""), False)]


def render_chat(turns: Sequence[Turn], tokenizer: Tokenizer | None) -> list[Piece]:
    """Scores the assistant's turns. After another's last turn comes the cue to answer.

    A pretrained model's own template is used if it has one.
    """
    if tokenizer and "chat_template" in tokenizer.settings:
        return [Piece(*piece) for piece in render_turns(tokenizer.settings, turns)]
    pieces, context = [], _prefix(tokenizer)
    for role, text in turns:
        if role == "assistant":
            pieces += [Piece(f"{context}Assistant:\n", False), Piece(text, True), END]
            context = ""
        else:
            context += f"{role.capitalize()}:\n{text}\n"
    return [*pieces, Piece(f"{context}Assistant:\n", False)] if context else pieces


def _prefix(tokenizer: Tokenizer | None) -> str:
    return tokenizer.prefix if tokenizer else ""
