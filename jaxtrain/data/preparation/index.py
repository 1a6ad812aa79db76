"""Checks every record once, and keeps a few numbers of each: enough to split them into parts."""

import dataclasses
import functools
import hashlib
import json
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np

from jaxtrain.data.files.paths import name_files
from jaxtrain.data.held_out import MARK, mark_of
from jaxtrain.data.preparation.reading import RecordShard, as_bytes, with_encode
from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.records.notices import Notices, with_counts
from jaxtrain.data.records.record import Format
from jaxtrain.data.text.record_text import render
from jaxtrain.errors import DataError
from jaxtrain.storage.arrays import Array, ArrayWriter, writing_arrays
from jaxtrain.storage.cache import CacheEntry
from jaxtrain.storage.shards import Shard, cached_shards, until_abandoned

FORMATS: tuple[Format, ...] = get_args(Format)

# `size` is the bytes of a record's text and of any pictures inside it. `answers` is 2 for several.
_RECORD = np.dtype([
    ("task", "<u2"), ("format", "u1"), ("answers", "u1"), ("repeats", "?"), ("size", "<u4"),
    ("hash", "V8"), ("mark", MARK),
])  # fmt: skip
_PACKED = struct.Struct("<HBB?I8sI")
_MAX_TASKS = 1000


@dataclasses.dataclass(frozen=True)
class Index:
    """The good records of some shards, numbered in the order of the files.

    Attributes:
        entries: Each shard's entry in the cache.
        records: `[records]`, with "task", "format", "answers", "repeats", "size", "hash", "mark".
        tasks: The numbers of each task's records, by the value of `task_field`, or under "".
    """

    shards: Sequence[RecordShard]
    entries: Sequence[CacheEntry]
    records: Array
    tasks: dict[str, np.ndarray]

    @property
    def files(self) -> list[Path]:
        """Those of all shards."""
        return [file for shard in self.shards for file in shard.files]

    def sizes(self, shard: int) -> np.ndarray:
        """The bytes of each record of a shard."""
        return self.records.between(*self.records.firsts[shard : shard + 2])["size"]

    def notices(self, later: Sequence[CacheEntry] = ()) -> Notices:
        """What reading met, and what the `later` entries of each shard add to that."""
        found = [Notices(**entry.metadata["notices"]) for entry in self.entries]
        merged = Notices(absent=[n for n in found[0].absent if all(n in o.absent for o in found)])
        firsts = np.cumsum([0, *(len(shard.files) for shard in self.shards)]).tolist()
        for notices, first in zip(found, firsts, strict=False):
            merged.add(notices, first)
        for entry, first in zip(later, firsts, strict=False):
            merged.add(Notices(**entry.metadata["notices"]), first)
        return merged


def open_index(shards: Sequence[RecordShard], spec: TaskSpec) -> Index:
    """Reads and checks the records of each shard that the cache lacks.

    Raises:
        DataError: A record is bad and `spec.skip_bad` is off, or no record is left.
    """
    if spec.encode:
        shards = [with_encode(shard, spec.encode) for shard in shards]
    jobs = [
        Shard(
            [shard.key, _PACKED.format],
            writing_arrays(functools.partial(_build, shard, spec)),
            shard.check,
        )
        for shard in shards
    ]
    entries = cached_shards("record-indexes", jobs, in_processes=True)
    records, numbers, tasks = Array.of(entries, "records"), dict[str, int](), []
    for shard, entry, file in zip(shards, entries, records.files, strict=True):
        own = [numbers.setdefault(name, len(numbers)) for name in entry.metadata["tasks"]]
        _check_task_count(len(numbers), name_files(shard.files), spec)
        tasks.append(np.array(own, np.uint16)[file.map()["task"]])
    by_record = np.concatenate(tasks)
    groups = np.split(np.argsort(by_record, kind="stable"), np.bincount(by_record).cumsum())
    index = Index(shards, entries, records, dict(zip(numbers, groups, strict=False)))
    if not numbers:
        raise no_records(index.files, index.notices())
    if "" in numbers and spec.name in numbers:
        raise DataError(
            f"some records name the task {spec.name!r}, and some none. Name it in each."
        )
    return index


def picture_names(entry: CacheEntry) -> list[tuple[int, str]]:
    """Each picture that a shard's records name, once, after the number of its records' file."""
    return json.loads(Array.of([entry], "pictures").whole().tobytes())


def no_records(files: Sequence[Path], notices: Notices) -> DataError:
    """The error for files of which nothing is left."""
    reasons = "".join(f" {files[file]} {why}" for file, why in notices.reasons[:1])
    if notices.left_out:
        reasons += f" Marked as not to be trained on: {with_counts(notices.left_out)}."
    return DataError(f"{name_files(files)} holds no usable record.{reasons}")


def _build(shard: RecordShard, spec: TaskSpec, writer: ArrayWriter) -> dict[str, Any]:
    notices, tasks, table = Notices(), dict[str, int](), bytearray()
    names: dict[tuple[int, str], None] = {}
    for found in until_abandoned(shard.read(notices)):
        record = found.record
        if found.task not in tasks:
            tasks[found.task] = len(tasks)
            _check_task_count(len(tasks), shard.where(found), spec)
        notices.no_prompt += record.format == "completion" and not record.content[0]
        size = len("".join(p.text for side in record.sides for p in render(side)).encode())
        for picture in record.pictures:
            if isinstance(picture, str):
                names[found.file, picture] = None
            else:
                size = min(size + len(picture), 2**32 - 1)
        content = hashlib.sha256(as_bytes(record)).digest()
        # The words alone, so that a chat, its prompt and answer, and their pair go together.
        mark = mark_of("\0".join(map(str.strip, found.as_read.texts)).encode())
        kind = FORMATS.index(found.as_read.format)
        answers = 1 if found.references is None else min(len(found.references), 2)
        table += _PACKED.pack(tasks[found.task], kind, answers, found.repeats, size, content, mark)
    writer.extend("records", np.frombuffer(table, _RECORD))
    writer.extend("pictures", np.frombuffer(json.dumps(list(names)).encode(), np.uint8))
    return {"tasks": list(tasks), "notices": dataclasses.asdict(notices)}


def _check_task_count(count: int, where: str, spec: TaskSpec) -> None:
    if count > _MAX_TASKS:
        raise DataError(
            f"{where} names task number {count:,}, which is too many. Is task_field, "
            f"{spec.task_field!r}, the right field?"
        )
