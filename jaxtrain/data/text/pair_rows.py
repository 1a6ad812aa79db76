"""Rows of preference pairs, read from memory-mapped files."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxtrain.data.mapped_arrays import map_file
from jaxtrain.data.mapped_rows import MappedRows

PAIR = np.dtype(
    [
        ("starts", "<i8", 2),  # Each side's first token in the files.
        ("lengths", "<i8", 2),  # Each side's number of targets, which is that of its inputs.
        ("scored", "<i8", 2),  # How many of them are scored.
        ("shared", "<i8"),  # How many inputs the sides start with in common.
        ("fault", "<i8"),  # Above 0 if the pair cannot be learned from.
        ("chat", "<i8"),  # 1 for turns, 0 for a prompt and its completions.
    ]
)


class Widths(NamedTuple):
    """The positions of a side; of both, with their shared start once; and of a side's answer."""

    side: int
    merged: int
    answer: int

    @classmethod
    def fitting(cls, pairs: np.ndarray) -> "Widths":
        """The least that hold all of `pairs`, an array of `PAIR`."""
        sizes = pairs["lengths"], pairs["lengths"].sum(1) - pairs["shared"], pairs["scored"]
        return cls(*(int(size.max(initial=1)) for size in sizes))


@dataclass(frozen=True)
class PairRows(MappedRows):
    """A row is a pair: `inputs`, `targets` and `mask`, each `[2, side]`, the chosen side first.

    Three more arrays let a model read the shared start once, in a merged row: all of the chosen
    side, and then the rest of the other. `origins`, `[merged]`, has each of its positions' index
    among the `2 * side` inputs, and `places`, `[2, side]`, is the reverse. `answers`,
    `[2, answer]`, has each side's scored positions, and then unscored ones as padding.

    Attributes:
        folder: Has the ids (`tokens.bin`) and whether each is scored (`scored.bin`).
        pairs: `[rows]` of `PAIR`.
    """

    folder: Path
    pairs: np.ndarray
    widths: Widths

    def __len__(self) -> int:
        return len(self.pairs)

    def _read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        (tokens, scored), pairs = self._maps, self.pairs[indices]
        side, merged = np.arange(self.widths.side), np.arange(self.widths.merged)
        real = side < pairs["lengths"][..., None]
        at = np.where(real, pairs["starts"][..., None] + side, 0)
        mask = real & scored[at + 1]

        chosen, rejected = np.hsplit(pairs["lengths"], 2)
        shared = pairs["shared"][:, None]
        shift = chosen - shared  # How far the rejected side's own inputs move in the merged row.
        origins = np.where(merged < chosen, merged, len(side) + merged - shift)
        places = np.stack(np.broadcast_arrays(side, side + np.where(side < shared, 0, shift)), 1)
        numbers = {
            "inputs": np.where(real, tokens[at], 0),
            "targets": np.where(real, tokens[at + 1], 0),
            "origins": np.where(merged < shift + rejected, origins, 0),
            "places": np.where(real, places, 0),
            "answers": np.argsort(~mask, kind="stable")[..., : self.widths.answer],
        }
        return {name: x.astype(np.int32) for name, x in numbers.items()} | {"mask": mask}

    def questions(self, count: int) -> list[tuple[list[int], list[int]]]:
        """The prompt and the last chosen answer, less its end, of up to `count` pairs, as ids."""
        (tokens, scored), count, found = self._maps, min(count, len(self)), []
        for pair in self.pairs[np.arange(count) * len(self) // max(count, 1)]:
            start, stop = pair["starts"][0], pair["starts"][0] + pair["lengths"][0] + 1
            cut = start + np.flatnonzero(~scored[start:stop])[-1] + 1
            found.append((tokens[start:cut].tolist(), tokens[cut : stop - 1].tolist()))
        return found

    @cached_property
    def _maps(self) -> tuple[np.ndarray, np.ndarray]:
        return map_file(self.folder / "tokens.bin", "<i4"), map_file(
            self.folder / "scored.bin", "?"
        )
