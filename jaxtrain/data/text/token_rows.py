"""Rows of inputs, targets and a mask, read from memory-mapped files of token ids."""

from dataclasses import dataclass

import numpy as np

from jaxtrain.data.mapped_rows import MappedRows
from jaxtrain.storage.arrays import Array


def token_dtype(vocab_size: int) -> str:
    """The smallest of the stored types that holds every id."""
    return "<u2" if vocab_size <= 1 << 16 else "<i4"


@dataclass(frozen=True)
class TokenRows(MappedRows):
    """Rows of `inputs` and `targets`, `int32[seq_len]`, and `mask`, `bool[seq_len]`, cut from ids.

    Without `spans`, the tokens from `start` to `stop` are cut into windows in which each but the
    first is a target once. Otherwise `spans` has each row's start and stop, `[n, 2]`.
    With a `stride` below `seq_len`, whole windows start that many tokens apart, and overlap.
    A short row is padded. Padding, and targets equal to `pad_id`, are masked out.
    A `start_id` replaces each window's first input. It is no target, unless `scores_start`.
    `segmented` rows are one segment each, so that they can share a batch with packed records: they
    add `segment_ids` (0 is padding) and `positions`, also int32.
    """

    tokens: Array
    seq_len: int
    start: int = 0
    stop: int = 0
    spans: Array | None = None
    pad_id: int | None = None
    stride: int | None = None
    segmented: bool = False
    start_id: int | None = None
    scores_start: bool = False

    def __len__(self) -> int:
        if self.spans is not None:
            return len(self.spans)
        step = self.stride or self.seq_len
        return len(range(self.start, self.stop - 1 - (self.seq_len - step), step))

    def _read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        if self.spans is not None:
            starts, stops = self.spans.take(indices).T
        else:
            starts = self.start + indices * (self.stride or self.seq_len)
            stops = np.full_like(starts, self.stop)
        positions = starts[:, None] + np.arange(self.seq_len + 1)
        real = positions < stops[:, None]
        window = self.tokens.windows(starts, self.seq_len + 1).astype(np.int32)
        window[~real] = self.pad_id or 0
        scored = real if self.pad_id is None else real & (window != self.pad_id)
        if self.start_id is not None:
            window[:, 0] = self.start_id
            scored = scored & (self.scores_start | (window != self.start_id))
        rows = {
            "inputs": window[:, :-1].copy(),
            "targets": window[:, 1:].copy(),
            "mask": scored[:, 1:].copy(),
        }
        if self.segmented:
            rows["segment_ids"] = real[:, 1:].astype(np.int32)
            rows["positions"] = rows["segment_ids"] * np.arange(self.seq_len, dtype=np.int32)
        return rows
