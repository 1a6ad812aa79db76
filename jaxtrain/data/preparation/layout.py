"""What differs between kinds of rows: how a record is read, written out, and laid into a row."""

import abc
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.data.images.shown import ShownPicture
from jaxtrain.data.preparation.examples import Examples, Tokens
from jaxtrain.data.preparation.prompts import prompt_passage
from jaxtrain.data.preparation.reading import RecordShard, record_shards
from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.preparation.task_files import TaskFiles, task_files
from jaxtrain.data.records.record import Record
from jaxtrain.data.records.shapes import RecordReader
from jaxtrain.data.text.passages import Passage
from jaxtrain.data.text.record_text import as_chat, render_record
from jaxtrain.data.text.template_chats import Rendered
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError
from jaxtrain.storage.arrays import ArrayWriter
from jaxtrain.storage.cache import CacheEntry

NO_ANSWER_FITS = "no answer fits"
TOO_LONG = "too long"

Pieces = list[dict[str, Any]]
"""The `text` of a row, in stretches that are `scored` or not."""


class LaidOut(NamedTuple):
    """What a layout made of some examples.

    Attributes:
        targets, positions: How many of the rows' targets are scored, and how many are no padding.
        truncated: The records that lost their end.
        left_out: The records that have no row, by reason.
    """

    targets: int
    positions: int
    truncated: int
    left_out: dict[str, int]

    @classmethod
    def of_cut(
        cls, examples: Examples, inputs: np.ndarray, targets: np.ndarray, is_cut: np.ndarray
    ) -> "LaidOut":
        """For examples of which so many `inputs` and `targets` are left."""
        kept = np.unique(examples.record[inputs > 0])
        dropped = len(examples.firsts) - len(kept)
        truncated = len(np.intersect1d(kept, examples.record[is_cut]))
        left_out = {NO_ANSWER_FITS: dropped} if dropped else {}
        return cls(int(targets.sum()), int(inputs.sum()), truncated, left_out)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowLayout(abc.ABC):
    """One kind of rows. Its `repr` names all that its examples depend on.

    Attributes:
        takes_running_text: Whether text files and ready-made tokens can stand beside its records.
        shows_pictures: Whether its examples keep their pictures.
        needs_answers: Whether a record without an answer has no row.
        templated: Whether a prompt and its completion go through the tokenizer's chat template.
        as_format_2: Reads, splits and hashes as the runs of formats 1 and 2 did.
    """

    takes_running_text = shows_pictures = False
    needs_answers = True

    templated: bool = False
    as_format_2: bool = False

    def find_files(self, spec: TaskSpec, to_evaluate: bool) -> TaskFiles:
        """A task's files. To evaluate, all are in `train`."""
        return task_files(spec.path, spec.val_path, to_evaluate)

    def shards(self, files: Sequence[Any], spec: TaskSpec) -> list[RecordShard]:
        """The records of some of those files."""
        return record_shards(files, spec, self.reader(spec))

    def reader(self, spec: TaskSpec) -> RecordReader:
        """What makes a record of a file's row."""
        keys = spec.fields, spec.task_field, spec.ignore_image
        return RecordReader.create(*keys, needs_task=spec.needs_task, **self.reader_options(spec))

    def reader_options(self, spec: TaskSpec) -> dict[str, Any]:
        """Keywords of `RecordReader.create`."""
        answers = {"answer_lists": spec.answer_lists, "optional_answers": spec.optional_answers}
        return {"as_format_2": self.as_format_2, **answers}

    def render(
        self, record: Record, pictures: Sequence[ShownPicture], tokenizer: Tokenizer
    ) -> Rendered:
        """The text of each of a record's examples."""
        record = as_chat(record, tokenizer) if self.templated else record
        return render_record(record, tokenizer, whole_answers=not self.as_format_2)

    def prompt_passage(
        self, tokenizer: Tokenizer, given: Any, format: Any, encode: Callable | None
    ) -> Passage:
        """What the model reads before it answers a text, or a chat so far."""
        return prompt_passage(tokenizer, given, format, encode)

    def mark_pictures(self, prompt: str, count: int) -> str:
        """A prompt with a mark for each of so many pictures."""
        if count:
            raise ConfigError("This model cannot see pictures. Leave --image out.")
        return prompt

    def spell_pictures(self, passage: Passage, pictures: Sequence[ShownPicture]) -> Passage:
        """The passage with the tokens that stand for each picture, in place of its mark."""
        return passage

    @abc.abstractmethod
    def lay_out(
        self, examples: Examples, seq_len: int, spec: TaskSpec, writer: ArrayWriter
    ) -> LaidOut:
        """Cuts examples to `seq_len` targets, and writes what says which go into each row."""

    @abc.abstractmethod
    def rows(self, tokens: Tokens, entry: CacheEntry, seq_len: int, spec: TaskSpec) -> Any:
        """The rows that `lay_out` wrote into `entry`."""

    @abc.abstractmethod
    def alike(self, parts: Sequence[Any]) -> list[Any]:
        """The rows of several parts, with the same keys and shapes, so that they can be mixed."""

    def is_question(self, examples: Examples, rows: Any, seq_len: int) -> np.ndarray:
        """`[examples]`: whose last answer a model can be asked for. At most one of a record."""
        return examples.is_last & (examples.prompt > 0)

    @abc.abstractmethod
    def describe(self, rows: Any, tokenizer: Tokenizer | None) -> dict[str, Any]:
        """Figures for `inspect`. Those that are `Pieces` show the first row as a model gets it."""


def scored_pieces(
    start: int, targets: Iterable[int], mask: Iterable[bool], tokenizer: Tokenizer | None
) -> Pieces:
    """A row's first token and its targets as text."""
    tokens = [(start, False), *zip(targets, mask, strict=True)]
    pieces, before = [], list[int]()
    for scored, run in itertools.groupby(tokens, key=lambda token: bool(token[1])):
        ids = [int(id_) for id_, _ in run]
        words = tokenizer.stream(ids, before) if tokenizer else (f"{id_} " for id_ in ids)
        pieces.append({"text": "".join(words), "scored": scored})
        before = ids
    return pieces
