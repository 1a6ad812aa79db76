"""Turns the records of each shard into ids, once, in the cache."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.data.files.versions import version_of
from jaxtrain.data.held_out import MARK, mark_of
from jaxtrain.data.images.pictures import find_image
from jaxtrain.data.images.shown import ShownPicture, show, to_bytes
from jaxtrain.data.preparation.examples import Examples, Tokens
from jaxtrain.data.preparation.index import Index, picture_names
from jaxtrain.data.preparation.layout import RowLayout
from jaxtrain.data.preparation.reading import SKIP_ADVICE, Found, RecordShard
from jaxtrain.data.records.notices import Notices
from jaxtrain.data.text.passages import encode_passages
from jaxtrain.data.text.token_rows import token_dtype
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import DataError
from jaxtrain.storage.arrays import Array, ArrayWriter, Ragged, writing_arrays
from jaxtrain.storage.cache import CacheEntry, digest
from jaxtrain.storage.shards import (
    Shard,
    cached_shards,
    describe_need,
    until_abandoned,
)

logger = logging.getLogger(__name__)

_EXAMPLE = np.dtype([("length", "<u4"), ("targets", "<u4"), ("prompt", "<u4")])
_BATCH_BYTES = 1 << 18
_SAMPLED_SHARDS, _SAMPLE_BYTES, _SAMPLE_RECORDS = 16, 1 << 16, 64
_LAYOUT_BYTES = 12  # About what a layout adds for each example.
_SHOWN_QUESTION = 500
_REMEMBERED_PICTURES = 100_000


@dataclasses.dataclass(frozen=True)
class Encoded:
    """All examples of an index's records.

    Attributes:
        key: Changes whenever they do.
        counts: `[records]`: how many each has. One that was skipped has none.
        picture_hashes: `[records]`, or empty if the layout shows no pictures.
        picture_marks: For each record, the `MARK` of each of its pictures.
    """

    key: str
    examples: Examples
    counts: np.ndarray
    picture_hashes: np.ndarray
    picture_marks: Ragged | None
    notices: Notices

    def of(self, records: np.ndarray) -> Examples:
        """The examples of these ascending records."""
        counts = self.counts[records].astype(np.int64)
        shifts = np.searchsorted(self.examples.record, records) - (counts.cumsum() - counts)
        return self.examples[np.repeat(shifts, counts) + np.arange(counts.sum())]


def encode_records(index: Index, layout: RowLayout, tokenizer: Tokenizer, skip: bool) -> Encoded:
    """Encodes the shards that the cache lacks, several at once.

    Raises:
        DataError: A picture, the template or the tokenizer fails on a record, and `skip` is off.
    """
    encoder = _Encoder(layout, tokenizer, skip)

    def job(shard: RecordShard, indexed: CacheEntry) -> Shard:
        def check() -> None:
            shard.check()
            if _picture_versions(shard, indexed) != stamp:
                raise DataError("A picture changed while it was being read. Run the command again.")

        stamp = _picture_versions(shard, indexed)
        build = functools.partial(encoder.write, shard, Array.of([indexed], "records"))
        return Shard(
            [shard.key, stamp, repr(layout), tokenizer.fingerprint], writing_arrays(build), check
        )

    def announce(missing: list[int]) -> None:
        records = sum(len(index.sizes(number)) for number in missing)
        need = describe_need(encoder.estimated_bytes(index, missing))
        logger.info("Tokenizing %s records, for %s", f"{records:,}", need)

    jobs = list(map(job, index.shards, index.entries))
    entries = cached_shards("record-tokens", jobs, announce, in_processes=True)
    ids, bits, table, counts, hashes = (
        Array.of(entries, name) for name in ("ids", "bits", "examples", "counts", "picture_hashes")
    )
    tokens = Tokens(ids, bits, Ragged.of(entries, "shown") if layout.shows_pictures else None)
    lengths = (file.map()["length"].astype(np.int64) for file in table.files)
    starts = [first + one.cumsum() - one for first, one in zip(ids.firsts, lengths, strict=False)]
    columns = table.whole()
    examples = Examples(
        tokens,
        np.arange(len(table)),
        np.repeat(np.arange(len(counts)), counts.whole()),
        np.concatenate(starts),
        *(columns[name] for name in ("length", "targets", "prompt")),
    )
    key = digest([job.key for job in jobs])
    marks = Ragged.of(entries, "picture_marks") if layout.shows_pictures else None
    return Encoded(key, examples, counts.whole(), hashes.whole(), marks, index.notices(entries))


def _picture_versions(shard: RecordShard, indexed: CacheEntry) -> str:
    """A hash that changes when a picture of the shard is moved or written to."""
    stamp = hashlib.sha256()
    for file, name in picture_names(indexed):
        path = ""
        with contextlib.suppress(DataError):  # Encoding says so, with the record's place.
            path = str(find_image(shard.roots[file], name))
        stamp.update(json.dumps([path, version_of(path)]).encode())
    return stamp.hexdigest()


class _Batch(NamedTuple):
    """Some records' part of each array. `shown` has an item for each example, or none."""

    ids: np.ndarray
    is_scored: np.ndarray
    examples: np.ndarray
    counts: np.ndarray
    picture_hashes: np.ndarray
    shown: list[bytes]
    picture_marks: list[list[int]]

    @property
    def stored_bytes(self) -> float:
        arrays = self.ids, self.examples, self.counts, self.picture_hashes
        more = len(self.ids) / 8 + len(self.examples) * _LAYOUT_BYTES + sum(map(len, self.shown))
        return sum(array.nbytes for array in arrays) + more


