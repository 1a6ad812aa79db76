"""Rows of inputs, targets and a mask, read from memory-mapped files of token ids."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from jaxtrain.data.mapped_arrays import ArrayFile, Joined, map_npy
from jaxtrain.data.mapped_rows import MappedRows


def token_dtype(vocab_size: int) -> str:
    """The smallest of the stored types that holds every id."""
    return "<u2" if vocab_size <= 1 << 16 else "<i4"


@dataclass(frozen=True)
class TokenRows(MappedRows):
    """Rows of `inputs` and `targets`, `int32[seq_len]`, and `mask`, `bool[seq_len]`, cut from ids.

    The ids are those of all `tokens`, end to end.
    Without `spans`, the tokens from `start` to `stop` are cut into windows in which each but the
    first is a target once. Otherwise `spans` is a .npy file of each row's start and stop, `[n, 2]`.
    With a `stride` below `seq_len`, whole windows start that many tokens apart, and overlap.
    A short row is padded. Padding, and targets equal to `pad_id`, are masked out.
    `segmented` rows are one segment each, so that they can share a batch with packed records: they
    add `segment_ids` (0 is padding) and `positions`, also int32.
    """

    tokens: tuple[ArrayFile, ...]
    seq_len: int
    start: int = 0
    stop: int = 0
    spans: Path | None = None
    pad_id: int | None = None
    stride: int | None = None
    segmented: bool = False

    def __len__(self) -> int:
        if self.spans:
            return len(self._spans)
        step = self.stride or self.seq_len
        return len(range(self.start, self.stop - 1 - (self.seq_len - step), step))

    def _read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        if self.spans:
            starts, stops = self._spans[indices].T
        else:
            starts = self.start + indices * (self.stride or self.seq_len)
            stops = np.full_like(starts, self.stop)
        positions = starts[:, None] + np.arange(self.seq_len + 1)
        real = positions < stops[:, None]
        window = self._ids.windows(starts, self.seq_len + 1)
        window[~real] = self.pad_id or 0
        scored = real if self.pad_id is None else real & (window != self.pad_id)
        rows = {
            "inputs": window[:, :-1].copy(),
            "targets": window[:, 1:].copy(),
            "mask": scored[:, 1:].copy(),
        }
        if self.segmented:
            rows["segment_ids"] = real[:, 1:].astype(np.int32)
            rows["positions"] = rows["segment_ids"] * np.arange(self.seq_len, dtype=np.int32)
        return rows

    @cached_property
    def _ids(self) -> Joined:
        return Joined([file.map() for file in self.tokens])

    @cached_property
    def _spans(self) -> np.ndarray:
        return map_npy(Path(self.spans or ""))
