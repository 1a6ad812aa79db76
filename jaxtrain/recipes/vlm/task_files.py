"""Finds a task's records or captioned pictures, and reads them once into the cache."""

import array
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.cache import cached, digest
from jaxtrain.data.files.content import file_digest
from jaxtrain.data.files.listing import Listing, existing, list_files
from jaxtrain.data.files.paths import format_suffix, name_files
from jaxtrain.data.files.published import non_data_files
from jaxtrain.data.files.remote import local_paths
from jaxtrain.data.files.splits import find_splits
from jaxtrain.data.files.versions import watch
from jaxtrain.data.images import captions
from jaxtrain.data.images.coco import coco_files, is_coco
from jaxtrain.data.images.embedded import read_embedded
from jaxtrain.data.images.spec import ImageSpec
from jaxtrain.data.images.task_files import list_task
from jaxtrain.data.records.columnar import COLUMNAR_SUFFIXES, read_batches
from jaxtrain.data.records.notices import Notices
from jaxtrain.data.records.readers import RECORD_SUFFIXES
from jaxtrain.data.records.store import RecordStore, RecordWriter
from jaxtrain.data.text.record_sets import READING, check_task_count, no_records, read_records
from jaxtrain.data.text.task_files import evaluation_files, kind_of, training_files
from jaxtrain.errors import DataError, one_line
from jaxtrain.recipes.vlm.records import Illustrated, PictureSpec, RowReader, captioned

logger = logging.getLogger(__name__)

EMBEDDED = "pictures.bin"

Source = Sequence[Path] | Listing
"""Files of records, or a folder of captioned pictures."""

_Found = Iterator[tuple[int, str, str, Illustrated]]


@dataclasses.dataclass(frozen=True)
class StoredRecords:
    """Each item of `store` has a file's number, a record, and its pictures.

    A picture is a name under the file's root, or an offset and a size in the folder's `EMBEDDED`.

    Attributes:
        tasks: the records' numbers by task; without a field for that, under "".
    """

    key: str
    folder: Path
    store: RecordStore
    roots: list[Path]
    tasks: dict[str, np.ndarray]


def sources_of(spec: PictureSpec, *, to_evaluate: bool) -> tuple[Source, Source | None]:
    """What is trained or evaluated on, and what is validated on. Splits are honoured."""
    text = spec.text
    path, val_path = text.path, None if to_evaluate else text.val_path
    places = local_paths([path] if isinstance(path, str) else path)
    if len(places) == 1 and (tables := _tables_among_pictures(Path(places[0]))) is not None:
        if not tables:
            listed = list_task(ImageSpec(text.name, path, val_path, text.encoding), to_evaluate)
            return listed["path"], listed.get("val_path")
        path, val = _by_split(Path(places[0]), tables, spec, to_evaluate)
        val_path = val_path or val or None
    files = evaluation_files(path) if to_evaluate else training_files(path, val_path)
    files.announce(text.name)
    if others := [file for file in (*files.train, *files.val) if kind_of(file) != "records"]:
        raise DataError(
            f"{name_files(others)} holds no records. Give a folder of captioned pictures, or "
            f"files whose names end in one of: {' '.join(RECORD_SUFFIXES)}"
        )
    return (files.val, None) if to_evaluate else (files.train, files.val or None)


def _tables_among_pictures(path: Path) -> list[str] | None:
    """The files of records in a folder of pictures: none, if captions come in another way."""
    if not path.is_dir():
        return [] if path.suffix.lower() == ".json" and path.is_file() and is_coco(path) else None
    listing = list_files(path)
    stems = {name.rpartition(".")[0] for name in listing.ending_in(captions.PICTURE_SUFFIXES)}
    if not stems or coco_files(listing):
        return [] if stems else None
    tables = [n for n in listing.ending_in(RECORD_SUFFIXES) if n.rpartition(".")[0] not in stems]
    metadata = [name for name in tables if Path(name).stem.lower() == "metadata"]
    return metadata or sorted(set(tables).difference(non_data_files(path, tables)))


def _by_split(
    folder: Path, tables: list[str], spec: PictureSpec, to_evaluate: bool
) -> tuple[list[str], list[str]]:
    """The tables to use, and those to validate on."""
    used, val = tables, list[str]()
    if splits := find_splits(folder, {name: name for name in tables}):
        if to_evaluate:
            used = splits.for_evaluation()
        else:
            used, val = splits.for_training(validate=spec.text.val_path is None)
        uses = {"evaluating on" if to_evaluate else "training on": used, "validating on": val}
        logger.warning("tasks.%s: %s", one_line(spec.text.name), splits.describe(uses))
    return [str(folder / name) for name in used], [str(folder / name) for name in val]


