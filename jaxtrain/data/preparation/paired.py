"""Rows of one preference each: a chosen and a rejected answer, which share their prompt."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.data.images.shown import ShownPicture
from jaxtrain.data.mapped_rows import MappedRows
from jaxtrain.data.preparation.examples import Examples, Tokens
from jaxtrain.data.preparation.layout import TOO_LONG, LaidOut, RowLayout, scored_pieces
from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.records.pairs import PairReader
from jaxtrain.data.records.record import Record
from jaxtrain.data.text.template_chats import Rendered
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import DataError
from jaxtrain.storage.arrays import Array, ArrayWriter
from jaxtrain.storage.cache import CacheEntry

_PAIR = np.dtype(
    [
        ("starts", "<i8", 2),  # Each side's first token.
        ("lengths", "<i4", 2),  # Each side's number of targets, which is that of its inputs.
        ("scored", "<i4", 2),  # How many of them are scored.
        ("shared", "<i4"),  # How many inputs the sides start with in common.
    ]
)


class Widths(NamedTuple):
    """The positions of a side; of both, with their shared start once; and of a side's answer."""

    side: int
    merged: int
    answer: int


@dataclasses.dataclass(frozen=True)
class PairRows(MappedRows):
    """A row is a pair: `inputs`, `targets` and `mask`, each `[2, side]`, the chosen side first.

    Three more arrays let a model read the shared start once, in a merged row: all of the chosen
    side, and then the rest of the other. `origins`, `[merged]`, has each of its positions' index
    among the `2 * side` inputs, and `places`, `[2, side]`, is the reverse. `answers`,
    `[2, answer]`, has each side's scored positions, and then unscored ones as padding.
    """

    tokens: Tokens
    pairs: Array
    widths: Widths

    @property
    def seq_len(self) -> int:
        """The positions that a model reads for one row."""
        return self.widths.merged

    def __len__(self) -> int:
        return len(self.pairs)

    def _read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        ids, pairs = self.tokens.ids, self.pairs.take(indices)
        side, merged = np.arange(self.widths.side), np.arange(self.widths.merged)
        real = side < pairs["lengths"][..., None]
        at = pairs["starts"][..., None] + np.where(real, side, 0)
        mask = real & self.tokens.is_scored(at + 1)
        chosen, rejected = np.hsplit(pairs["lengths"], 2)
        shared = pairs["shared"][:, None]
        shift = chosen - shared  # How far the rejected side's own inputs move in the merged row.
        origins = np.where(merged < chosen, merged, len(side) + merged - shift)
        places = np.stack(np.broadcast_arrays(side, side + np.where(side < shared, 0, shift)), 1)
        numbers = {
            "inputs": np.where(real, ids.take(at), 0),
            "targets": np.where(real, ids.take(at + 1), 0),
            "origins": np.where(merged < shift + rejected, origins, 0),
            "places": np.where(real, places, 0),
            "answers": np.argsort(~mask, kind="stable")[..., : self.widths.answer],
        }
        return {name: x.astype(np.int32) for name, x in numbers.items()} | {"mask": mask}


@dataclasses.dataclass(frozen=True)
class Paired(RowLayout):
    """No pair is cut: the likelihood of half an answer says little of the whole."""

    def reader(self, spec: TaskSpec) -> PairReader:
        return PairReader.of(super().reader(spec))

    def render(
        self, record: Record, pictures: Sequence[ShownPicture], tokenizer: Tokenizer
    ) -> Rendered:
        if record.rejected is None:
            raise DataError("the recipe's encode has left it without its rejected side.")
        chosen, rejected = (RowLayout.render(self, side, (), tokenizer) for side in record.sides)
        return Rendered(
            chosen.passages + rejected.passages, sorted({*chosen.notes, *rejected.notes})
        )

    def lay_out(
        self, examples: Examples, seq_len: int, spec: TaskSpec, writer: ArrayWriter
    ) -> LaidOut:
        firsts = examples.firsts
        sides = firsts[np.diff(firsts, append=len(examples)) == 2][:, None] + np.arange(2)
        pairs, is_equal = np.zeros(len(sides), _PAIR), np.zeros(len(sides), bool)
        pairs["starts"], pairs["lengths"] = examples.start[sides], examples.length[sides] - 1
        pairs["scored"] = examples.targets[sides]
        for number, (chosen, rejected) in enumerate(map(examples.ids, pair) for pair in sides):
            shortest = min(len(chosen), len(rejected)) - 1
            differences = np.flatnonzero(chosen[:shortest] != rejected[:shortest])
            pairs["shared"][number] = differences[0] if len(differences) else shortest
            is_equal[number] = np.array_equal(chosen, rejected)
        is_long = ~is_equal & (pairs["lengths"].max(1, initial=0) > seq_len)
        writer.extend("pairs", kept := pairs[~is_equal & ~is_long])
        left_out = {
            "equal answers": int(is_equal.sum()),
            "the chat template splits an answer's turns": len(firsts) - len(sides),
            TOO_LONG: int(is_long.sum()),
        }
        positions = int(kept["lengths"].sum() - kept["shared"].sum())
        left_out = {reason: count for reason, count in left_out.items() if count}
        return LaidOut(int(kept["scored"].sum()), positions, 0, left_out)

    def rows(self, tokens: Tokens, entry: CacheEntry, seq_len: int, spec: TaskSpec) -> PairRows:
        pairs = (stored := Array.of([entry], "pairs")).whole()
        sizes = pairs["lengths"], pairs["lengths"].sum(1) - pairs["shared"], pairs["scored"]
        return PairRows(tokens, stored, Widths(*(int(size.max(initial=1)) for size in sizes)))

    def alike(self, parts: Sequence[PairRows]) -> list[PairRows]:
        widths = Widths(*np.max([rows.widths for rows in parts], 0).tolist())
        return [dataclasses.replace(rows, widths=widths) for rows in parts]

    def is_question(self, examples: Examples, rows: PairRows, seq_len: int) -> np.ndarray:
        return np.isin(examples.start, rows.pairs.whole()["starts"][:, 0])

    def describe(self, rows: PairRows, tokenizer: Tokenizer | None) -> dict[str, Any]:
        row, figures = rows[0], dict[str, Any](padded_to=rows.widths.side)
        for index, side in enumerate(("chosen", "rejected")):
            inputs, targets, mask = (row[name][index] for name in ("inputs", "targets", "mask"))
            end = mask.nonzero()[0][-1] + 1
            figures[side] = scored_pieces(inputs[0], targets[:end], mask[:end], tokenizer)
        return figures