class _Encoder:
    def __init__(self, layout: RowLayout, tokenizer: Tokenizer, skip_bad: bool) -> None:
        self._layout, self._tokenizer, self._skip_bad = layout, tokenizer, skip_bad
        self._shown: dict[tuple[Path, str], ShownPicture] = {}

    def write(self, shard: RecordShard, indexed: Array, writer: ArrayWriter) -> dict[str, Any]:
        """Writes a shard's arrays. `indexed` is its part of the index."""
        notices, unpacked = Notices(), np.zeros(0, bool)
        records = until_abandoned(shard.read(Notices()))
        counts = np.bincount(indexed.whole()["size"].cumsum(dtype=np.int64) // _BATCH_BYTES)
        for count in [0, *counts[counts > 0].tolist()]:  # The first sets the arrays' types.
            for batch in self._batches(shard, list(itertools.islice(records, count)), notices):
                for name in ("ids", "examples", "counts", "picture_hashes"):
                    writer.extend(name, getattr(batch, name))
                shown = np.frombuffer(b"".join(batch.shown), np.uint8)
                writer.extend_ragged("shown", shown, list(map(len, batch.shown)))
                marks = np.fromiter(itertools.chain(*batch.picture_marks), MARK)
                writer.extend_ragged("picture_marks", marks, list(map(len, batch.picture_marks)))
                unpacked = np.concatenate([unpacked, batch.is_scored])
                whole, unpacked = np.split(unpacked, [len(unpacked) // 8 * 8])
                writer.extend("bits", np.packbits(whole, bitorder="little"))
        # The next shard's ids then start on a byte of `bits`.
        writer.extend("bits", np.packbits(unpacked, bitorder="little"))
        writer.extend("ids", np.zeros(-len(unpacked) % 8, batch.ids.dtype))
        return {"notices": dataclasses.asdict(notices)}

    def estimated_bytes(self, index: Index, shards: Sequence[int]) -> float:
        """From the opening records of a few shards, evenly spaced."""
        sampled = stored = 0.0
        for number in shards[:: -(-len(shards) // _SAMPLED_SHARDS)]:
            shard, sizes = index.shards[number], index.sizes(number)[:_SAMPLE_RECORDS]
            sizes = sizes[: 1 + np.searchsorted(sizes.cumsum(), _SAMPLE_BYTES)]
            records = list(itertools.islice(shard.read(Notices()), len(sizes)))
            stored += sum(batch.stored_bytes for batch in self._batches(shard, records, Notices()))
            sampled += float(sizes.sum())
        return sum(float(index.sizes(number).sum()) for number in shards) * stored / (sampled or 1)

    def _show(self, root: Path, picture: str | bytes) -> ShownPicture:
        """Many records may name one picture, which is then decoded once."""
        if isinstance(picture, bytes):
            return show(root, picture)
        if (root, picture) not in self._shown:
            if len(self._shown) >= _REMEMBERED_PICTURES:
                self._shown.clear()
            self._shown[root, picture] = show(root, picture)
        return self._shown[root, picture]

    def _batches(
        self, shard: RecordShard, records: list[Found], notices: Notices
    ) -> Iterator[_Batch]:
        """One batch of all records, unless one of them fails."""
        try:
            yield self._encode(shard, records, notices)
        except DataError as error:
            if len(records) > 1:
                for found in records:
                    yield from self._batches(shard, [found], notices)
                return
            if not self._skip_bad:
                raise DataError(f"{shard.where(records[0])}: {error} {SKIP_ADVICE}") from None
            notices.skip(records[0].file, f"{records[0].place}: {error}")
            nothing, hashes = self._encode(shard, [], notices), [b""] * self._layout.shows_pictures
            yield nothing._replace(
                counts=np.zeros(1, "<u2"),
                picture_hashes=np.array(hashes, "V8"),
                picture_marks=[[]] * len(hashes),
            )

    def _encode(self, shard: RecordShard, records: list[Found], notices: Notices) -> _Batch:
        layout, tokenizer = self._layout, self._tokenizer
        passages, counts, hashes, shown, marks = [], [], [], [], []
        notes = collections.Counter[str]()
        for found in records:
            root, record = shard.roots[found.file], found.record
            pictures = [self._show(root, one) for one in record.pictures]
            rendered = layout.render(record, pictures, tokenizer)
            passages += rendered.passages
            counts.append(len(rendered.passages))
            if rendered.notes:
                notes.update(rendered.notes)
            if layout.shows_pictures:
                question = record.last_exchange[0][:_SHOWN_QUESTION]
                shown += [to_bytes(pictures, question)] * counts[-1]
                hashes.append(hashlib.sha256(repr([p.sha256 for p in pictures]).encode()).digest())
                marks.append([mark_of(picture.sha256.encode()) for picture in pictures])
        pieces = encode_passages(tokenizer, passages)
        notices.add(Notices(template=notes), 0)
        sizes = np.array([len(ids) for ids in pieces], np.int64)
        flags = np.array([piece.scored for one in passages for piece in one.pieces], bool)
        return _Batch(
            np.fromiter(itertools.chain.from_iterable(pieces), token_dtype(tokenizer.vocab_size)),
            np.repeat(flags, sizes),
            _measure(sizes, flags, np.array([len(one.pieces) for one in passages], np.int64)),
            np.array(counts, "<u2"),
            np.array([one[:8] for one in hashes], "V8"),
            shown,
            marks,
        )


def _measure(sizes: np.ndarray, flags: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    """`_EXAMPLE`s of so many `pieces` each, from each piece's size and whether it is scored."""
    examples, firsts, ends = (
        np.zeros(len(pieces), _EXAMPLE),
        pieces.cumsum() - pieces,
        sizes.cumsum(),
    )
    if len(examples):
        starts = (ends - sizes)[firsts]
        opens_scored = flags[np.searchsorted(ends, starts, "right")]
        context_ends = np.maximum.reduceat(np.where(flags | (sizes == 0), 0, ends), firsts)
        examples["length"] = np.add.reduceat(sizes, firsts)
        examples["targets"] = np.add.reduceat(sizes * flags, firsts) - opens_scored
        examples["prompt"] = np.maximum(context_ends - starts, 0)
    return examples
