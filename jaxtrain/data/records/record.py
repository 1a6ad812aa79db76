"""A record as it is trained on, whatever form its file gave it."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

from jaxtrain.data.records.lines import BadRecord

MAX_EXCHANGE_CHARS = 1 << 21
"""Of a record that has a prompt. Tokenizing takes hundreds of bytes a character."""

Format = Literal["text", "completion", "chat", "pieces"]

UNSCORED = "unscored"
"""The key that marks an assistant's turn as context only."""


class Record(NamedTuple):
    """One record, whatever its file called the fields.

    Attributes:
        format, content: For "text", a string. For "completion", a prompt and its answer. For
            "chat", turns, the last of which is the assistant's. A turn is a role and its text,
            and then a dict if it has more, such as `tool_calls`. For "pieces", which only a recipe
            makes, pairs of a text and whether it is scored; end-of-text follows them.
        tools: The definitions of the tools that a chat may call.
        rejected: Of a preference, the same record with the worse answer.
        pictures: A file's name, or its bytes, for each `<image>` in the text.

    Example:
        >>> Record("chat", [("user", "Hi"), ("assistant", "Hello")]).last_exchange
        ('Hi', 'Hello')
    """

    format: Format
    content: Any
    tools: list[dict[str, Any]] | None = None
    rejected: "Record | None" = None
    pictures: Sequence[str | bytes] = ()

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
    def last_exchange(self) -> tuple[str, str]:
        """The text of the last question, or "", and of its answer."""
        texts = self.texts
        return "".join(texts[-2:-1]), texts[-1]

    @property
    def texts(self) -> list[str]:
        """The text of each of its parts, turns or pieces."""
        if self.format in ("text", "completion"):
            return [self.content] if self.format == "text" else list(self.content)
        return [part[1 if self.format == "chat" else 0] for part in self.content]

    def with_texts(self, texts: Iterable[str]) -> "Record":
        """The same record with other `texts`."""
        if self.format in ("text", "completion"):
            texts = tuple(texts)
            return self._replace(content=texts[0] if self.format == "text" else texts)
        at, pairs = int(self.format == "chat"), zip(self.content, texts, strict=True)
        return self._replace(content=[(*part[:at], text, *part[at + 1 :]) for part, text in pairs])

    @property
    def sides(self) -> "tuple[Record, ...]":
        """The record, and then any `rejected` one."""
        return (self,) if self.rejected is None else (self, self.rejected)

    @property
    def stored(self) -> tuple[Any, ...]:
        """The text of this side. Its JSON is what a run's fingerprint hashes."""
        return self[:3] if self.tools else self[:2]


def as_two_turns(completion: Record) -> Record:
    """A prompt and its completion as a chat."""
    return Record("chat", list(zip(("user", "assistant"), completion.content, strict=True)))


def check_size(record: Record) -> None:
    """Raises a BadRecord for one that has a prompt, and is past the limit."""
    if record.format != "text" and (size := sum(map(len, record.texts))) > MAX_EXCHANGE_CHARS:
        raise BadRecord(f"has {size:,} characters; the limit is {MAX_EXCHANGE_CHARS:,}. Split it.")
