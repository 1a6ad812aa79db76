"""What describes a language model's task, before and after it is prepared."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxtrain.data.files.paths import name_files
from jaxtrain.data.mapped_arrays import ArrayFile
from jaxtrain.data.text.record_rows import RecordRows
from jaxtrain.data.text.token_rows import TokenRows
from jaxtrain.errors import DataError

Rows = TokenRows | RecordRows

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
        skip_bad: Counts a bad record and goes on, where otherwise it is an error.
        ignore_image: Takes the text of records that have an `image`.
        pack: Puts as many records into a row as fit.
    """

    name: str
    path: str | Sequence[str]
    val_path: str | Sequence[str] | None = None
    encoding: str = "auto"
    pad_id: int | None = 0
    dtype: str = "auto"
    fields: Mapping[str, Any] | None = None
    task_field: str | int | None = None
    skip_bad: bool = False
    ignore_image: bool = False
    pack: bool = True


@dataclass(frozen=True)
class RecordCounts:
    """What became of a part's records.

    Attributes:
        records: All of them, truncated and dropped ones included.
        fill: The share of the rows' positions that is not padding.
        formats: How many are a "text", a "completion" and a "chat".
        lengths: The "min", "median", "p95" and "max" of their tokens, before any is cut.
        template_notes: In how many the chat template does something, such as leave out `tools`.
        unused: For each field that is not read, the number of records that have it.
        left_out: The number of records that are marked as not to be trained on, by the mark.
            Both are of all the task's files, and are given with its training part.
    """

    records: int
    truncated: int
    dropped: int
    fill: float
    formats: dict[str, int]
    lengths: dict[str, int]
    template_notes: dict[str, int]
    unused: dict[str, int] = field(default_factory=dict)
    left_out: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Part:
    """The training or the validation part of a task: rows, scored targets and a content hash."""

    rows: Rows
    targets: int
    fingerprint: str
    records: RecordCounts | None = None


def windows(
    tokens: Sequence[ArrayFile], start: int, stop: int, seq_len: int, fingerprint: str
) -> Part:
    """A stretch of one long sequence, as a part."""
    return Part(
        TokenRows(tuple(tokens), seq_len, start, stop), max(stop - start - 1, 0), fingerprint
    )


def require_one_window(train: Part, files: Sequence[Path]) -> None:
    """Raises a DataError if `train` cannot fill a single row."""
    if train.targets < train.rows.seq_len:
        raise DataError(
            f"{name_files(files)} is too short: its training part has {train.targets} tokens to "
            f"predict, and one row takes {train.rows.seq_len}. Lower data.seq_len or "
            "data.val_fraction, or add data."
        )
