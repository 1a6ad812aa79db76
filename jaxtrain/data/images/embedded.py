"""Pictures inside Parquet and Arrow files, as the hub and `datasets` store them."""

import json
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxtrain.data.files.listing import Listing
from jaxtrain.data.files.published import non_data_files
from jaxtrain.data.images.caption_tables import (
    CaptionReading,
    captions_in,
    checked,
)
from jaxtrain.data.images.captions import CaptionNotices
from jaxtrain.data.images.pictures import Picture
from jaxtrain.data.records.columnar import COLUMNAR_SUFFIXES, read_batches
from jaxtrain.data.records.fields import as_setting, plain_name
from jaxtrain.data.records.lines import BadRecord
from jaxtrain.data.records.media import PICTURE_SUFFIXES
from jaxtrain.data.records.unread import holds_text
from jaxtrain.errors import DataError


def tables_of_pictures(listing: Listing) -> list[str]:
    """The Parquet and Arrow files, if it is they that hold the pictures."""
    if listing.path != listing.root:
        name = listing.path.relative_to(listing.root).as_posix()
        tables = [name] if name.lower().endswith(COLUMNAR_SUFFIXES) else []
    elif tables := listing.ending_in(COLUMNAR_SUFFIXES):
        non_data = non_data_files(listing.root, listing.names)
        tables = [name for name in tables if name not in non_data]
    if not tables or posixpath.basename(tables[0]).lower().startswith("metadata."):
        return []
    for batch in read_batches(listing.root / tables[0]):
        return tables if _picture_columns(batch.schema) else []
    return []


def read_embedded(
    listing: Listing,
    tables: list[str],
    how: CaptionReading,
    pairs: list[tuple[str, str]],
    notices: CaptionNotices,
) -> Iterator[Picture]:
    """Yields each row's picture, and adds the row's place with each of its captions to `pairs`."""
    if listing.path == listing.root:
        known = {*tables, *non_data_files(listing.root, listing.names)}
        notices.pass_over([name for name in listing.names if name not in known])
    for table in tables:
        path, number = listing.root / table, 0
        for batch in read_batches(path):
            picture, text, classes = _columns(batch.schema, path, how)
            stands_in = text.lower() == "label" and not (how.field or how.as_format_2)
            if stands_in and (other := text_beside_label(batch)):
                raise DataError(
                    f"{path} has {other!r}, which would not be read. Say which column has the "
                    f"captions: `fields: {{text: {as_setting(other)}}}` or `{{text: label}}`."
                )
            for name in batch.schema.names:
                if name not in (picture, text):
                    notices.unused[name] += len(batch) - batch[name].null_count
            for row in batch.select([picture, text]).to_pylist():
                number += 1
                place, image, value = f"{path} row {number}", row[picture], row[text]
                if not (content := image.get("bytes") if isinstance(image, dict) else image):
                    raise DataError(
                        f"{place} has no picture in {picture!r}. Store the bytes in the file, or "
                        f"give a folder of pictures ({', '.join(PICTURE_SUFFIXES[:4])}, ...)."
                    )
                if classes and value is not None:
                    if not 0 <= value < len(classes):
                        raise DataError(f"{place} has the label {value}, which names no class.")
                    value = classes[value]
                try:
                    captions = captions_in(value, text)
                except BadRecord as problem:
                    raise DataError(f"{place} {problem}") from None
                pairs += [(place, checked(caption, place)) for caption in captions]
                yield Picture(place, content)


def text_beside_label(batch: Any) -> str | None:
    """The name of a column of a batch of rows that says more than their `label`, if any does."""
    pictures = _picture_columns(batch.schema)
    for name in batch.schema.names:
        cells = [] if name.lower() == "label" or name in pictures else batch[name].to_pylist()
        if any(holds_text(plain_name(name), cell) for cell in cells):
            return str(name)
    return None


def _picture_columns(schema: Any) -> list[str]:
    import pyarrow

    def holds_bytes(kind: Any) -> bool:
        if pyarrow.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return pyarrow.types.is_binary(kind) or pyarrow.types.is_large_binary(kind)

    return [column.name for column in schema if holds_bytes(column.type)]


def _columns(schema: Any, path: Path, how: CaptionReading) -> tuple[str, str, list[str]]:
    """The picture's column, the caption's, and the names of classes if that one numbers them."""
    pictures = _picture_columns(schema)
    names = {name.lower(): name for name in schema.names}
    wanted = how.fields if how.field else (*how.fields, "label")
    text = next((names[name] for name in wanted if name in names), None)
    if "image" in pictures:
        pictures = ["image"]
    if len(pictures) != 1 or text is None:
        raise DataError(
            f"{path} needs a picture named image, and a text, caption or label (it has: "
            f"{', '.join(schema.names):.200}). Rename its columns, or set `fields: {{text: NAME}}`."
        )
    try:
        classes = json.loads(schema.metadata[b"huggingface"])["info"]["features"][text]["names"]
    except (KeyError, TypeError, ValueError):  # Only `datasets` names a label's classes.
        classes = []
    return pictures[0], text, classes
