"""Captions in COCO's form: one JSON file with a list of `images` and one of `annotations`."""

import collections
import itertools
import json
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxtrain.data.files.content import open_bytes
from jaxtrain.data.files.listing import Listing, composed
from jaxtrain.data.files.splits import split_of
from jaxtrain.data.files.text import read_text
from jaxtrain.errors import DataError

_MAX_BYTES = 1 << 30
_FIRST_LIST = re.compile(rb'"(images|annotations|licenses|categories)"\s*:\s*\[\s*\{')
_ROW = re.compile(rb'^[^{]*\[|"(file_?name|image)"\s*:')


def is_coco(path: Path) -> bool:
    """Whether a .json file starts as COCO's do."""
    with open_bytes(path) as file:
        head = file.read(1 << 16).replace(b"\0", b"")
    first_list = _FIRST_LIST.search(head)
    # A row of metadata may have such a list too, but is in a list or has named its picture.
    return first_list is not None and not _ROW.search(head[: first_list.start()])


def coco_files(listing: Listing) -> list[str]:
    """The files to look for captions in. COCO's own boxes and key points lie beside them."""
    names = listing.ending_in((".json",))
    named = [name for name in names if "caption" in posixpath.basename(name).lower()]
    return [name for name in named or names if is_coco(listing.root / name)]


def read_coco(
    listing: Listing, table: str, pictures: list[str], encoding: str
) -> tuple[list[tuple[str, str]], collections.Counter[str]]:
    """Pairs of a picture and a caption, and how often the annotations have each other field.

    There are no pairs if the file has no captions, or if none of its pictures is here.
    """
    path, split = listing.root / table, split_of(table)
    by_base = collections.defaultdict(list)
    for name in [*pictures, *sorted(listing.other_splits)]:
        if split is None or split_of(posixpath.dirname(name)) in (None, split):
            by_base[composed(posixpath.basename(name))].append(name)
    pairs, missing, unused = [], [], collections.Counter[str]()
    for file, caption, others in _annotations(path, encoding):
        file = composed(posixpath.normpath(file.replace("\\", "/")))
        found = by_base.get(posixpath.basename(file), [])
        if len(found) > 1:
            beside = posixpath.join(posixpath.dirname(table), file)
            found = [name for name in found if composed(name) == beside] or [
                name for name in found if f"/{composed(name)}".endswith(f"/{file}")
            ]
        if len(found) > 1:
            raise DataError(
                f"{path} names {file!r:.200}, which may be {found[0]!r} or {found[1]!r}. Put the "
                "folder into its file_name."
            )
        if not found:
            missing.append(file)
        elif found[0] not in listing.other_splits:
            pairs.append((found[0], caption.strip()))
            unused.update(others)
    if pairs and missing:
        raise DataError(
            f"{path} names {len(set(missing)):,} picture(s) that are not in {listing.root}, such "
            f"as {missing[0]!r:.200}. Add them, or remove their annotations."
        )
    return pairs, unused


def read_content(path: Path, encoding: str) -> Any:
    """The whole file."""
    if path.stat().st_size > _MAX_BYTES:
        raise DataError(f"{path} is over 1 GB. Save its records as metadata.jsonl.")
    try:
        return json.loads("".join(read_text(path, encoding)))
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON ({error}). Repair it.") from None


def _annotations(path: Path, encoding: str) -> Iterator[tuple[str, str, list[str]]]:
    """Each caption, between its picture's file name and the names of its other fields."""
    content = read_content(path, encoding)
    try:
        captioned = [one for one in content.get("annotations", []) if "caption" in one]
        files = {str(one["id"]): one["file_name"] for one in content["images"]} if captioned else {}
        for one in captioned:
            file, caption = files[str(one["image_id"])], one["caption"]
            if not (isinstance(file, str) and isinstance(caption, str)):
                raise TypeError(f"image {one['image_id']} has a file_name or caption of no text")
            yield file, caption, [key for key in one if key not in ("id", "image_id", "caption")]
    except (KeyError, TypeError, AttributeError) as error:
        problem = f"{error} is missing" if isinstance(error, KeyError) else error
        raise DataError(
            f"{path} is not in COCO's form ({problem!s:.200}). Give each of `images` an id and a "
            "file_name, and each of `annotations` one of those ids as image_id, and a caption."
        ) from None


def has_captions(path: Path) -> bool:
    """Whether a file of COCO's form has any, and not boxes or key points alone."""
    return _has_key(path, "caption")


def has_boxes(path: Path) -> bool:
    """Whether a file is of COCO's form, and has boxes but no captions."""
    is_json = path.suffix.lower() == ".json" and is_coco(path)
    return is_json and _has_key(path, "bbox") and not has_captions(path)


def _has_key(path: Path, key: str) -> bool:
    chunks = itertools.chain([""], read_text(path, "auto"))
    named = re.compile(rf'"{key}"\s*:')
    return any(named.search(before[-80:] + chunk) for before, chunk in itertools.pairwise(chunks))
