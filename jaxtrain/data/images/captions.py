"""Pairing a folder's pictures with captions: from metadata, text files or class folders."""

import os
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxtrain.data.files.listing import Listing, composed
from jaxtrain.data.files.text import read_text
from jaxtrain.data.records.lines import BadRecord
from jaxtrain.data.records.readers import RECORD_SUFFIXES, read_rows
from jaxtrain.data.records.shapes import Layout, plain_name
from jaxtrain.errors import DataError

MAX_CAPTION_CHARS = 50_000
PICTURE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".ppm", ".pgm"),
    *(".heic", ".heif", ".avif", ".jxl"),  # Not decoded, but a refusal beats leaving them out.
)

_METADATA = tuple(f"metadata{suffix}" for suffix in RECORD_SUFFIXES)
_FILE_FIELDS = ("file_name", "file name", "filename", "image")
_TEXT_FIELDS = ("text", "caption", "prompt")
_LAYOUT = Layout(
    [{"file": [file], "caption": [text]} for file in _FILE_FIELDS for text in _TEXT_FIELDS],
    task_field=None,
    ignore_image=True,
    by_number=False,
)
_SPLITS = {"test", "val", "valid", "validation"}


def find_captions(listing: Listing, encoding: str) -> list[tuple[str, str]]:
    """Pairs of a name in `listing` and its caption. Metadata may name a picture several times."""
    top = {name.partition("/")[0].lower() for name in listing.names}
    tables = _metadata_files(listing)
    if "train" in top and (held_out := sorted(top & _SPLITS)) and all("/" in t for t in tables):
        raise DataError(
            f"{listing.root} has the folders train and {held_out[0]}, which would be mixed. Set "
            "path to the first and val_path to the second."
        )
    if tables:
        known = {composed(name): name for name in listing.names}
        pairs = [pair for name in tables for pair in _from_table(listing, name, known, encoding)]
        if not pairs:
            raise DataError(f"{listing.root / tables[0]} has no rows. Add one for each picture.")
        return pairs
    pictures = listing.ending_in(PICTURE_SUFFIXES)
    if not pictures:
        raise DataError(
            f"{listing.path} holds neither pictures nor latents. Give a folder of captioned "
            "pictures, or arrays named latents and text_embeddings."
        )
    texts = {composed(name[:-4]): name for name in listing.ending_in((".txt",))}
    beside = [texts.get(composed(p.rpartition(".")[0])) or texts.get(composed(p)) for p in pictures]
    if not any(beside):
        return [(picture, _from_folder_name(listing.root, picture)) for picture in pictures]
    return [
        (picture, _from_text_file(listing.root, picture, text, encoding))
        for picture, text in zip(pictures, beside, strict=True)
    ]


def _metadata_files(listing: Listing) -> list[str]:
    if listing.path != listing.root:
        return [listing.path.name]
    by_folder: dict[str, str] = {}
    for name in listing.ending_in(_METADATA):
        folder, base = posixpath.split(name)
        if base.lower() in _METADATA and (first := by_folder.setdefault(folder, name)) != name:
            raise DataError(
                f"{listing.root} has both {first} and {name}. Remove one, or set path to one."
            )
    return list(by_folder.values())


def _from_table(
    listing: Listing, table: str, known: dict[str, str], encoding: str
) -> Iterator[tuple[str, str]]:
    path, folder = listing.root / table, posixpath.dirname(table)
    advice = "Start it with the line file_name,text."
    for place, value in read_rows(path, encoding, _LAYOUT, advice):
        try:
            file, caption = _cells(value)
            if not file and not caption:
                continue
            name = posixpath.normpath(posixpath.join(folder, file.replace("\\", "/")))
            if os.path.isabs(name):
                name = Path(os.path.relpath(name, listing.root)).as_posix()
            if (found := known.get(composed(name))) is None:
                raise BadRecord(
                    f"names {file!r:.200}, which is not a file in {path.parent}. Give its path "
                    "from there, in the same upper and lower case."
                )
            yield found, _checked(caption, f"{path} {place}")
        except BadRecord as problem:
            raise DataError(f"{path} {place} {problem}") from None


def _cells(value: Any) -> tuple[str, str]:
    """A row's file name and caption."""
    if isinstance(value, BadRecord):
        raise value
    if not isinstance(value, dict):
        raise BadRecord('is not an object such as {"file_name": "a.png", "text": "a cat"}.')
    row = {plain_name(name): cell for name, cell in value.items() if cell is not None}
    cells = []
    for names in (_FILE_FIELDS, _TEXT_FIELDS):
        if (name := next((name for name in names if name in row), None)) is None:
            has = ", ".join(map(str, row)) or "nothing"
            raise BadRecord(f"has no {names[0]!r} (it has: {has!r:.200}). Add it.")
        if not isinstance(row[name], str):
            raise BadRecord(f"has a {type(row[name]).__name__} as its {name!r}. Give text.")
        cells.append(row[name].strip())
    return cells[0], cells[1]


def _from_text_file(root: Path, picture: str, text: str | None, encoding: str) -> str:
    if text is None:
        raise DataError(
            f"the image {str(root / picture)!r} has no .txt file beside it, as others have. "
            "Write its caption in one, or remove it."
        )
    caption = ""
    for chunk in read_text(root / text, encoding):
        caption = _checked(caption + chunk, str(root / text))
    return caption.strip()


def _from_folder_name(root: Path, picture: str) -> str:
    if not (folder := posixpath.dirname(picture)):
        raise DataError(
            f"the image {str(root / picture)!r} has no caption. Add a metadata.csv with the "
            "columns file_name and text, a .txt beside each image, or a folder for each class."
        )
    return _checked(composed(posixpath.basename(folder)), f"the name of {folder!r} in {root}")


def _checked(caption: str, where: str) -> str:
    if len(caption) > MAX_CAPTION_CHARS:
        raise DataError(f"{where} has a caption of over {MAX_CAPTION_CHARS:,} characters. Cut it.")
    try:
        caption.encode()
    except UnicodeError:
        raise DataError(f"{where} is not valid Unicode text. Repair it.") from None
    return caption.replace("\r\n", "\n")
