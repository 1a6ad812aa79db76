"""Captions in the rows of a table, or in a JSON file for each picture."""

import collections
import os
import posixpath
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from jaxtrain.data.files.listing import Listing, composed
from jaxtrain.data.files.paths import format_suffix
from jaxtrain.data.images.companions import (
    json_beside,
)
from jaxtrain.data.records.fields import fields_of, it_has, plain_name, text_of
from jaxtrain.data.records.lines import BadRecord, Row
from jaxtrain.data.records.media import PICTURE_SUFFIXES
from jaxtrain.data.records.readers import RECORD_SUFFIXES, read_rows
from jaxtrain.data.records.shapes import RecordReader
from jaxtrain.data.records.tables import read_table
from jaxtrain.data.records.unread import holds_text
from jaxtrain.errors import ConfigError, DataError

MAX_CAPTION_CHARS = 50_000
_FILE_FIELDS = ("file_name", "file name", "filename", "image")
_LATER_FILE_FIELDS = ("image_name", "image_path", "image_id", "path", "id")
_TEXT_FIELDS = ("text", "caption", "prompt", "captions")


class CaptionReading(NamedTuple):
    """How captions are read.

    Attributes:
        field: The column of a table that has them, if the user names one.
        as_format_2: As that format's runs did, which fell back on labels and folders' names.
    """

    encoding: str = "auto"
    field: str | None = None
    as_format_2: bool = False

    @classmethod
    def of(cls, encoding: str, fields: Mapping[str, Any] | None, as_format_2: bool) -> Self:
        """For a task's keys."""
        given = {part: name for part, name in (fields or {}).items() if name is not None}
        if as_format_2:
            given = {}
        if given and (set(given) != {"text"} or not isinstance(given["text"], str)):
            raise ConfigError("Of captioned pictures, fields names one column: {text: NAME}.")
        return cls(encoding, given.get("text"), as_format_2)

    @property
    def fields(self) -> tuple[str, ...]:
        """The names that a column of captions may have."""
        return (str(plain_name(self.field)),) if self.field else _TEXT_FIELDS

    @property
    def file_fields(self) -> tuple[str, ...]:
        """Those that a column of pictures may have."""
        return _FILE_FIELDS if self.as_format_2 else _FILE_FIELDS + _LATER_FILE_FIELDS

    @property
    def columns(self) -> RecordReader:
        """What finds a table's header."""
        shapes = [
            {"file": [file], "caption": [t]} for file in self.file_fields for t in self.fields
        ]
        return RecordReader(shapes, task_field=None, ignore_image=True, by_number=False)


def captions_in(value: object, field: str) -> list[str]:
    """The captions of a cell that holds one, or a list of them."""
    if value is None:
        raise BadRecord(f"has no {field!r}. Add it.")
    values = (value or [""]) if isinstance(value, list) else [value]
    return [text_of({field: one}, [field]).strip() for one in values]


def _rows_of(path: Path, how: CaptionReading) -> Iterator[Row]:
    advice = "Start it with the line file_name,text, or name its column in `fields: {text: NAME}`."
    if format_suffix(path) in RECORD_SUFFIXES:
        return read_rows(path, how.encoding, how.columns, advice)
    return read_table(path, how.encoding, how.columns, lambda _: None, advice)


def has_captions(path: Path, how: CaptionReading) -> bool:
    """Whether a table's first row has a file name and a caption. Only their names matter here."""
    try:
        _cells(next(_rows_of(path, how)).value, how)
    except (BadRecord, DataError, StopIteration):
        return False
    return True


def pairs_in_table(
    listing: Listing,
    table: str,
    known: dict[str, str],
    how: CaptionReading,
    counts: collections.Counter[str],
) -> Iterator[tuple[str, str]]:
    """A picture of `known` and a caption for each row. `counts` gets the rows' unused fields."""
    path, folder = listing.root / table, posixpath.dirname(table)
    by_base = collections.defaultdict(list)
    for key, name in known.items():
        if name.lower().endswith(PICTURE_SUFFIXES):
            for base in (key := posixpath.basename(key), key.rpartition(".")[0]):
                by_base[base].append(name)
    for place, value in _rows_of(path, how):
        try:
            file, captions, unused = _cells(value, how)
            if not file and not any(captions):
                continue
            name = posixpath.normpath(posixpath.join(folder, file.replace("\\", "/")))
            if os.path.isabs(name):
                name = Path(os.path.relpath(name, listing.root)).as_posix()
            found = known.get(composed(name))
            if found is None and len(elsewhere := by_base.get(composed(file), [])) == 1:
                [found] = elsewhere
            if found is None:
                raise BadRecord(
                    f"names {file!r:.200}, which is not a file in {path.parent}. Give its path "
                    "from there, in the same upper and lower case."
                )
            if found not in listing.other_splits:
                counts.update(unused)
                yield from ((found, checked(caption, f"{path} {place}")) for caption in captions)
        except BadRecord as problem:
            raise DataError(f"{path} {place} {problem}") from None


def _cells(value: object, how: CaptionReading) -> tuple[str, list[str], list[str]]:
    """A row's file name, its captions, and the names of its other fields."""
    row, used = fields_of(value, _FILE_FIELDS + how.fields), list[str]()
    for names in (how.file_fields, how.fields):
        if (name := next((name for name in names if name in row), None)) is None:
            other = ", or set `fields: {text: NAME}`" if used else ""
            raise BadRecord(f"has no {names[0]!r} {it_has(row)}. Add it{other}.")
        used.append(name)
    file, text = used
    unused = [str(name) for name, cell in row.items() if name not in used and cell != ""]
    return text_of(row, [file]).strip(), captions_in(row[text], text), unused


def pairs_in_json_files(
    listing: Listing, pictures: list[str], how: CaptionReading
) -> list[tuple[str, str]]:
    """The pairs of a `cat.json` beside each picture; none if the first has no text at all."""
    files, pairs = json_beside(listing, pictures), list[tuple[str, str]]()
    for picture in pictures if files else ():
        path = listing.root / files.get(picture, f"{picture.rpartition('.')[0]}.json")
        try:
            rows = read_rows(path, how.encoding, how.columns) if picture in files else ()
            row = next(
                (fields_of(row.value, ()) for row in rows if type(row.value) is not list), {}
            )
            if (field := next((name for name in how.fields if name in row), None)) is None:
                if not (pairs or how.field or any(holds_text(*cell) for cell in row.items())):
                    return []
                raise BadRecord(f"has no caption {it_has(row)}. Set `fields: {{text: NAME}}`.")
            pairs += [(picture, checked(one, str(path))) for one in captions_in(row[field], field)]
        except BadRecord as problem:
            raise DataError(f"{path} {problem}") from None
    return pairs


def checked(caption: str, where: str) -> str:
    """`caption`, or a DataError about `where` if it is too long or no valid text."""
    if len(caption) > MAX_CAPTION_CHARS:
        raise DataError(f"{where} has a caption of over {MAX_CAPTION_CHARS:,} characters. Cut it.")
    try:
        caption.encode()
    except UnicodeError:
        raise DataError(f"{where} is not valid Unicode text. Repair it.") from None
    return caption
