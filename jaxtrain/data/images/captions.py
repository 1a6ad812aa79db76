"""Pairing a folder's pictures with captions: from metadata, text files, COCO's form or folders."""

import collections
import itertools
import posixpath
import re
from collections.abc import Callable
from pathlib import Path

from jaxtrain.data.files.encoding import choose_encoding
from jaxtrain.data.files.listing import Listing, composed
from jaxtrain.data.files.paths import format_suffix
from jaxtrain.data.files.published import non_data_files
from jaxtrain.data.files.splits import split_of, split_part
from jaxtrain.data.files.text import decode_text
from jaxtrain.data.images.caption_tables import (
    CaptionReading,
    checked,
    has_captions,
    pairs_in_json_files,
    pairs_in_table,
)
from jaxtrain.data.images.coco import coco_files, is_coco, read_coco
from jaxtrain.data.images.companions import (
    json_beside,
    masks_among,
    naming_pictures,
    refuse_unread_captions,
)
from jaxtrain.data.records.columnar import COLUMNAR_SUFFIXES
from jaxtrain.data.records.media import PICTURE_SUFFIXES
from jaxtrain.data.records.readers import RECORD_SUFFIXES
from jaxtrain.errors import DataError, some_of

_METADATA = tuple(f"metadata{suffix}" for suffix in RECORD_SUFFIXES)
_TEXT_FILES = (".txt", ".caption", ".captions", ".tags")  # The first that a picture has is read.
_REPEATS = re.compile(r"[1-9]\d{0,2}_(?=\D)")
_NUMBERED = re.compile(r"0\d*_")

# Notices, each with a place for a number of files and for the first of them.
_LEFT_OUT = "{} of the pictures are left out, since the metadata does not name them, such as {!r}"
_EMPTY = "{} of the pictures have an empty caption, such as {!r}"
_GUESSED = "{} file(s) are read as CODEC, a guess, such as {!r}. Set `encoding:` if that is wrong."
_UNREAD = (
    "the captions are the folders' names, and {} file(s) are not read, such as {!r}. To take "
    "captions from a table, name it metadata.csv or metadata.jsonl."
)
_PASSED_OVER = "{} file(s) are neither pictures nor their captions, and are not read, such as {!r}"
_MASKS = "{} picture(s) are masks of others, and are left out, such as {!r}"
_REPEATED = (
    "{} folder(s) start with a repeat count, such as {!r}. It is no part of a caption, and each "
    "picture is used once an epoch. To repeat some, make them a task with a weight."
)


class CaptionNotices:
    """What was guessed or left out: files by notice, and how many rows have each unused field."""

    def __init__(self) -> None:
        self.files: dict[str, list[str]] = collections.defaultdict(list)
        self.unused = collections.Counter[str]()

    def pass_over(self, names: list[str]) -> None:
        """Notes files that are not read."""
        self.files[_PASSED_OVER] += names

    def lines(self, pairs: list[tuple[str, str]]) -> list[str]:
        """The warnings, for these pairs of a picture and a caption."""
        files = self.files | {_EMPTY: [name for name, text in pairs if not text]}
        lines = [notice.format(len(names), names[0]) for notice, names in files.items() if names]
        if unused := [f"{name!r:.60} ({count:,})" for name, count in self.unused.items() if count]:
            lines.append(f"unused fields, with their rows: {some_of(unused, 20)}")
        return lines


def find_captions(
    listing: Listing, how: CaptionReading, notices: CaptionNotices
) -> list[tuple[str, str]]:
    """Pairs of a picture's name and a caption. Metadata may give a picture several."""
    tables, pictures = _metadata_files(listing), listing.ending_in(PICTURE_SUFFIXES)
    encoding, masks = how.encoding, list[str]()
    if not (tables or how.as_format_2):
        masks = masks_among(pictures, _text_files(listing, pictures))
        pictures = list(itertools.filterfalse(set(masks).__contains__, pictures))
        notices.files[_MASKS] = masks
    if not (tables or pictures):
        raise DataError(
            f"{listing.path} holds neither pictures nor latents. Give a folder of captioned "
            "pictures, or arrays named latents and text_embeddings."
        )

    def codec_of(name: str) -> str:
        if format_suffix(path := listing.root / name) in COLUMNAR_SUFFIXES:
            return encoding
        codec, guessed = choose_encoding(path, encoding)
        if guessed:
            notices.files[_GUESSED.replace("CODEC", codec)].append(name)
        return codec

    def from_tables(names: list[str]) -> dict[str, list[tuple[str, str]]]:
        found = {
            name: _pairs_in(listing, name, known, how._replace(encoding=codec_of(name)), notices)
            for name in names
        }
        return {name: pairs for name, pairs in found.items() if pairs}

    known = {composed(name): name for name in (*listing.names, *listing.other_splits)}
    beside = [] if tables else _text_files(listing, pictures)
    unread_notice = _PASSED_OVER
    if any(beside):
        read = set(filter(None, beside))
        pairs = [
            (picture, _from_text_file(listing.root, picture, text, codec_of))
            for picture, text in zip(pictures, beside, strict=True)
        ]
    elif by_table := from_tables(tables or coco_files(listing)) or from_tables(
        [] if tables or how.as_format_2 else _other_tables(listing, how)
    ):
        pairs = [pair for found in by_table.values() for pair in found]
        read = {*by_table, *(name for name, _ in pairs)}
        notices.files[_LEFT_OUT] = [name for name in pictures if name not in read]
    elif not (tables or how.as_format_2) and (own := pairs_in_json_files(listing, pictures, how)):
        pairs, read = own, set(json_beside(listing, pictures).values())
    elif tables:
        raise DataError(
            f"{listing.root / tables[0]} has no rows for these pictures. Add one for each picture."
        )
    else:
        read, unread_notice = set(), _UNREAD
        if not how.as_format_2:
            refuse_unread_captions(listing, pictures)
        pairs = _from_folder_names(listing, pictures)
    listing.check_unchanged(read)
    if listing.path == listing.root:
        read.update(pictures, masks)
        unread = [name for name in listing.names if name not in read]
        non_data = non_data_files(listing.root, unread)
        notices.files[unread_notice] += [name for name in unread if name not in non_data]
        notices.files[_REPEATED] = _repeat_folders(pictures)
    return pairs


