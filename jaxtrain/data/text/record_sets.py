"""A task's records, checked once into the cache, from where any subset can be streamed."""

import array
import hashlib
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.cache import cached, digest
from jaxtrain.data.files.content import file_digest
from jaxtrain.data.files.encoding import choose_encoding
from jaxtrain.data.files.paths import format_suffix, name_files
from jaxtrain.data.files.versions import watch
from jaxtrain.data.held_out import draw_held_out
from jaxtrain.data.mapped_arrays import map_npy
from jaxtrain.data.records.columnar import COLUMNAR_SUFFIXES
from jaxtrain.data.records.lines import BadRecord
from jaxtrain.data.records.media import HasMedia
from jaxtrain.data.records.notices import Notices, with_counts
from jaxtrain.data.records.readers import read_rows
from jaxtrain.data.records.record import Record
from jaxtrain.data.records.shapes import Kind, Layout, Reading
from jaxtrain.data.records.store import RecordStore, RecordWriter
from jaxtrain.data.text.record_text import render
from jaxtrain.data.text.spec import TaskSpec
from jaxtrain.errors import DataError

# Part of the cache's key. Raise it when a row would now be read differently.
READING = 2
_MAX_TASKS = 1000
_SHOWN_BAD = 3
# A record's number in the store, and the size of its text.
_INDEX = np.dtype([("number", np.int64), ("chars", np.int64), ("bytes", np.int64)])


@dataclass(frozen=True)
class RecordSet:
    """Some of a store's records. To a tokenizer's trainer, it is a `Text`.

    Attributes:
        index: `[records]`, with the fields "number", "chars" and "bytes".
        sha256: Of the content, whatever the files' names and formats.
    """

    store: RecordStore
    index: np.ndarray
    sha256: str
    start = 0

    @property
    def stop(self) -> int:
        """The number of characters."""
        return int(self.index["chars"].sum())

    @property
    def bytes_per_char(self) -> float:
        """In UTF-8."""
        return int(self.index["bytes"].sum()) / max(self.stop, 1)

    def __len__(self) -> int:
        return len(self.index)

    def __iter__(self) -> Iterator[tuple[str, Record]]:
        """Each record, after its file and line."""
        return ((where, Record(*record)) for where, record in self.store.read(self.index["number"]))

    def chunks(self) -> Iterator[str]:
        """Yields the pieces of text that are to be tokenized."""
        return (piece.text for _, record in self for piece in render(record) if piece.text)

    def split(self, fraction: float, seed: int) -> tuple["RecordSet", "RecordSet"]:
        """The records that are trained on, and a seeded draw of `fraction` of them."""
        kept, drawn = draw_held_out(len(self), fraction, seed)
        key = [self.sha256, len(drawn), seed if len(drawn) else None]
        return (
            replace(self, index=self.index[kept], sha256=digest([key, "train"])),
            replace(self, index=self.index[drawn], sha256=digest([key, "val"])),
        )


@dataclass(frozen=True)
class RecordFiles:
    """The records of some files, by the value of `task_field`; without one, under ""."""

    files: Sequence[Path]
    tasks: dict[str, RecordSet]
    notices: Notices

    def announce(self) -> None:
        """Tells the user of guesses, and of all that was left out."""
        self.notices.announce(self.files)


def open_records(files: Sequence[Path], spec: TaskSpec) -> RecordFiles:
    """Reads and checks every record, unless the cache has them.

    Raises:
        DataError: A record is bad and `spec.skip_bad` is off, or no record is left.
    """
    layout = Layout.create(spec.fields, spec.task_field, spec.ignore_image)
    unchanged = watch(files)
    contents = [[format_suffix(file), file_digest(file)] for file in files]
    key = [READING, contents, spec.encoding, repr(layout), spec.skip_bad]
    entry = cached("records", key, lambda folder: _build(folder, files, spec, layout), unchanged)
    store = RecordStore(entry.folder, files)
    tasks = {
        name: RecordSet(store, map_npy(entry.folder / f"{number}.npy"), sha256)
        for number, (name, sha256) in enumerate(entry.metadata["hashes"].items())
    }
    return RecordFiles(files, tasks, Notices(**entry.metadata["notices"]))


