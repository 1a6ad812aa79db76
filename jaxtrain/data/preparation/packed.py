"""Rows of `data.seq_len` targets, each of which holds as many records as fit."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtrain.data.mapped_rows import MappedRows
from jaxtrain.data.preparation.examples import Examples, Tokens
from jaxtrain.data.preparation.layout import LaidOut, RowLayout, scored_pieces
from jaxtrain.data.preparation.packing import WINDOW, pack
from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.storage.arrays import ArrayWriter, Ragged
from jaxtrain.storage.cache import CacheEntry

_STRETCH = np.dtype([("start", "<i8"), ("length", "<i4")])


@dataclasses.dataclass(frozen=True)
class PackedRows(MappedRows):
    """A row has `inputs`, `targets` and `mask`, each `[seq_len]`: stretches, and then padding.

    Attributes:
        stretches: Each row's, as their first token and their number of targets.
        segmented: Adds `segment_ids` and `positions`. Rows of several stretches need them.
    """

    tokens: Tokens
    stretches: Ragged
    seq_len: int
    segmented: bool

    def __len__(self) -> int:
        return len(self.stretches)

    def _read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        first, counts = self.stretches.spans(indices)
        row, rank = _spread(counts)
        stretches = self.stretches.values.take(first[row] + rank)
        lengths = stretches["length"].astype(np.int64)
        starts = lengths.cumsum() - lengths
        places = row * self.seq_len + starts - starts[np.arange(len(row)) - rank]
        order = np.argsort(stretches["start"])  # Each file is then read in one go.
        stretch, positions = _spread(lengths[order])
        at = stretches["start"][order][stretch] + positions
        values = {
            "inputs": self.tokens.ids.take(at),
            "targets": self.tokens.ids.take(at + 1),
            "mask": self.tokens.is_scored(at + 1),
        }
        if self.segmented:
            values |= {"segment_ids": rank[order][stretch] + 1, "positions": positions}
        rows, to = {}, places[order][stretch] + positions
        for name, flat in values.items():
            rows[name] = np.zeros(
                (len(indices), self.seq_len), bool if name == "mask" else np.int32
            )
            rows[name].ravel()[to] = flat
        return rows


@dataclasses.dataclass(frozen=True)
class Packed(RowLayout):
    """A long text goes on in more rows; any other long record loses its end."""

    takes_running_text = True

    def lay_out(
        self, examples: Examples, seq_len: int, spec: TaskSpec, writer: ArrayWriter
    ) -> LaidOut:
        is_text = examples.tokens.is_scored(examples.start)  # It has no prompt to stay with.
        inputs = examples.length.astype(np.int64) - 1
        targets, is_cut = inputs.copy(), ~is_text & (inputs > seq_len)
        inputs[~is_text], targets[~is_text] = examples[~is_text].cut(seq_len)
        example, rank = _spread(-(-inputs // seq_len))
        stretches = np.zeros(len(example), _STRETCH)
        stretches["start"] = examples.start[example] + rank * seq_len
        stretches["length"] = np.minimum(inputs[example] - rank * seq_len, seq_len)
        for window in np.split(stretches, range(WINDOW, len(stretches), WINDOW)):
            if spec.pack:
                rows = pack(window["length"].astype(np.int64), seq_len)
                order = list(itertools.chain.from_iterable(rows))
                writer.extend_ragged("stretches", window[order], list(map(len, rows)))
            else:
                writer.extend_ragged("stretches", window, [1] * len(window))
        return LaidOut.of_cut(examples, inputs, targets, is_cut)

    def rows(self, tokens: Tokens, entry: CacheEntry, seq_len: int, spec: TaskSpec) -> PackedRows:
        return PackedRows(tokens, Ragged.of([entry], "stretches"), seq_len, spec.pack)

    def alike(self, parts: Sequence[Any]) -> list[Any]:
        segmented = any(rows.segmented for rows in parts)  # Attention is quicker without segments.
        return [dataclasses.replace(rows, segmented=segmented) for rows in parts]

    def describe(self, rows: Any, tokenizer: Tokenizer | None) -> dict[str, Any]:
        row = dataclasses.replace(rows, segmented=True)[0]
        targets, mask = (row[name][row["segment_ids"] == 1] for name in ("targets", "mask"))
        return {"example": scored_pieces(row["inputs"][0], targets, mask, tokenizer)}


def _spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For groups of these sizes laid end to end, each member's group and its rank in it."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - (np.cumsum(counts) - counts)[groups]
