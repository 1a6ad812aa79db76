"""Where records with pictures come from: files of records, captioned folders, labelled tables."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jaxtrain.data.files.listing import Listing, existing, list_files
from jaxtrain.data.files.paths import format_suffix
from jaxtrain.data.files.published import non_data_files
from jaxtrain.data.files.remote import local_paths
from jaxtrain.data.files.splits import find_splits
from jaxtrain.data.images import captions
from jaxtrain.data.images.caption_tables import CaptionReading
from jaxtrain.data.images.coco import coco_files, has_boxes, has_captions, is_coco
from jaxtrain.data.images.coco_boxes import answer_for, read_boxes
from jaxtrain.data.images.embedded import read_embedded, text_beside_label
from jaxtrain.data.images.spec import ImageSpec
from jaxtrain.data.images.task_files import list_task
from jaxtrain.data.preparation.reading import (
    SKIP_ADVICE,
    Found,
    RecordShard,
    read_file,
    record_shards,
)
from jaxtrain.data.preparation.spec import TaskSpec
from jaxtrain.data.preparation.task_files import TaskFiles, task_files
from jaxtrain.data.records.columnar import COLUMNAR_SUFFIXES, read_batches
from jaxtrain.data.records.media import PICTURE_SUFFIXES
from jaxtrain.data.records.notices import Notices
from jaxtrain.data.records.pictures import captioned
from jaxtrain.data.records.readers import RECORD_SUFFIXES
from jaxtrain.data.records.shapes import RecordReader
from jaxtrain.errors import DataError


def find(spec: TaskSpec, to_evaluate: bool, as_format_2: bool) -> TaskFiles:
    """As `task_files`, where a folder may hold pictures beside its records, or in their place."""
    path, val_path = spec.path, None if to_evaluate else spec.val_path
    places = local_paths([path] if isinstance(path, str) else path)
    if len(places) != 1 or (tables := _tables_in(folder := Path(places[0]), as_format_2)) is None:
        return task_files(path, val_path, to_evaluate)
    if not tables:
        listed = list_task(ImageSpec(spec.name, path, val_path, spec.encoding), to_evaluate)
        return TaskFiles([listed.pop("path")], list(listed.values()))
    val, notices = list[str](), []
    if splits := find_splits(folder, {name: name for name in tables}):
        is_validated = not to_evaluate and val_path is None
        tables, val, notice = splits.choose(
            "evaluating on" if to_evaluate else "training on", is_validated
        )
        notices.append(notice)
    used, val = ([str(folder / name) for name in names] for names in (tables, val))
    found = task_files(used, val_path or val or None, to_evaluate)
    return TaskFiles(found.train, found.val, notices + found.notices)


def _tables_in(path: Path, as_format_2: bool) -> list[str] | None:
    """The files of records in a folder of pictures: none, if captions come in another way."""
    if not path.is_dir():
        is_table = path.suffix.lower() == ".json" and path.is_file() and is_coco(path)
        return [] if is_table and (as_format_2 or not has_boxes(path)) else None
    listing = list_files(path)
    stems = {name.rpartition(".")[0] for name in listing.ending_in(PICTURE_SUFFIXES)}
    if not stems:
        return None
    if any(as_format_2 or has_captions(path / name) for name in coco_files(listing)):
        return []
    tables = [n for n in listing.ending_in(RECORD_SUFFIXES) if n.rpartition(".")[0] not in stems]
    tables = [n for n in tables if not (n.lower().endswith(".json") and is_coco(path / n))]
    metadata = [name for name in tables if Path(name).stem.lower() == "metadata"]
    found = metadata or sorted(set(tables).difference(non_data_files(path, tables)))
    has_texts = any(name.rpartition(".")[0] in stems for name in listing.ending_in((".txt",)))
    return found or [n for n in coco_files(listing) if not has_texts and has_boxes(path / n)]


def shards(files: Sequence[Any], spec: TaskSpec, reader: RecordReader) -> list[RecordShard]:
    """The records of what `find` gave."""
    if isinstance(files[0], Listing):
        return [_captioned_folder(files[0], spec, reader.as_format_2)]
    return list(
        map(_with_picture_stamps, record_shards(files, spec, reader, _read_file, _image_root(spec)))
    )


def _with_picture_stamps(shard: RecordShard) -> RecordShard:
    """The answers of a file of boxes depend on its pictures too."""
    pairs = zip(shard.files, shard.roots, strict=True)
    stamps = [list_files(root).stamp for file, root in pairs if has_boxes(file)]
    return dataclasses.replace(shard, key=[shard.key, stamps]) if stamps else shard


def _captioned_folder(listing: Listing, spec: TaskSpec, as_format_2: bool) -> RecordShard:
    how = CaptionReading.of(spec.encoding, spec.fields, as_format_2)
    for key in ("image_root", "image_field", "task_field"):
        if getattr(spec, key) and (key != "task_field" or spec.needs_task):
            raise DataError(f"{listing.path} has captions, and no records. Leave {key} out.")

    def read(notices: Notices) -> Iterator[Found]:
        met = captions.CaptionNotices()
        pairs = captions.find_captions(listing, how, met)
        all_of = collections.defaultdict[str, list[str]](list)
        for name, caption in pairs:
            all_of[name] += [caption] if caption else []
        asked = set[str]()
        for number, (name, caption) in enumerate(pairs, 1):
            if caption or (spec.optional_answers and not all_of[name]):
                record = captioned(name, caption, spec.caption_prompt)
                yield Found(
                    0, f"picture {number}", "", record, record, all_of[name], {}, name in asked
                )
                asked.add(name)
        _remark(notices, 0, met, pairs)

    source = [listing.stamp, how, spec.caption_prompt, spec.skip_bad, spec.optional_answers]
    return RecordShard([listing.path], [listing.root], source, lambda: None, read)


def _read_file(
    path: Path, file: int, spec: TaskSpec, reader: RecordReader, notices: Notices
) -> Iterator[Found]:
    """As `read_file`. A table may also have just a class for each picture, as on the hub."""
    if not reader.as_format_2 and has_boxes(path):
        yield from _detections(path, file, spec, notices)
        return
    first = next(read_batches(path), None) if format_suffix(path) in COLUMNAR_SUFFIXES else None
    names = [] if first is None else first.schema.names
    is_labelled = "label" in names and not reader.fits(names)
    how = CaptionReading(as_format_2=reader.as_format_2)
    if not is_labelled or (not reader.as_format_2 and text_beside_label(first)):
        yield from read_file(path, file, spec, reader, notices)
        return
    met, pairs, done = captions.CaptionNotices(), list[tuple[str, str]](), 0
    for place, content in read_embedded(list_files(path), [path.name], how, pairs, met):
        for _, caption in pairs[done:]:
            if caption:
                record = captioned(content, caption, spec.caption_prompt)
                yield Found(file, place.removeprefix(f"{path} "), "", record, record)
        done = len(pairs)
    _remark(notices, file, met, pairs)


def _detections(path: Path, file: int, spec: TaskSpec, notices: Notices) -> Iterator[Found]:
    """A record for each picture of a COCO file of boxes."""
    root, crowds = _image_root(spec) or path.parent, 0
    for picture in read_boxes(path, spec.encoding):
        place = f"image {picture.image['id']!s:.40}"
        try:
            answer = answer_for(picture, root)
        except DataError as error:
            if not spec.skip_bad:
                raise DataError(f"{path} {place}: {error} {SKIP_ADVICE}") from None
            notices.skip(file, f"{place}: {error}")
            continue
        crowds += sum(bool(one.get("iscrowd")) for one in picture.annotations)
        record = captioned(str(picture.image["file_name"]), answer, "<OD>")
        yield Found(file, place, "", record, record, None, {"image_id": picture.image["id"]})
    if crowds:
        notices.remark(file, f"{crowds:,} box(es) of crowds are left out")


def _image_root(spec: TaskSpec) -> Path | None:
    return existing(*local_paths([spec.image_root])) if spec.image_root else None


def _remark(
    notices: Notices, file: int, met: captions.CaptionNotices, pairs: list[tuple[str, str]]
) -> None:
    for line in met.lines(pairs):
        notices.remark(file, line)
    if not all(caption for _, caption in pairs):
        notices.remark(file, "pictures without a caption are left out")
