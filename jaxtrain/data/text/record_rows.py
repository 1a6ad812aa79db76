"""Rows made of records, read from memory-mapped files."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from jaxtrain.data.mapped_arrays import map_file
from jaxtrain.data.mapped_rows import MappedRows


@dataclass(frozen=True)
class RecordRows(MappedRows):
    """A task of records. A row is one or more stretches of tokens, and then padding.

    Attributes:
        tokens: A folder with the ids (`tokens.bin`), whether each is scored (`scored.bin`),
            where each passage starts (`passages.bin`, with the end as a last entry), and where
            each record starts among those (`records.bin`, likewise).
        layout: A folder with each stretch's first token and number of targets (`stretches.bin`),
            and where each row starts among those (`rows.bin`, likewise).
        segmented: Adds `segment_ids` and `positions`. Rows of several stretches need them.
    """

    tokens: Path
    dtype: str
    layout: Path
    size: int
    seq_len: int
    segmented: bool

    def __len__(self) -> int:
        return self.size

    def _read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        maps = self._maps
        first = maps["rows"][indices]
        row, rank = _spread(maps["rows"][indices + 1] - first)
        starts, lengths = maps["stretches"].reshape(-1, 2)[first[row] + rank].T
        stretch, positions = _spread(lengths)
        at = starts[stretch] + positions
        real = np.arange(self.seq_len) < np.bincount(row, lengths, len(indices))[:, None]
        values = {
            "inputs": maps["tokens"][at],
            "targets": maps["tokens"][at + 1],
            "mask": maps["scored"][at + 1],
        }
        if self.segmented:
            values |= {"segment_ids": rank[stretch] + 1, "positions": positions}
        rows = {name: np.zeros(real.shape, bool if name == "mask" else np.int32) for name in values}
        for name, flat in values.items():
            rows[name][real] = flat
        return rows

    def questions(self, count: int) -> list[tuple[list[int], list[int]]]:
        """The prompt and the last answer of up to `count` evenly spaced records, as ids.

        They are whole, whatever `seq_len` is. An answer lacks its end token. Texts are left out.
        """
        bounds, last_passages, found = self._maps["passages"], self._maps["records"][1:] - 1, []
        asked = last_passages[~self._maps["scored"][bounds[last_passages]]]
        count = min(count, len(asked))
        for passage in asked[np.arange(count) * len(asked) // max(count, 1)]:
            span = slice(bounds[passage], bounds[passage + 1])
            ids = self._maps["tokens"][span].tolist()
            cut = np.flatnonzero(~self._maps["scored"][span])[-1] + 1
            found.append((ids[:cut], ids[cut:-1]))
        return found

    @cached_property
    def _maps(self) -> dict[str, np.ndarray]:
        return {
            name: map_file(folder / f"{name}.bin", dtype)
            for folder, name, dtype in (
                (self.tokens, "tokens", self.dtype),
                (self.tokens, "scored", "?"),
                (self.tokens, "passages", "<i8"),
                (self.tokens, "records", "<i8"),
                (self.layout, "stretches", "<i8"),
                (self.layout, "rows", "<i8"),
            )
        }


def _spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For groups of these sizes laid end to end, each member's group and its rank in it."""
    groups = np.repeat(np.arange(len(counts)), counts)
    return groups, np.arange(len(groups)) - (np.cumsum(counts) - counts)[groups]
