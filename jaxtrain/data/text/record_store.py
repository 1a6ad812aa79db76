"""A task's records, checked once into the cache, from where any subset can be streamed."""

import array
import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.cache import cached, digest
from jaxtrain.data.files.content import file_digest
from jaxtrain.data.files.encoding import choose_encoding
from jaxtrain.data.files.paths import format_suffix, name_files
from jaxtrain.data.files.text import announce_guess
from jaxtrain.data.held_out import draw_held_out
from jaxtrain.data.records.lines import BadRecord
from jaxtrain.data.records.readers import read_rows
from jaxtrain.data.records.shapes import HasImage, Layout, Record
from jaxtrain.data.text.record_text import render
from jaxtrain.data.text.spec import TaskSpec
from jaxtrain.errors import DataError

logger = logging.getLogger(__name__)

_MAX_TASKS = 1000
_SHOWN_BAD = 3


@dataclass(frozen=True)
class RecordSet:
    """Some of a store's records. To a tokenizer's trainer, it is a `Text`.

    Attributes:
        index: `int64[records, 3]`: each one's offset in `store`, its characters and its bytes.
        sha256: Of the content, whatever the files' names and formats.
    """

    files: Sequence[Path]
    store: Path
    index: np.ndarray
    sha256: str
    start = 0

    @property
    def stop(self) -> int:
        """The number of characters."""
        return int(self.index[:, 1].sum())

    @property
    def bytes_per_char(self) -> float:
        """In UTF-8."""
        return int(self.index[:, 2].sum()) / max(self.stop, 1)

    def __len__(self) -> int:
        return len(self.index)

    def __iter__(self) -> Iterator[tuple[str, Record]]:
        """Each record, after its file and line."""
        with self.store.open("rb") as store:
            for offset in self.index[:, 0]:
                store.seek(offset)
                file, place, record = json.loads(store.readline())
                yield f"{self.files[file]} {place}", Record(*record)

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
class RecordStore:
    """The records of some files, by the value of `task_field`; without one, under ""."""

    files: Sequence[Path]
    tasks: dict[str, RecordSet]
    facts: dict[str, Any]

    def announce(self) -> None:
        """Tells the user of guesses, and of all that was left out."""
        for codec, file in self.facts["guessed"].items():
            announce_guess(self.files[file], codec)
        if self.facts["unused"]:
            logger.warning(
                "Training on the text of %s alone, without: %.200s. Set `fields` to choose.",
                *(name_files(self.files), ", ".join(self.facts["unused"])),
            )
        if count := self.facts["no_prompt"]:
            logger.warning("%d record(s) of %s have an empty prompt", count, name_files(self.files))
        if count := self.facts["skipped"]:
            shown = "".join(f"\n  {self.files[n]} {why}" for n, why in self.facts["reasons"])
            logger.warning("Skipped %d bad record(s):%s", count, shown)


def open_records(files: Sequence[Path], spec: TaskSpec) -> RecordStore:
    """Reads and checks every record, unless the cache has them.

    Raises:
        DataError: A record is bad and `spec.skip_bad` is off, or no record is left.
    """
    layout = Layout.create(spec.fields, spec.task_field, spec.ignore_image)
    contents = [[format_suffix(file), file_digest(file)] for file in files]
    key = [contents, spec.encoding, repr(layout), spec.skip_bad]
    entry = cached("records", key, lambda folder: _build(folder, files, spec, layout))
    store = entry.folder / "records.jsonl"
    tasks = {
        name: RecordSet(files, store, np.load(entry.folder / f"{number}.npy", "r"), sha256)
        for number, (name, sha256) in enumerate(entry.facts["tasks"])
    }
    return RecordStore(files, tasks, entry.facts)


def _build(folder: Path, files: Sequence[Path], spec: TaskSpec, layout: Layout) -> dict[str, Any]:
    facts: dict[str, Any] = {"guessed": {}, "unused": [], "reasons": []}
    facts["skipped"] = facts["no_prompt"] = 0
    tasks: dict[str, tuple[array.array[int], Any]] = {}
    with (folder / "records.jsonl").open("wb") as store:
        for file, place, task, record in _records(files, spec, layout, facts):
            if task not in tasks:
                if len(tasks) == _MAX_TASKS:
                    raise DataError(
                        f"{files[file]} {place} names task number {_MAX_TASKS + 1:,}, which is too "
                        f"many. Is task_field, {spec.task_field!r}, the right field?"
                    )
                tasks[task] = array.array("q"), hashlib.sha256()
            index, sha256 = tasks[task]
            facts["no_prompt"] += record.format == "completion" and not record.content[0]
            content = json.dumps(record, ensure_ascii=False).encode()
            text = "".join(piece.text for piece in render(record))
            index.extend((store.tell(), len(text), len(text.encode())))
            sha256.update(content)
            store.write(b'[%d,"%s",%s]\n' % (file, place.encode(), content))
    if not tasks:
        reasons = "".join(f" {files[file]} {why}" for file, why in facts["reasons"][:1])
        raise DataError(f"{name_files(files)} holds no usable record.{reasons}")
    for number, (index, _) in enumerate(tasks.values()):
        np.save(folder / f"{number}.npy", np.frombuffer(index, np.int64).reshape(-1, 3))
    return facts | {"tasks": [[name, sha256.hexdigest()] for name, (_, sha256) in tasks.items()]}


def _records(
    files: Sequence[Path], spec: TaskSpec, layout: Layout, facts: dict[str, Any]
) -> Iterator[tuple[int, str, str, Record]]:
    """Each good record's file number, place and task. What is left out is noted in `facts`."""
    for file, path in enumerate(files):
        codec, is_first = spec.encoding, True
        if format_suffix(path) != ".parquet":
            codec, guessed = choose_encoding(path, codec)
            if guessed:
                facts["guessed"].setdefault(codec, file)
        for place, value in read_rows(path, codec, layout):
            try:
                found = layout.read(value)
            except BadRecord as problem:
                if isinstance(problem, HasImage):
                    raise DataError(f"{path} {place} {problem}") from None
                if not spec.skip_bad:
                    advice = "To skip bad records, set `skip_bad: true`."
                    raise DataError(f"{path} {place} {problem} {advice}") from None
                facts["skipped"] += 1
                if len(facts["reasons"]) < _SHOWN_BAD:
                    facts["reasons"].append([file, f"{place} {problem}"])
                continue
            if found is None:
                continue
            if is_first and found[1].format == "text" and len(layout.shapes) > 1:
                # A table of `text` and `label` reads well as text, but is seldom meant so.
                used = layout.used(list(value))
                facts["unused"] = [name for name in value if name not in used]
            is_first = False
            yield file, place, *found
