"""Pairing a folder's pictures with captions: from metadata, text files or class folders."""

import os
import posixpath
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxtrain.data.files.encoding import choose_encoding
from jaxtrain.data.files.listing import Listing, composed
from jaxtrain.data.files.paths import format_suffix
from jaxtrain.data.files.text import read_text
from jaxtrain.data.records.fields import fields_of, it_has, text_of
from jaxtrain.data.records.lines import BadRecord
from jaxtrain.data.records.readers import RECORD_SUFFIXES, read_rows
from jaxtrain.data.records.shapes import Layout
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
_NO_CAPTIONS = ("readme", "licen")

# Notices, each with a place for a number of files and for the first of them.
_LEFT_OUT = "{} of the pictures are left out, since the metadata does not name them, such as {!r}"
_EMPTY = "{} of the pictures have an empty caption, such as {!r}"
_GUESSED = "{} file(s) are read as CODEC, a guess, such as {!r}. Set `encoding:` if that is wrong."
_UNREAD = (
    "the captions are the folders' names, and {} file(s) are not read, such as {!r}. To take "
    "captions from a table, name it metadata.csv or metadata.jsonl."
)


class Captions(NamedTuple):
    """Pairs of a picture's name and its caption, and warnings about what was guessed or left out.

    Metadata may name a picture several times.
    """

    pairs: list[tuple[str, str]]
    notices: list[str]


def find_captions(listing: Listing, encoding: str) -> Captions:
    """The captions of the pictures in `listing`."""
    top = {name.partition("/")[0].lower() for name in listing.names}
    tables, pictures = _metadata_files(listing), listing.ending_in(PICTURE_SUFFIXES)
    if "train" in top and (held_out := sorted(top & _SPLITS)) and all("/" in t for t in tables):
        raise DataError(
            f"{listing.root} has the folders train and {held_out[0]}, which would be mixed. Set "
            "path to the first and val_path to the second."
        )
    if not (tables or pictures):
        raise DataError(
            f"{listing.path} holds neither pictures nor latents. Give a folder of captioned "
            "pictures, or arrays named latents and text_embeddings."
        )
    notices: dict[str, list[str]] = {}

    def codec_of(name: str) -> str:
        if format_suffix(path := listing.root / name) == ".parquet":
            return encoding
        codec, guessed = choose_encoding(path, encoding)
        if guessed:
            notices.setdefault(_GUESSED.replace("CODEC", codec), []).append(name)
        return codec

    texts = {composed(name[:-4]): name for name in listing.ending_in((".txt",))}
    beside = [texts.get(composed(p.rpartition(".")[0])) or texts.get(composed(p)) for p in pictures]
    if tables:
        known = {composed(name): name for name in listing.names}
        pairs = [pair for t in tables for pair in _from_table(listing, t, known, codec_of(t))]
        if not pairs:
            raise DataError(f"{listing.root / tables[0]} has no rows. Add one for each picture.")
        named = {name for name, _ in pairs}
        notices[_LEFT_OUT] = [name for name in pictures if name not in named]
    elif any(beside):
        pairs = [
            (picture, _from_text_file(listing.root, picture, text, codec_of))
            for picture, text in zip(pictures, beside, strict=True)
        ]
    else:
        pairs = [(picture, _from_folder_name(listing.root, picture)) for picture in pictures]
        others = listing.ending_in((*RECORD_SUFFIXES, ".txt", ".caption", ".xlsx", ".xls"))
        notices[_UNREAD] = [name for name in others if not name.lower().startswith(_NO_CAPTIONS)]
    notices[_EMPTY] = [name for name, text in pairs if not text]
    said = [notice.format(len(names), names[0]) for notice, names in notices.items() if names]
    return Captions(pairs, said)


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


def _cells(value: object) -> tuple[str, str]:
    """A row's file name and caption."""
    row, cells = fields_of(value, _FILE_FIELDS + _TEXT_FIELDS), []
    for names in (_FILE_FIELDS, _TEXT_FIELDS):
        if (name := next((name for name in names if name in row), None)) is None:
            raise BadRecord(f"has no {names[0]!r} {it_has(row)}. Add it.")
        cells.append(text_of(row, [name]).strip())
    return cells[0], cells[1]


def _from_text_file(
    root: Path, picture: str, text: str | None, codec_of: Callable[[str], str]
) -> str:
    if text is None:
        raise DataError(
            f"the image {str(root / picture)!r} has no .txt file beside it, as others have. "
            "Write its caption in one, or remove it."
        )
    caption = ""
    for chunk in read_text(root / text, codec_of(text)):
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
    return caption
