"""A task made of ready-made ids: one long sequence, or a matrix of padded rows."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.files.paths import name_files
from jaxtrain.data.held_out import MARK, Split, mark_of
from jaxtrain.data.preparation.spec import (
    Part,
    Parts,
    Rows,
    Sizes,
    TaskSpec,
    require_one_window,
    windows,
)
from jaxtrain.data.text.token_files import TokenArray, open_tokens
from jaxtrain.data.text.token_rows import TokenRows
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.data.tokenizer.vocabulary import TrainingText
from jaxtrain.errors import ConfigError, DataError, one_line
from jaxtrain.storage.arrays import Array, ArrayWriter, writing_arrays
from jaxtrain.storage.cache import cached, digest

logger = logging.getLogger(__name__)

_BLOCK_IDS = 1 << 22


class TokenTask:
    """Files of ids. Without `val_files`, a sequence's tail or some rows is held out."""

    def __init__(
        self,
        spec: TaskSpec,
        files: Sequence[Path],
        val_files: Sequence[Path],
        split: Split,
    ) -> None:
        if spec.pad_id is not None and spec.pad_id < 0:
            raise ConfigError(f"pad_id is {spec.pad_id}. Use an id of 0 or more, or null.")
        self._spec, self._files, self._seed = spec, files, split.seed
        self._val_fraction = 0.0 if val_files else split.fraction
        self._train = open_tokens(files, spec.dtype)
        self._val = open_tokens(val_files, spec.dtype) if val_files else None
        self._arrays = [array for array in (self._train, self._val) if array]
        self.largest_id = max(array.largest_id for array in self._arrays)

    def texts(self, with_held_out: bool) -> list[TrainingText]:
        """There is none for a tokenizer to learn from."""
        return []

    def sizes(self, tokenizer: Tokenizer | None) -> Sizes:
        """The length of a matrix's rows."""
        return Sizes(natural=self._train.columns - 1 if self._train.columns else 0)

    def prepare(self, tokenizer: Tokenizer | None, rows: Rows) -> dict[str, Parts]:
        """The task's parts, by its name."""
        seq_len = rows.seq_len
        for array in self._arrays:
            if array.doubt:
                logger.warning("tasks.%s: %s", one_line(self._spec.name), array.doubt)
            if tokenizer and array.largest_id >= tokenizer.vocab_size:
                raise DataError(
                    f"{array.largest_in} holds the id {array.largest_id}, outside the tokenizer's "
                    f"vocabulary of {tokenizer.vocab_size}. Set tokenizer.path to the tokenizer "
                    "that made the file, and check dtype for a .bin."
                )
            if array.columns and array.columns - 1 > seq_len:
                logger.warning(
                    "tasks.%s: rows of %d tokens are cut into pieces of data.seq_len = %d targets",
                    *(one_line(self._spec.name), array.columns, seq_len),
                )
        train, val = self._split(self._train, self._val_fraction, seq_len)
        if self._val:
            val, _ = self._split(self._val, 0.0, seq_len)
        return {self._spec.name: Parts(train, val if self._val or self._val_fraction else None)}

    def check_trainable(self, train: Part) -> None:
        """Raises a DataError if the training part is too small to train on."""
        if not self._train.columns:
            require_one_window(train, self._files)
        elif not train.targets:
            raise DataError(
                f"{name_files(self._files)} has nothing to train on: every target is the padding "
                f"id {self._spec.pad_id}. Set pad_id, or lower data.val_fraction."
            )

    def _split(self, array: TokenArray, fraction: float, seq_len: int) -> tuple[Part, Part]:
        if columns := array.columns:
            return _split_matrix(
                array, columns, Split(fraction, self._seed), seq_len, self._spec.pad_id
            )
        size = len(array.tokens)
        cut = int((1 - fraction) * size)
        return (
            windows(array.tokens, 0, cut, seq_len, digest([array.fingerprint, 0, cut])),
            windows(array.tokens, cut, size, seq_len, digest([array.fingerprint, cut, size])),
        )


def _split_matrix(
    array: TokenArray, columns: int, split: Split, seq_len: int, pad_id: int | None
) -> tuple[Part, Part]:
    count = len(array.tokens) // columns
    drawn = split.fraction if split.seed is None else split.drawn_of(count)
    content = [array.fingerprint, columns, pad_id, drawn or 0, split.seed if drawn else None]

    def build(writer: ArrayWriter) -> dict[str, Any]:
        offsets = np.arange(0, columns - 1, seq_len)
        matrix, totals = array.tokens.whole().reshape(count, columns), {}
        targets = _count_targets(matrix, offsets, pad_id)
        marks = np.zeros(count, MARK)
        if split.fraction and split.seed is None:  # No other split looks at them.
            marks[:] = [mark_of(row[row != pad_id].astype("<i8").data) for row in matrix]
        for name, rows in zip(("train", "val"), split.sides(marks), strict=True):
            row, piece = np.nonzero(targets[rows])
            first = rows[row] * columns
            writer.extend(name, np.stack([first + offsets[piece], first + columns], 1))
            totals[name] = int(targets[rows].sum())
        return totals

    entry = cached("spans", [content, seq_len], writing_arrays(build))

    def part(name: str) -> Part:
        rows = TokenRows(array.tokens, seq_len, spans=Array.of([entry], name), pad_id=pad_id)
        return Part(rows, entry.metadata[name], digest([content, name]))

    return part("train"), part("val")


def _count_targets(matrix: np.ndarray, offsets: np.ndarray, pad_id: int | None) -> np.ndarray:
    """The scored targets in each piece of each row, `[rows, pieces]`."""
    step, counts = max(_BLOCK_IDS // matrix.shape[1], 1), []
    for start in range(0, len(matrix), step):
        targets = matrix[start : start + step, 1:]
        scored = np.ones(targets.shape, bool) if pad_id is None else targets != pad_id
        counts.append(np.add.reduceat(scored, offsets, axis=1, dtype=np.int32))
    return np.concatenate(counts)
