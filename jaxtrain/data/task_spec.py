"""What describes a language model's task, before and after it is prepared."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxtrain.data.files import name_files
from jaxtrain.data.rows import TokenFile, TokenRows
from jaxtrain.errors import DataError


@dataclass(frozen=True)
class TaskSpec:
    """Where a task's data is, and how to read it.

    Attributes:
        path: A file, a folder, a glob, or a list of them.
        val_path: The same for validation data. Without it, a part of `path` is held out.
        encoding: Of text files: "auto", or a codec's name.
        pad_id: The id that is not scored in a matrix of tokens. None scores every id.
        dtype: Of the ids in a .bin file.
    """

    name: str
    path: str | Sequence[str]
    val_path: str | Sequence[str] | None = None
    encoding: str = "auto"
    pad_id: int | None = 0
    dtype: str = "uint16"


@dataclass(frozen=True)
class Part:
    """The training or the validation part of a task: rows, scored targets and a content hash."""

    rows: TokenRows
    targets: int
    fingerprint: str


def windows(tokens: TokenFile, start: int, stop: int, seq_len: int, fingerprint: str) -> Part:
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
