"""The pictures that a record shows a model: checked once, and read again for each row."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jaxtrain.data.images.pictures import Picture, find_image, read_image
from jaxtrain.errors import DataError

MAX_PICTURE_BYTES = 512 << 20


class ShownPicture(NamedTuple):
    """A picture as it was when its record was prepared.

    Attributes:
        name, path: As its record has it, and where that is; both are "" if it is `embedded`.
        size: Its height and width.
    """

    name: str
    path: str
    sha256: str
    size: Sequence[int]
    embedded: bytes = b""

    def pixels(self) -> np.ndarray:
        """`uint8[height, width, 3]`. Raises a DataError if it is not the picture that it was."""
        content = self.embedded or _read(Path(self.path))
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise DataError(f"the image {self.path!r} has changed since the run began. Restore it.")
        return read_image(Picture(self.name, content))


def show(root: Path, picture: str | bytes) -> ShownPicture:
    """Decodes the picture of a name under `root`, or of some bytes, to be sure that it can be."""
    if isinstance(picture, bytes):
        return _checked("", "", picture)._replace(embedded=picture)
    return show_file(picture, find_image(root, picture))


def show_file(name: str, path: Path) -> ShownPicture:
    """As `show`, for a file that has been found."""
    return _checked(name, str(path), _read(path))


def to_bytes(pictures: Sequence[ShownPicture], question: str) -> bytes:
    """A line of JSON, and then the embedded pictures."""
    listed = [[*picture[:-1], len(picture.embedded)] for picture in pictures]
    return b"".join([json.dumps([question, listed]).encode(), b"\n", *(p[-1] for p in pictures)])


def from_bytes(stored: bytes) -> tuple[list[ShownPicture], str]:
    """The reverse of `to_bytes`."""
    start, pictures = stored.index(b"\n") + 1, []
    question, listed = json.loads(stored[:start])
    for name, path, sha256, size, length in listed:
        pictures.append(ShownPicture(name, path, sha256, size, stored[start : start + length]))
        start += length
    return pictures, question


def _checked(name: str, path: str, content: bytes) -> ShownPicture:
    size = read_image(Picture(name or "in it", content)).shape[:2]
    return ShownPicture(name, path, hashlib.sha256(content).hexdigest(), size)


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_PICTURE_BYTES:
            raise DataError(f"the image {str(path)!r:.200} is over 512 MB. Scale it down.")
        return path.read_bytes()
    except OSError as error:
        raise DataError(f"the image {str(path)!r} cannot be read: {error.strerror}.") from None
