"""The text that a record is trained as, in scored and unscored pieces.

Each piece is tokenized alone, so no token straddles a prompt's end, and a prompt gives the same
tokens in training and in generation.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

Format = Literal["text", "completion", "chat"]
Turn = Sequence[str]
"""A role (system, user, assistant or tool) and what it says."""


class Record(NamedTuple):
    """`content` is a string for "text", a prompt and its "completion", or the turns of a "chat"."""

    format: Format
    content: Any


class Piece(NamedTuple):
    """A stretch of text. With no text, it stands for the end-of-text token."""

    text: str
    scored: bool


END = Piece("", scored=True)


def render(record: Record) -> list[Piece]:
    """The pieces of a record. The last is scored."""
    if record.format == "chat":
        return render_chat(record.content)
    if record.format == "text":
        return [Piece(record.content, True), END]
    prompt, completion = record.content
    return [*render_prompt(prompt, "completion"), Piece(completion, True), END]


def render_prompt(prompt: str, format: Format) -> list[Piece]:
    """What the model reads before it answers `prompt`."""
    if format == "chat" and prompt:
        return render_chat([("user", prompt)])
    needs_separator = format == "completion" and prompt and not prompt[-1].isspace()
    return [Piece(prompt + "\n" if needs_separator else prompt, False)]


def render_chat(turns: Sequence[Turn]) -> list[Piece]:
    """Scores the assistant's turns. After another's last turn comes the cue to answer."""
    pieces, context = [], ""
    for role, text in turns:
        if role == "assistant":
            pieces += [Piece(f"{context}Assistant:\n", False), Piece(text, True), END]
            context = ""
        else:
            context += f"{role.capitalize()}:\n{text}\n"
    return [*pieces, Piece(f"{context}Assistant:\n", False)] if context else pieces