def split_tables(listing: Listing) -> list[str]:
    """The tables of captions that are named after a split, such as train.csv, if they are read."""
    tables = [name for name in listing.ending_in(RECORD_SUFFIXES) if _names_split(name)]
    if not tables or _metadata_files(listing):
        return []
    pictures = listing.ending_in(PICTURE_SUFFIXES)
    if any(_text_files(listing, pictures)):
        return []
    if coco := [name for name in coco_files(listing) if split_of(name)]:
        lie_apart = any(split_of(name.rpartition("/")[0]) for name in pictures)
        return [] if lie_apart else coco
    usual = CaptionReading(as_format_2=True)  # A stored run's splits must stay what they were.
    return [name for name in tables if has_captions(listing.root / name, usual)]


def _names_split(name: str) -> bool:
    return split_of(name.rpartition("/")[2]) is not None


def _other_tables(listing: Listing, how: CaptionReading) -> list[str]:
    """The one table of captions that has any other name, such as Flickr8k's captions.txt."""
    tables = [name for name in naming_pictures(listing) if has_captions(listing.root / name, how)]
    if len(tables) > 1:
        raise DataError(f"{listing.root} has both {tables[0]} and {tables[1]}. Set path to one.")
    return tables


def _metadata_files(listing: Listing) -> list[str]:
    if listing.path != listing.root:
        return [listing.path.relative_to(listing.root).as_posix()]
    by_folder: dict[str, str] = {}
    for name in listing.ending_in(_METADATA):
        folder, base = posixpath.split(name)
        if base.lower() in _METADATA and (first := by_folder.setdefault(folder, name)) != name:
            raise DataError(
                f"{listing.root} has both {first} and {name}. Remove one, or set path to one."
            )
    return list(by_folder.values())


def _pairs_in(
    listing: Listing,
    table: str,
    known: dict[str, str],
    how: CaptionReading,
    notices: CaptionNotices,
) -> list[tuple[str, str]]:
    path = listing.root / table
    if format_suffix(path) != ".json" or not is_coco(path):
        return list(pairs_in_table(listing, table, known, how, notices.unused))
    pairs, unused = read_coco(listing, table, listing.ending_in(PICTURE_SUFFIXES), how.encoding)
    notices.unused += unused
    return [(picture, checked(caption, str(path))) for picture, caption in pairs]


def _text_files(listing: Listing, pictures: list[str]) -> list[str | None]:
    """For each picture, `cat.txt`, `cat.png.txt` or the like, if there is one."""
    found: list[str | None] = [None] * len(pictures)
    for suffix in _TEXT_FILES:
        if texts := {composed(n[: -len(suffix)]): n for n in listing.ending_in((suffix,))}:
            found = [
                text or texts.get(composed(name.rpartition(".")[0])) or texts.get(composed(name))
                for name, text in zip(pictures, found, strict=True)
            ]
    return found


def _from_text_file(
    root: Path, picture: str, text: str | None, codec_of: Callable[[str], str]
) -> str:
    if text is None:
        raise DataError(
            f"the image {str(root / picture)!r} has no .txt file beside it, or .caption, as others "
            "have. Write its caption in one, or remove it."
        )
    caption = ""
    for chunk in decode_text(root / text, codec_of(text)):
        caption = checked(caption + chunk, str(root / text))
    return caption.strip()


def _repeat_folders(pictures: list[str]) -> list[str]:
    """Folders such as `20_red kite`. Beside `0_cat`, `1_dog` is only a numbered class."""
    folders = dict.fromkeys(picture.rpartition("/")[0] for picture in pictures)
    names = list(dict.fromkeys(folder.rpartition("/")[2] for folder in folders))
    return [] if any(map(_NUMBERED.match, names)) else list(filter(_REPEATS.match, names))


def _from_folder_names(listing: Listing, pictures: list[str]) -> list[tuple[str, str]]:
    repeated = set(_repeat_folders(pictures))
    captions: dict[str, str] = {}
    for picture in pictures:
        if (folder := picture.rpartition("/")[0]) in captions:
            continue
        parts = folder.split("/") if folder else []
        if listing.other_splits and (split := split_part(folder)):
            parts.remove(split)
        if not parts:
            raise DataError(
                f"the image {str(listing.root / picture)!r} has no caption. Add a metadata.csv "
                "with the columns file_name and text, a .txt beside each image, or a folder for "
                "each class."
            )
        name = parts[-1].partition("_")[2] if parts[-1] in repeated else parts[-1]
        captions[folder] = checked(composed(name), f"the name of {folder!r} in {listing.root}")
    tables = [name for name in listing.ending_in(RECORD_SUFFIXES) if "caption" in name.lower()]
    if tables and len(set(captions.values())) == 1:
        raise DataError(
            f"{listing.root / tables[0]} is not read as captions, so every picture would have its "
            "folder's name for one. Set path to that file, or remove it."
        )
    return [(picture, captions[picture.rpartition("/")[0]]) for picture in pictures]
