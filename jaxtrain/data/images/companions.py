"""What lies beside a folder's pictures: their masks, and files that may hold their captions."""

import posixpath
import re

from jaxtrain.data.files.content import open_bytes
from jaxtrain.data.files.listing import Listing
from jaxtrain.data.files.published import non_data_files
from jaxtrain.data.records.media import PICTURE_SUFFIXES
from jaxtrain.data.records.readers import RECORD_SUFFIXES
from jaxtrain.errors import DataError

_MASK_NAME = re.compile(r"(.+)[-_.]mask(?:label)?", re.IGNORECASE)
_MASK_FOLDERS = {"mask", "masks"}
_LIST_SUFFIXES = (".txt", ".token", *RECORD_SUFFIXES)
_WORD = re.compile(r"[^\s\"',;|#/\\]+")
_SENTENCE = re.compile(r"[^\W\d_]+ [^\W\d_]+ [^\W\d_]|[\u3040-\u9fff]{4}")
_ENDS = (",", ";", "\t", "|")
_HEAD_BYTES, _MOST_LISTS = 1 << 16, 100


def masks_among(pictures: list[str], caption_files: list[str | None]) -> list[str]:
    """Those named after another picture, as `cat-masklabel.png` or `masks/cat.png` is."""

    def stem(name: str) -> str:
        return posixpath.splitext(name)[0]

    def is_in_masks(name: str) -> bool:
        return not _MASK_FOLDERS.isdisjoint(name.lower().split("/")[:-1])

    stems = set(map(stem, pictures))
    bases = {posixpath.basename(stem(name)) for name in pictures if not is_in_masks(name)}
    has_masks = any(map(is_in_masks, pictures)) and bases.issuperset(
        posixpath.basename(stem(name)) for name in filter(is_in_masks, pictures)
    )
    return [
        name
        for name, own in zip(pictures, caption_files, strict=True)
        if not own
        and (
            ((named := _MASK_NAME.fullmatch(stem(name))) and named[1] in stems)
            or (has_masks and is_in_masks(name))
        )
    ]


def json_beside(listing: Listing, pictures: list[str]) -> dict[str, str]:
    """The `cat.json` of each picture that has one."""
    files = {posixpath.splitext(name)[0]: name for name in listing.ending_in((".json",))}
    return {
        name: files[stem] for name in pictures if (stem := posixpath.splitext(name)[0]) in files
    }


def naming_pictures(listing: Listing) -> dict[str, str]:
    """The texts and tables that name any of the pictures near their start, each with that place."""
    pictures = listing.ending_in(PICTURE_SUFFIXES)
    bases, own = set(map(posixpath.basename, pictures)), json_beside(listing, pictures).values()
    stems = {posixpath.splitext(base)[0] for base in bases}
    lists = list(set(listing.ending_in(_LIST_SUFFIXES)).difference(own))
    found = {}
    for name in sorted(set(lists).difference(non_data_files(listing.root, lists)))[:_MOST_LISTS]:
        with open_bytes(listing.root / name) as file:
            head = file.read(_HEAD_BYTES).replace(b"\0", b"").decode(errors="replace")
        for word in _WORD.finditer(head):
            is_first_cell = head[word.start() - 1] == "\n" and head.startswith(_ENDS, word.end())
            if word[0] in bases or (is_first_cell and word[0] in stems):
                found[name] = head[max(word.start() - 200, 0) : word.end() + 200]
                break
    return found


def refuse_unread_captions(listing: Listing, pictures: list[str]) -> None:
    """Before folders' names become captions: raises if a file says more about the pictures."""
    is_one_class = len({posixpath.basename(posixpath.dirname(name)) for name in pictures}) == 1
    for name, text in naming_pictures(listing).items():
        if is_one_class or _SENTENCE.search(text):
            raise DataError(
                f"{listing.root / name} names the pictures, but cannot be read as their captions, "
                "so each would have its folder's name for one. Give it the columns file_name and "
                "text, name its column in `fields: {text: NAME}`, or move it out of the folder."
            )
