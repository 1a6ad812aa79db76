"""Encoded records, as layouts and samplers read them.

An example is one sequence of ids that ends on a scored one. Most records have one example. A pair
has one for each side, and a chat has several if its template rewrites earlier turns.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxtrain.data.images.shown import ShownPicture, from_bytes
from jaxtrain.data.preparation.reading import Found, RecordShard, read_again
from jaxtrain.storage.arrays import Array, Ragged


@dataclasses.dataclass(frozen=True)
class Tokens:
    """The examples of some files, end to end.

    Attributes:
        bits: Whether each id is scored, 8 to a byte.
        shown: Each example's pictures, if its layout shows any.
    """

    ids: Array
    bits: Array
    shown: Ragged | None

    def is_scored(self, places: np.ndarray) -> np.ndarray:
        """For places among `ids`, an array of any shape."""
        return (self.bits.take(places >> 3) >> (places & 7) & 1).astype(bool)

    def pictures(self, number: int) -> tuple[list[ShownPicture], str]:
        """An example's pictures, and the start of its last question."""
        return ([], "") if self.shown is None else from_bytes(self.shown[number].tobytes())


@dataclasses.dataclass(frozen=True)
class Examples:
    """Some of the examples of `tokens`. Each other attribute is `[examples]`.

    Attributes:
        number, record: The example's own number in its files, and that of its record.
        start, length: Where its ids are.
        targets: How many of them, after the first, are scored.
        prompt: How many come before its last answer; 0 if all are scored.
    """

    tokens: Tokens
    number: np.ndarray
    record: np.ndarray
    start: np.ndarray
    length: np.ndarray
    targets: np.ndarray
    prompt: np.ndarray

    def __len__(self) -> int:
        return len(self.number)

    def __getitem__(self, chosen: np.ndarray) -> "Examples":
        columns = (getattr(self, field.name) for field in dataclasses.fields(self)[1:])
        return Examples(self.tokens, *(column[chosen] for column in columns))

    @property
    def firsts(self) -> np.ndarray:
        """`[records]`: where each record's examples start among these."""
        return np.flatnonzero(np.diff(self.record, prepend=-1))

    @property
    def is_last(self) -> np.ndarray:
        """`[examples]`: whether each is its record's last."""
        return np.diff(self.record, append=-1) != 0

    def ids(self, index: int, length: int | None = None) -> np.ndarray:
        """The ids of one, or the first `length` of them."""
        start = int(self.start[index])
        length = self.length[index] if length is None else length
        return self.tokens.ids.between(start, start + int(length))

    def cut(self, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
        """Each one's inputs up to the last scored target within `seq_len`, and those targets."""
        inputs, targets = self.length.astype(np.int64) - 1, self.targets.astype(np.int64)
        for index in np.flatnonzero(inputs > seq_len).tolist():
            scored = self.tokens.is_scored(self.start[index] + 1 + np.arange(seq_len)).nonzero()[0]
            inputs[index], targets[index] = scored[-1] + 1 if len(scored) else 0, len(scored)
        return inputs, targets


class Prompt(NamedTuple):
    """What a model is asked.

    Attributes:
        ids: All that it reads before it answers, in a row's form.
        answer: The ids of the true answer, if there is one, without the end token.
        pictures: Those that it is shown. Each has a `name`, and `pixels()`.
        text: Beside pictures, the start of the question.
    """

    ids: list[int]
    answer: Sequence[int] = ()
    pictures: Sequence[ShownPicture] = ()
    text: str = ""


@dataclasses.dataclass(frozen=True)
class Questions:
    """The examples of a part that end on an answer. They are whole, whatever a row's length is.

    `answers` has, for each, its number of true answers: 0, 1, or 2 for several.
    """

    examples: Examples
    shards: tuple[RecordShard, ...]
    answers: np.ndarray

    def __len__(self) -> int:
        return len(self.examples)

    def __iter__(self) -> Iterator[Prompt]:
        return map(self.prompt, range(len(self)))

    def prompt(self, index: int) -> Prompt:
        """One of them."""
        examples = self.examples
        ids, cut = examples.ids(index).tolist(), examples.prompt[index]
        return Prompt(ids[:cut], ids[cut:-1], *examples.tokens.pictures(examples.number[index]))

    def some(self, count: int | None) -> "Questions":
        """Up to `count`, evenly spaced, or all."""
        count = min(count or len(self), len(self))
        chosen = np.arange(count) * len(self) // max(count, 1)
        return Questions(self.examples[chosen], self.shards, self.answers[chosen])


def with_records(tasks: Mapping[str, Questions]) -> Iterator[tuple[str, int, str, Found]]:
    """Each question's task, number there, file and line, and record, in the order of the files."""
    wanted: dict[tuple[RecordShard, ...], dict[int, tuple[str, int]]] = {}
    for task, questions in tasks.items():
        numbers = enumerate(questions.examples.record.tolist())
        wanted.setdefault(questions.shards, {}).update({r: (task, index) for index, r in numbers})
    for shards, places in wanted.items():
        for number, (where, found) in enumerate(read_again(shards)):
            if number in places:
                yield *places[number], where, found