def open_records(source: Source, spec: PictureSpec) -> StoredRecords:
    """Reads and checks every record, unless the cache has them. Pictures are not yet opened."""
    text = spec.text
    contents: Any
    if isinstance(source, Listing):
        if given := [key for key, value in spec.record_keys().items() if value]:
            raise DataError(f"{source.path} has captions, and no records. Leave {given[0]} out.")
        files, roots, contents = [source.path], [source.root], source.stamp
        unchanged = watch([])
    else:
        files, unchanged = list(source), watch(source)
        root = spec.image_root and existing(*local_paths([spec.image_root]))
        roots = [root or file.parent for file in files]
        contents = [[format_suffix(file), file_digest(file)] for file in files]
    options = [text.encoding, text.fields, text.task_field, text.skip_bad]
    key = digest([READING, contents, options, spec.image_field, spec.caption_prompt])
    entry = cached("picture_records", key, lambda f: _build(f, source, files, spec), unchanged)
    Notices(**entry.metadata["notices"]).announce(files)
    for line in entry.metadata["of_captions"]:
        logger.warning("%s: %s", name_files(files), line)
    names = entry.metadata["tasks"]
    tasks = {name: np.load(entry.folder / f"{number}.npy") for number, name in enumerate(names)}
    return StoredRecords(key, entry.folder, RecordStore(entry.folder, files), roots, tasks)


def _build(folder: Path, source: Source, files: list[Path], spec: PictureSpec) -> dict[str, Any]:
    notices, of_captions = Notices(), list[str]()
    numbers: dict[str, array.array[int]] = {}
    reader = RowReader(spec)
    found: _Found
    if isinstance(source, Listing):
        found = _captioned_folder(source, spec, of_captions)
    elif _has_labels(files[0], reader):
        found = _labelled_tables(files, spec, of_captions)
    else:
        found = read_records(files, spec.text, reader.layout, reader.read, notices)
    with RecordWriter(folder) as writer, (folder / EMBEDDED).open("wb") as embedded:
        for file, place, task, (record, pictures) in found:
            if task not in numbers:
                check_task_count(len(numbers) + 1, f"{files[file]} {place}", spec.text)
            numbers.setdefault(task, array.array("q")).append(len(writer))
            kept = [
                [embedded.tell(), embedded.write(one)] if isinstance(one, bytes) else one
                for one in pictures
            ]
            writer.add(file, place, [file, record.stored, kept])
    if not numbers:
        raise no_records(files, notices)
    for number, index in enumerate(numbers.values()):
        np.save(folder / f"{number}.npy", index)
    return {"notices": dataclasses.asdict(notices), "of_captions": of_captions, "tasks": [*numbers]}


def _captioned_folder(listing: Listing, spec: PictureSpec, lines: list[str]) -> _Found:
    notices = captions.CaptionNotices()
    pairs = captions.find_captions(listing, spec.text.encoding, notices)
    for number, (name, caption) in enumerate(pairs, 1):
        if caption:
            yield 0, f"picture {number}", "", captioned(name, caption, spec.caption_prompt)
    lines += _caption_lines(notices, pairs)


def _has_labels(file: Path, reader: RowReader) -> bool:
    """Whether a table of pictures has just a class for each, as the hub's classifiers' data has."""
    if format_suffix(file) not in COLUMNAR_SUFFIXES:
        return False
    names: list[str] = next((batch.schema.names for batch in read_batches(file)), [])
    return "label" in names and not reader.layout.fits(names)


def _labelled_tables(files: list[Path], spec: PictureSpec, lines: list[str]) -> _Found:
    notices, pairs = captions.CaptionNotices(), list[tuple[str, str]]()
    for number, file in enumerate(files):
        done = len(pairs)
        for place, content in read_embedded(list_files(file), [file.name], pairs, notices):
            for _, caption in pairs[done:]:
                if caption:
                    chat = captioned(content, caption, spec.caption_prompt)
                    yield number, place.removeprefix(f"{file} "), "", chat
            done = len(pairs)
    lines += _caption_lines(notices, pairs)


def _caption_lines(notices: captions.CaptionNotices, pairs: list[tuple[str, str]]) -> list[str]:
    has_empty = not all(caption for _, caption in pairs)
    return notices.lines(pairs) + (["pictures without a caption are left out"] if has_empty else [])
