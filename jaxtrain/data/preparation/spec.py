"""What describes a language model's task, before and after it is prepared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from jaxtrain.data.files.paths import name_files
from jaxtrain.data.records.record import Record
from jaxtrain.data.text.token_rows import TokenRows
from jaxtrain.errors import DataError
from jaxtrain.storage.arrays import Array

DEFAULT_SEQ_LEN = 512


@dataclass(frozen=True)
class TaskSpec:
    """Where a task's data is, and how to read it.

    Attributes:
        path: A file, a folder, a glob, or a list of them.
        val_path: The same for validation data. Without it, a part of `path` is held out.
        encoding: Of text files: "auto", or a codec's name.
        pad_id: The id that is not scored in a matrix of tokens. None scores every id.
        dtype: Of the ids in a .bin file. "auto" is uint16, unless the file looks otherwise.
        fields: The columns of records' `text`, `messages`, or `prompt` and `completion`, and
            of their `system`, `history` and `tools`.
        task_field: Splits records into one task for each of this field's values.
        needs_task: Whether a record that lacks `task_field` is bad.
        is_alone: Whether it is the config's only task.
        skip_bad: Counts a bad record and goes on, where otherwise it is an error.
        optional_answers: Takes records that await their answer. They are asked, and have no row.
        answer_lists: Takes a list of completions for a record's true answers.
        ignore_image: Takes the text of records that have an `image`.
        pack: Puts as many records into a row as fit, unless the rows are chosen otherwise.
        image_root, image_field, caption_prompt: Of records with pictures, as in the config.
        encode: A recipe's change to each record, once it has been read.
    """

    name: str
    path: str | Sequence[str]
    val_path: str | Sequence[str] | None = None
    encoding: str = "auto"
    pad_id: int | None = 0
    dtype: str = "auto"
    fields: Mapping[str, Any] | None = None
    task_field: str | int | None = None
    needs_task: bool = True
    is_alone: bool = False
    skip_bad: bool = False
    optional_answers: bool = False
    answer_lists: bool = False
    ignore_image: bool = False
    pack: bool = True
    image_root: str | None = None
    image_field: str | None = None
    caption_prompt: str = ""
    encode: Callable[[Record], Record] | None = None


class Sizes(NamedTuple):
    """What is known of tasks once they are encoded. A length counts a record's targets.

    Attributes:
        needed, where: The longest record that cannot go on in another row, and its file and line.
        longest: The longest record of all; 0 if any task is running text.
        tokens: Those of the records that are trained on.
        natural: The length of the widest padded matrix, if there is one.
    """

    needed: int = 0
    where: Callable[[], str] = str
    longest: int = 0
    tokens: int = 0
    natural: int = 0

    @classmethod
    def of_all(cls, tasks: Sequence["Sizes"]) -> "Sizes":
        """Those of several tasks together."""
        longest = [task.longest for task in tasks]
        return max(tasks, key=lambda task: task.needed)._replace(
            longest=max(longest) if all(longest) else 0,
            tokens=sum(task.tokens for task in tasks),
            natural=max(task.natural for task in tasks),
        )


class Rows(NamedTuple):
    """The targets in a row, and whether it holds as many records as fit."""

    seq_len: int
    pack: bool


@dataclass(frozen=True)
class RecordCounts:
    """What became of a part's records.

    Attributes:
        records: All of them, truncated and dropped ones included.
        left_out: The number of records that are not among the rows, by reason. The training part
            also counts those that their files mark as not to be trained on.
        positions: How many of the rows' positions are no padding.
        formats: How many are a "text", a "completion" and a "chat".
        lengths: The "min", "median", "p95" and "max" of their tokens, before any is cut.
        unused: For each field that is not read, the number of records that have it.
        skipped: The number of bad records. This and `unused` are of all the files, and are given
            with the training part of their first task.
    """

    records: int
    truncated: int
    dropped: int
    left_out: dict[str, int]
    positions: int
    formats: dict[str, int]
    lengths: dict[str, int]
    unused: dict[str, int] = field(default_factory=dict)
    skipped: int = 0


@dataclass(frozen=True)
class Part:
    """The training or the validation part of a task.

    Attributes:
        rows: A `MappedRows` with a `seq_len`.
        targets: How many are scored.
        fingerprint: A hash of the content and the split, whatever the files' names, encodings and
            line ends.
        questions: The `Questions` among its records.
    """

    rows: Any = field(compare=False)
    targets: int
    fingerprint: str | None
    records: RecordCounts | None = None
    questions: Any = field(default=None, compare=False)

    @property
    def is_unanswered(self) -> bool:
        """Whether it has questions, and none has an answer."""
        return bool(self.questions) and not self.questions.answers.any()


class Parts(NamedTuple):
    """A task's training part, and its validation part if it has one."""

    train: Part
    val: Part | None


def windows(tokens: Array, start: int, stop: int, seq_len: int, fingerprint: str) -> Part:
    """A stretch of one long sequence, as a part."""
    return Part(TokenRows(tokens, seq_len, start, stop), max(stop - start - 1, 0), fingerprint)


def require_one_window(train: Part, files: Sequence[Path]) -> None:
    """Raises a DataError if `train` cannot fill a single row."""
    if train.targets < train.rows.seq_len:
        raise DataError(
            f"{name_files(files)} is too short: its training part has {train.targets} tokens to "
            f"predict, and one row takes {train.rows.seq_len}. Lower data.seq_len or "
            "data.val_fraction, or add data."
        )
