"""Rows of one record each, with the tiles of its pictures."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from jaxtrain.data.images.shown import ShownPicture
from jaxtrain.data.mapped_rows import MappedRows
from jaxtrain.data.preparation import picture_files
from jaxtrain.data.preparation.examples import Examples, Tokens
from jaxtrain.data.preparation.layout import LaidOut, RowLayout, scored_pieces
from jaxtrain.data.preparation.reading import RecordShard
from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.preparation.task_files import TaskFiles
from jaxtrain.data.records.media import PICTURE
from jaxtrain.data.records.pictures import PictureReader, without_break
from jaxtrain.data.records.record import Record
from jaxtrain.data.text.passages import Passage
from jaxtrain.data.text.template_chats import Rendered
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError, DataError
from jaxtrain.storage.arrays import Array, ArrayWriter
from jaxtrain.storage.cache import CacheEntry

_ROW = np.dtype([("number", "<i8"), ("start", "<i8"), ("inputs", "<i4"), ("tiles", "<i4")])


class Tiling(Protocol):
    """How a processor turns a picture into tiles and text. Its `repr` names all its settings."""

    @property
    def token(self) -> str:
        """What the chat template writes for a picture."""

    @property
    def tile(self) -> int:
        """The side of a tile, in pixels."""

    @property
    def tokens_per_tile(self) -> int:
        """How many of a row's positions a tile takes."""

    def text(self, height: int, width: int) -> str:
        """What stands for a picture of this size, with one `token` for each of its vectors."""

    def tiles(self, pixels: np.ndarray) -> np.ndarray:
        """`uint8[tiles, tile, tile, 3]`, of `uint8[height, width, 3]`."""


def tiles_of(pictures: Sequence[ShownPicture], tiling: Tiling, least: int) -> np.ndarray:
    """The pictures' tiles, with black ones up to `least`."""
    real = [tile for picture in pictures for tile in tiling.tiles(picture.pixels())]
    black = np.zeros((tiling.tile, tiling.tile, 3), np.uint8)
    return np.stack(real + [black] * (least - len(real)))


@dataclasses.dataclass(frozen=True)
class PictureRows(MappedRows):
    """A row has `inputs`, `targets` and `mask`, each `[seq_len]`, `tiles`, and their `tile_count`.

    Every row is padded to `seq_len` and to `most_tiles`.
    """

    tokens: Tokens
    table: Array
    tiling: Tiling
    seq_len: int
    most_tiles: int

    def __len__(self) -> int:
        return len(self.table)

    def _read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        table, places = self.table.take(indices), np.arange(self.seq_len + 1)
        real = places <= table["inputs"][:, None]
        at = table["start"][:, None] + np.where(real, places, 0)
        ids = np.where(real, self.tokens.ids.take(at), 0).astype(np.int32)
        tiles = [tiles_of(self.pictures(row), self.tiling, self.most_tiles) for row in table]
        return {
            "inputs": ids[:, :-1].copy(),
            "targets": ids[:, 1:].copy(),
            "mask": (real & self.tokens.is_scored(at))[:, 1:].copy(),
            "tiles": np.stack(tiles),
            "tile_count": table["tiles"].astype(np.int32),
        }

    def pictures(self, row: np.void) -> list[ShownPicture]:
        """Those of a row of `table` that its cut has left."""
        pictures, _ = self.tokens.pictures(row["number"])
        return within(pictures, self.tiling, row["tiles"])


def within(pictures: list[ShownPicture], tiling: Tiling, tiles: int) -> list[ShownPicture]:
    """The first pictures, which have so many tiles together."""
    ends = itertools.accumulate(tiling.text(*one.size).count(tiling.token) for one in pictures)
    return pictures[: sum(end <= tiles * tiling.tokens_per_tile for end in ends)]


