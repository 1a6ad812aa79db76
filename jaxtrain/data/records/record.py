"""A record as it is trained on, whatever form its file gave it."""

from typing import Any, Literal, NamedTuple

Format = Literal["text", "completion", "chat"]

UNSCORED = "unscored"
"""The key that marks an assistant's turn as context only."""


class Record(NamedTuple):
    """`content` is a string for "text", a prompt and its "completion", or the turns of a "chat".

    A turn is a role and its text, and then a dict if it has more, such as `tool_calls`. A chat's
    last turn is the assistant's, and is scored.

    Attributes:
        tools: The definitions of the tools that a chat may call.
    """

    format: Format
    content: Any
    tools: list[dict[str, Any]] | None = None

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A chat's turns, as a chat template takes them."""
        messages = []
        for role, text, *more in self.content:
            message = {"role": role, "content": text, **(more[0] if more else {})}
            message.pop(UNSCORED, None)
            messages.append(message)
        return messages

    @property
    def scored(self) -> list[bool]:
        """For each of `messages`, whether it is trained on."""
        return [
            role == "assistant" and not (more and UNSCORED in more[0])
            for role, _, *more in self.content
        ]

    @property
    def stored(self) -> tuple[Any, ...]:
        """The arguments that make it again. Their JSON is what a run's fingerprint hashes."""
        return self[:] if self.tools else self[:2]