def _build(folder: Path, files: Sequence[Path], spec: TaskSpec, layout: Layout) -> dict[str, Any]:
    notices = Notices()
    indexes: dict[str, array.array[int]] = {}
    hashes = {}
    with RecordWriter(folder) as writer:
        for file, place, task, record in read_records(files, spec, layout, layout.read, notices):
            if task not in indexes:
                check_task_count(len(indexes) + 1, f"{files[file]} {place}", spec)
                indexes[task], hashes[task] = array.array("q"), hashlib.sha256()
            if record.format == "completion" and not record.content[0]:
                notices.no_prompt += 1
            text = "".join(piece.text for piece in render(record))
            indexes[task].extend((len(writer), len(text), len(text.encode())))
            content = writer.add(file, place, record.stored)
            hashes[task].update(content)
    if not indexes:
        raise no_records(files, notices)
    for number, index in enumerate(indexes.values()):
        np.save(folder / f"{number}.npy", np.frombuffer(index, _INDEX))
    return {
        "notices": asdict(notices),
        "hashes": {task: sha256.hexdigest() for task, sha256 in hashes.items()},
    }


def check_task_count(count: int, where: str, spec: TaskSpec) -> None:
    """Raises a DataError if the record at `where`, the first of task `count`, starts too many."""
    if count > _MAX_TASKS:
        raise DataError(
            f"{where} names task number {count:,}, which is too many. Is task_field, "
            f"{spec.task_field!r}, the right field?"
        )


def check_validation_tasks(
    val: Iterable[str], train: Container[str], val_files: Sequence[Path], files: Sequence[Path]
) -> None:
    """Raises a DataError if `val_files` name a task that `files` do not."""
    if extra := [name for name in val if name not in train]:
        raise DataError(
            f"{name_files(val_files)} has the task {extra[0]!r}, which {name_files(files)} lacks. "
            "Correct its name, or remove its records."
        )


def no_records(files: Sequence[Path], notices: Notices) -> DataError:
    """The error for files of which nothing is left."""
    reasons = "".join(f" {files[file]} {why}" for file, why in notices.reasons[:1])
    if notices.left_out:
        reasons += f" Marked as not to be trained on: {with_counts(notices.left_out)}."
    return DataError(f"{name_files(files)} holds no usable record.{reasons}")


def read_records(
    files: Sequence[Path],
    spec: TaskSpec,
    layout: Layout,
    read: Callable[[Any], Reading[Kind] | None],
    notices: Notices,
) -> Iterator[tuple[int, str, str, Kind]]:
    """Each good record's file number, place and task. What is left out is noted in `notices`."""
    absent = list(layout.named)
    for file, path in enumerate(files):
        codec = spec.encoding
        if format_suffix(path) not in COLUMNAR_SUFFIXES:
            codec, guessed = choose_encoding(path, codec)
            if guessed:
                notices.guessed.setdefault(codec, file)
        for place, value in read_rows(path, codec, layout):
            try:
                found = read(value)
            except BadRecord as problem:
                if isinstance(problem, HasMedia):
                    raise DataError(f"{path} {place} {problem}") from None
                if not spec.skip_bad:
                    advice = "To skip bad records, set `skip_bad: true`."
                    raise DataError(f"{path} {place} {problem} {advice}") from None
                notices.skipped += 1
                if len(notices.reasons) < _SHOWN_BAD:
                    notices.reasons.append((file, f"{place} {problem}"))
                continue
            if found is None:
                continue
            if absent:
                absent = [column for column in absent if column not in found.read]
            if found.record is None:
                notices.left_out[found.left_out] = notices.left_out.get(found.left_out, 0) + 1
                continue
            if found.unused:
                notices.count_unused(found.unused)
            yield file, place, found.task, found.record
    notices.absent = list(map(str, absent))