@dataclasses.dataclass(frozen=True)
class Pictured(RowLayout):
    """A record is cut after a scored token. No picture is scored, so none is ever cut into.

    `token_id` is that of the tiling's token.
    """

    shows_pictures = True

    tiling: Tiling
    token_id: int

    def find_files(self, spec: TaskSpec, to_evaluate: bool) -> TaskFiles:
        return picture_files.find(spec, to_evaluate, self.as_format_2)

    def shards(self, files: Sequence[Any], spec: TaskSpec) -> list[RecordShard]:
        return picture_files.shards(files, spec, self.reader(spec))

    def reader(self, spec: TaskSpec) -> PictureReader:
        """Without a `task_field`, a field named `task` is that."""
        field = "task" if spec.task_field is None else spec.task_field
        needs_task = spec.needs_task and spec.task_field is not None
        reader = PictureReader.create(
            spec.fields, field, needs_task=needs_task, **self.reader_options(spec)
        )
        return dataclasses.replace(
            reader,
            shapes=reader.shapes if spec.fields else [*reader.shapes, {"text": ["caption"]}],
            image_field=spec.image_field,
            caption_prompt=spec.caption_prompt,
        )

    def render(
        self, record: Record, pictures: Sequence[ShownPicture], tokenizer: Tokenizer
    ) -> Rendered:
        passages, notes = super().render(record, pictures, tokenizer)
        for passage in passages:
            marks = sum(piece.text.count(self.tiling.token) for piece in passage.pieces)
            if marks > len(pictures) or (marks < len(pictures) and passage is passages[-1]):
                raise DataError(
                    f"the chat template writes {marks} of its {len(pictures)} pictures."
                )
        return Rendered([self.spell_pictures(passage, pictures) for passage in passages], notes)

    def mark_pictures(self, prompt: str, count: int) -> str:
        text = without_break(prompt)
        text = text if PICTURE in text else PICTURE * count + text
        if text.count(PICTURE) != count:
            raise ConfigError(
                f"The prompt has {text.count(PICTURE)} of {PICTURE}, for {count} picture(s). Give "
                "each --image one, or leave them all out."
            )
        return text

    def spell_pictures(self, passage: Passage, pictures: Sequence[ShownPicture]) -> Passage:
        texts, pieces = (self.tiling.text(*picture.size) for picture in pictures), []
        for piece in passage.pieces:
            first, *rest = piece.text.split(self.tiling.token) if pictures else [piece.text]
            pieces.append(piece._replace(text=first + "".join(next(texts) + text for text in rest)))
        return passage._replace(pieces=pieces)

    def lay_out(
        self, examples: Examples, seq_len: int, spec: TaskSpec, writer: ArrayWriter
    ) -> LaidOut:
        inputs, targets = examples.cut(seq_len)
        table = np.zeros(len(kept := np.flatnonzero(inputs)), _ROW)
        table["number"], table["start"] = examples.number[kept], examples.start[kept]
        table["inputs"] = inputs[kept]
        table["tiles"] = [self.count_tiles(examples.ids(one, inputs[one])) for one in kept.tolist()]
        writer.extend("rows", table)
        return LaidOut.of_cut(examples, inputs, targets, inputs < examples.length - 1)

    def count_tiles(self, ids: Sequence[int] | np.ndarray) -> int:
        """How many tiles these ids stand for."""
        return int(np.equal(ids, self.token_id).sum()) // self.tiling.tokens_per_tile

    def rows(self, tokens: Tokens, entry: CacheEntry, seq_len: int, spec: TaskSpec) -> PictureRows:
        table = Array.of([entry], "rows")
        length, tiles = (int(table.whole()[name].max(initial=1)) for name in ("inputs", "tiles"))
        return PictureRows(tokens, table, self.tiling, length, tiles)

    def alike(self, parts: Sequence[PictureRows]) -> list[PictureRows]:
        length, tiles = np.max([(rows.seq_len, rows.most_tiles) for rows in parts], 0).tolist()
        return [dataclasses.replace(rows, seq_len=length, most_tiles=tiles) for rows in parts]

    def is_question(self, examples: Examples, rows: PictureRows, seq_len: int) -> np.ndarray:
        return super().is_question(examples, rows, seq_len) & (examples.prompt <= seq_len)

    def describe(self, rows: PictureRows, tokenizer: Tokenizer | None) -> dict[str, Any]:
        row, table, token = rows[0], rows.table.whole(), self.tiling.token
        targets, mask = (row[name][: table["inputs"][0]] for name in ("targets", "mask"))
        pieces = scored_pieces(row["inputs"][0], targets, mask, tokenizer)
        for piece in pieces:
            piece["text"] = re.sub(
                f"({re.escape(token)})+",
                lambda run: f"{token}x{run[0].count(token)}",
                piece["text"],
            )
        tiles = {"tiles": int(table["tiles"].sum()), "most_tiles": rows.most_tiles}
        return {"padded_to": rows.seq_len, **tiles, "example": pieces}
