"""Reads a task's records from its files, a shard at a time. No copy of them is kept."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxtrain.data.files.content import file_digest
from jaxtrain.data.files.encoding import choose_encoding
from jaxtrain.data.files.paths import format_suffix
from jaxtrain.data.files.versions import watch
from jaxtrain.data.loader.sources import blame
from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.records.columnar import COLUMNAR_SUFFIXES
from jaxtrain.data.records.json_files import with_numbers
from jaxtrain.data.records.lines import BadRecord, Misread, NoShape, Row
from jaxtrain.data.records.notices import Notices
from jaxtrain.data.records.readers import read_rows
from jaxtrain.data.records.record import Record
from jaxtrain.data.records.shapes import Reading, RecordReader
from jaxtrain.data.records.spellings import inner_rows
from jaxtrain.errors import DataError
from jaxtrain.storage.shards import in_groups

SKIP_ADVICE = "To skip bad records, set `skip_bad: true`."

_JSON = json.JSONEncoder(ensure_ascii=False)


class Found(NamedTuple):
    """A good record, at a `place` such as "line 3" of its shard's file number `file`.

    `as_read` is the record before any `encode` of the recipe's. `references` and `columns` are
    those of its `Reading`. One that `repeats` an earlier one's question is not asked.
    """

    file: int
    place: str
    task: str
    record: Record
    as_read: Record
    references: Sequence[str] | None = None
    columns: Mapping[str, Any] = {}
    repeats: bool = False

    @property
    def fields(self) -> dict[str, Any]:
        """The `columns`, as a user's function gets them."""
        return with_numbers(dict(self.columns))


@dataclasses.dataclass(frozen=True, eq=False)
class RecordShard:
    """Files that are prepared together.

    Attributes:
        roots: For each file, the folder that the names of its pictures are relative to.
        key: Changes whenever `read` would give other records.
        check: Raises a DataError if a file has been written to since `key` was made.
        read: Yields the good records, and notes what else it met.
    """

    files: Sequence[Path]
    roots: Sequence[Path]
    key: object
    check: Callable[[], None]
    read: Callable[[Notices], Iterator[Found]]

    def where(self, found: Found) -> str:
        """Such as "a.jsonl line 3"."""
        return f"{self.files[found.file]} {found.place}"


def as_bytes(record: Record) -> bytes:
    """A record's text in a form that does not depend on how its file was saved."""
    sides = (_JSON.encode(side.stored) for side in record.sides)
    return "".join(sides).encode(errors="surrogatepass")


def _readings(
    reader: RecordReader, place: str, value: object
) -> Iterator[tuple[str, Reading | BadRecord | None]]:
    """What a row gives. One that fits no shape may hold records, as in SQuAD's own files."""
    try:
        yield place, reader.read(value)
    except BadRecord as problem:
        rows = inner_rows(value) if isinstance(problem, NoShape) and not reader.as_format_2 else []
        numbered = (Row(f"{place}, item {number}", row) for number, row in enumerate(rows, 1))
        inner = [reading for row in numbered for reading in _readings(reader, *row)]
        is_nested = not all(isinstance(found, NoShape) for _, found in inner)
        yield from inner if is_nested else [(place, problem)]


def read_file(
    path: Path, file: int, spec: TaskSpec, reader: RecordReader, notices: Notices
) -> Iterator[Found]:
    """The good records of a shard's file number `file`."""
    codec = spec.encoding
    if format_suffix(path) not in COLUMNAR_SUFFIXES:
        codec, guessed = choose_encoding(path, codec)
        if guessed:
            notices.guessed.setdefault(codec, file)
    tell = functools.partial(notices.remark, file)
    rows = read_rows(path, codec, reader, tell=tell)
    for place, found in (reading for row in rows for reading in _readings(reader, *row)):
        if isinstance(found, Misread):
            raise DataError(f"{path} {place} {found}")
        if isinstance(found, BadRecord):
            if not spec.skip_bad:
                raise DataError(f"{path} {place} {found} {SKIP_ADVICE}")
            notices.skip(file, f"{place} {found}")
            continue
        if found is None:
            continue
        if notices.absent:
            notices.absent = [name for name in notices.absent if name not in map(str, found.read)]
        if found.record is None:
            notices.left_out[found.left_out] = notices.left_out.get(found.left_out, 0) + 1
            continue
        if found.unused:
            notices.count_unused(found.unused)
        record = found.record
        yield Found(file, place, found.task, record, record, found.references, found.columns)


def record_shards(
    files: Sequence[Path],
    spec: TaskSpec,
    reader: RecordReader,
    read: Callable[[Path, int, TaskSpec, RecordReader, Notices], Iterator[Found]] = read_file,
    image_root: Path | None = None,
) -> list[RecordShard]:
    """`files` in shards: a file each, unless they are very many and small."""

    def shard(paths: list[Path]) -> RecordShard:
        def read_all(notices: Notices) -> Iterator[Found]:
            notices.absent = list(map(str, reader.named))
            for file, path in enumerate(paths):
                yield from read(path, file, spec, reader, notices)

        def check() -> None:
            for path in paths:
                unchanged[path]()

        contents = [[format_suffix(path), hashes[path]] for path in paths]
        key = [contents, spec.encoding, repr(reader), spec.skip_bad]
        return RecordShard(paths, [image_root or p.parent for p in paths], key, check, read_all)

    unchanged = {file: watch([file]) for file in files}
    hashes = {file: file_digest(file) for file in files}
    return list(map(shard, in_groups(files, lambda file: (hashes[file], file.stat().st_size))))


def with_encode(shard: RecordShard, encode: Callable[[Record], Record]) -> RecordShard:
    """The shard of what a recipe's `encode` makes of each record.

    Nothing tells whether a function has been edited, so it is run, and its results are the key.
    """

    def read(notices: Notices) -> Iterator[Found]:
        for found in shard.read(notices):
            with blame(f"{shard.where(found)}: encode failed"):
                record = encode(found.record)
                if not isinstance(record, Record):
                    raise DataError(f"it gave a {type(record).__name__}. Return a jaxtrain.Record.")
            yield found._replace(record=record)

    results = hashlib.sha256()
    for found in read(Notices()):
        results.update(as_bytes(found.record) + repr(found.record.pictures).encode())
    return dataclasses.replace(shard, key=[shard.key, results.hexdigest()], read=read)


def read_again(shards: Sequence[RecordShard]) -> Iterator[tuple[str, Found]]:
    """The records of shards that have been indexed, each after its file and line."""
    for shard in shards:
        shard.check()
        yield from ((shard.where(found), found) for found in shard.read(Notices()))
        shard.check()
