"""Checks each record's pictures and turns it into ids, once, in the cache."""

import array
import collections
import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.data.cache import cached
from jaxtrain.data.files.versions import version_of
from jaxtrain.data.images.pictures import Picture, find_image, read_image
from jaxtrain.data.records.record import Record
from jaxtrain.data.records.store import RecordStore, RecordWriter
from jaxtrain.data.text.passages import Passage, encode_passages
from jaxtrain.data.text.record_text import render_record
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import DataError
from jaxtrain.recipes.vlm.family import Tiling
from jaxtrain.recipes.vlm.source import Description
from jaxtrain.recipes.vlm.task_files import EMBEDDED, StoredRecords

MAX_PICTURE_BYTES = 512 << 20
_SHOWN_BAD = 3

INDEX = np.dtype([(name, np.int64) for name in ("number", "record", "length", "whole", "tiles")])
"""An example's number and its record's, its targets after and before any cut, and its tiles."""


class PictureFile(NamedTuple):
    """`size` bytes from `offset` of a file. `name` is as its record has it; "" if embedded."""

    path: str
    offset: int
    size: int
    name: str
    sha256: str = ""

    def content(self) -> bytes:
        """Raises a DataError if the file is gone."""
        if self.size > MAX_PICTURE_BYTES:
            raise DataError(f"the image {self.name!r:.200} is over 512 MB. Scale it down.")
        try:
            with open(self.path, "rb") as file:
                file.seek(self.offset)
                return file.read(self.size)
        except OSError as error:
            raise DataError(f"the image {self.path!r} cannot be read: {error.strerror}.") from None

    def pixels(self) -> np.ndarray:
        """`uint8[height, width, 3]`. Raises a DataError if it is not the picture that it was."""
        content = self.content()
        if self.sha256 and hashlib.sha256(content).hexdigest() != self.sha256:
            raise DataError(f"the image {self.path!r} has changed since the run began. Restore it.")
        return read_image(Picture(self.name or "in it", content))


class Example(NamedTuple):
    """What a row is made of.

    Attributes:
        scored: the start and the end of each stretch of `ids` that is scored.
        prompt: how many ids come before the last answer; 0 if it is no question.
        question, answer: the texts of the last two turns.
    """

    ids: list[int]
    scored: list[tuple[int, int]]
    pictures: list[PictureFile]
    prompt: int = 0
    question: str = ""
    answer: str = ""

    @classmethod
    def from_json(cls, stored: list[Any]) -> "Example":
        """The reverse of `json.dumps`."""
        example = cls(*stored)
        return example._replace(pictures=[PictureFile(*one) for one in example.pictures])


@dataclasses.dataclass(frozen=True)
class EncodedRecords:
    """The examples of some files. One that is cut to nothing has a `length` of 0.

    Attributes:
        tasks: each task's `INDEX`, and a hash of its ids and pictures.
        bad: the number of records that were skipped, and the first few reasons.
        notes: in how many records the chat template does something, such as leave out `tools`.
    """

    store: RecordStore
    tasks: dict[str, tuple[np.ndarray, str]]
    bad: tuple[int, list[str]]
    notes: dict[str, int]


def with_pictures(passage: Passage, tiling: Tiling, sizes: Sequence[Sequence[int]]) -> Passage:
    """The passage with each picture's mark spelled out. `sizes` are heights and widths."""
    texts, pieces = (tiling.text(*size) for size in sizes), []
    for piece in passage.pieces:
        first, *rest = piece.text.split(tiling.token)
        pieces.append(piece._replace(text=first + "".join(next(texts) + text for text in rest)))
    return passage._replace(pieces=pieces)


def open_examples(
    records: StoredRecords, model: Description, tokenizer: Tokenizer, seq_len: int, skip_bad: bool
) -> EncodedRecords:
    """Decodes every picture, unless none has been written to since the cache was filled.

    Raises:
        DataError: naming the file and the line of a picture that is missing, damaged or too large.
    """

    def build(folder: Path) -> dict[str, Any]:
        return _build(folder, records, _Maker(model, tokenizer, seq_len), skip_bad)

    def check() -> None:
        if _stamp(records) != stamp:
            raise DataError("A picture changed while it was being read. Run the command again.")

    stamp = _stamp(records)
    shapes = [repr(model.tiling), model.vision.token_id, tokenizer.fingerprint, seq_len]
    entry = cached("picture_examples", [records.key, stamp, shapes], build, check)
    hashes, bad, notes = (entry.metadata[name] for name in ("hashes", "bad", "notes"))
    tasks = {
        name: (np.load(entry.folder / f"{number}.npy"), sha256)
        for number, (name, sha256) in enumerate(hashes.items())
    }
    return EncodedRecords(RecordStore(entry.folder, records.store.files), tasks, bad, notes)


def _stamp(records: StoredRecords) -> str:
    """A hash that changes when a picture is moved or written to."""
    stamp = hashlib.sha256(json.dumps(str(records.folder)).encode())
    for _, (file, _, pictures) in records.store.read(range(len(records.store))):
        for name in pictures:
            if isinstance(name, str):
                try:
                    path = str(find_image(records.roots[file], name))
                except DataError:  # Building says so, with the record's place.
                    path = ""
                stamp.update(json.dumps([path, version_of(path)]).encode())
    return stamp.hexdigest()


def _build(folder: Path, records: StoredRecords, maker: "_Maker", skip_bad: bool) -> dict[str, Any]:
    hashes, skipped, reasons = {}, 0, list[str]()
    with RecordWriter(folder) as writer:
        for task, (name, numbers) in enumerate(records.tasks.items()):
            index, sha256 = array.array("q"), hashlib.sha256()
            for count, (where, (file, record, named)) in enumerate(records.store.read(numbers)):
                try:
                    pictures = [_locate(records, file, one) for one in named]
                    examples = list(maker.examples(Record(*record), pictures))
                except DataError as error:
                    if not skip_bad:
                        advice = "To skip bad records, set `skip_bad: true`."
                        raise DataError(f"{where}: {error} {advice}") from None
                    skipped, reasons = skipped + 1, [*reasons, f"{where}: {error}"][:_SHOWN_BAD]
                    continue
                for example, whole, tiles in examples:
                    index.extend((len(writer), count, max(len(example.ids) - 1, 0), whole, tiles))
                    writer.add(file, where.removeprefix(f"{records.store.files[file]} "), example)
                    shown = [picture.sha256 for picture in example.pictures]
                    sha256.update(json.dumps([example.ids, example.scored, shown]).encode())
            np.save(folder / f"{task}.npy", np.frombuffer(index, INDEX))
            hashes[name] = sha256.hexdigest()
    return {"hashes": hashes, "bad": [skipped, reasons], "notes": dict(maker.notes)}


def _locate(records: StoredRecords, file: int, picture: str | list[int]) -> PictureFile:
    if not isinstance(picture, str):
        return PictureFile(str(records.folder / EMBEDDED), picture[0], picture[1], "")
    path = find_image(records.roots[file], picture)
    return PictureFile(str(path), 0, path.stat().st_size, picture)


def _checked(picture: PictureFile) -> tuple[PictureFile, tuple[int, ...]]:
    """The picture with its hash, and its height and width."""
    picture = picture._replace(sha256=hashlib.sha256(picture.content()).hexdigest())
    return picture, picture.pixels().shape[:2]


class _Maker:
    """Makes records into examples of at most `seq_len` targets."""

    def __init__(self, model: Description, tokenizer: Tokenizer, seq_len: int) -> None:
        self._model, self._tokenizer, self._seq_len = model, tokenizer, seq_len
        self._checked: Callable[[PictureFile], Any] = functools.lru_cache(100_000)(_checked)
        self.notes = collections.Counter[str]()

    def examples(
        self, record: Record, files: list[PictureFile]
    ) -> Iterator[tuple[Example, int, int]]:
        """Each example, its targets before any cut, and its tiles. Most records have one."""
        tiling, checked = self._model.tiling, list(map(self._checked, files))
        passages, notes = render_record(record, self._tokenizer)
        self.notes.update(notes)
        for passage in passages:
            marks = sum(piece.text.count(tiling.token) for piece in passage.pieces)
            if marks > len(files) or (marks < len(files) and passage is passages[-1]):
                raise DataError(f"the chat template writes {marks} of its {len(files)} pictures.")
            spelled = with_pictures(passage, tiling, [size for _, size in checked])
            example = self._whole(spelled, [picture for picture, _ in checked])
            if record.format == "chat" and passage is passages[-1]:
                *before, answer = record.messages
                question = before[-1]["content"] if before else ""
                asked = {"question": question, "answer": answer["content"]}
                example = example._replace(prompt=example.scored[-1][0], **asked)
            yield self._cut(example, [size for _, size in checked])

    def _whole(self, passage: Passage, pictures: list[PictureFile]) -> Example:
        pieces = encode_passages(self._tokenizer, [passage])
        spans = itertools.pairwise(itertools.accumulate(map(len, pieces), initial=0))
        scored: list[tuple[int, int]] = []
        for piece, (start, end) in zip(passage.pieces, spans, strict=True):
            if piece.scored:
                follows = scored and scored[-1][1] == start
                scored.append((scored.pop()[0] if follows else start, end))
        return Example(list(itertools.chain(*pieces)), scored, pictures)

    def _cut(self, example: Example, sizes: list[Sequence[int]]) -> tuple[Example, int, int]:
        """It ends on a scored token, and no picture is scored, so none is ever cut into."""
        tiling, vision, limit = self._model.tiling, self._model.vision, self._seq_len + 1
        scored = [(start, min(end, limit)) for start, end in example.scored if start < limit]
        ids = example.ids[: scored[-1][1] if scored else 0]
        tokens = ids.count(vision.token_id)
        ends = itertools.accumulate(tiling.text(*size).count(tiling.token) for size in sizes)
        kept = example.pictures[: sum(end <= tokens for end in ends)]
        prompt = example.prompt if example.prompt < limit else 0
        cut = example._replace(ids=ids, scored=scored, pictures=kept, prompt=prompt)
        return cut, len(example.ids) - 1, tokens // vision.tokens_per_tile
