"""Captioned pictures, decoded, resized and cropped once into the cache."""

import itertools
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from jaxtrain.data.cache import cached, digest
from jaxtrain.data.files.content import file_digest
from jaxtrain.data.files.listing import Listing
from jaxtrain.data.images.captions import CaptionNotices, find_captions
from jaxtrain.data.images.embedded import read_embedded, tables_of_pictures
from jaxtrain.data.images.pictures import Picture, read_image
from jaxtrain.data.mapped_arrays import ArrayFile

logger = logging.getLogger(__name__)

_BLOCK = 256
_MAX_THREADS = 8
# A smaller file's time goes to Python, where threads only get in each other's way.
_THREADED_BYTES = 16_000


@dataclass(frozen=True)
class PictureStore:
    """Pictures and captions, each stored once.

    Attributes:
        pixels: `uint8[count, size, size, channels]`, with 1 channel if all are grey, else 3.
        text: The distinct captions in sorted order, each as UTF-8 and a line feed.
        starts: `int64[captions + 1]`, where each begins in `text`.
        pairs: `int64[rows, 2]`, the numbers of each row's picture and caption.
    """

    pixels: ArrayFile
    text: ArrayFile
    starts: ArrayFile
    pairs: ArrayFile
    fingerprint: str

    def captions(self, numbers: Sequence[int]) -> list[str]:
        """Some of the distinct captions. Nothing stays mapped afterwards."""
        return read_captions(self.text.map(), self.starts.map(), np.asarray(numbers))


def read_captions(text: np.ndarray, starts: np.ndarray, numbers: np.ndarray) -> list[str]:
    """The captions of these numbers, from a store's mapped `text` and `starts`."""
    spans = zip(starts[numbers].tolist(), starts[numbers + 1].tolist(), strict=True)
    return [str(text.data[start : stop - 1], "utf-8") for start, stop in spans]


def open_pictures(listing: Listing, encoding: str, size: int) -> PictureStore:
    """The store for a folder of pictures, built unless no file has changed since it last was."""
    key = ["captioned", listing.stamp, encoding, size]
    entry = cached("pictures", key, lambda folder: _build(folder, listing, encoding, size))
    metadata = entry.metadata
    for notice in metadata["notices"]:
        logger.warning("%s: %s", listing.path, notice)
    arrays = {
        name: ArrayFile(entry.folder / name, dtype, tuple(shape))
        for name, (dtype, shape) in metadata["arrays"].items()
    }
    return PictureStore(**arrays, fingerprint=metadata["fingerprint"])


def _build(folder: Path, listing: Listing, encoding: str, size: int) -> dict[str, Any]:
    notices = CaptionNotices()
    sources: Iterable[Path | Picture]
    if embedded := tables_of_pictures(listing):
        pairs: list[tuple[str, str]] = []  # Filled as the pictures are decoded.
        sources = read_embedded(listing, embedded, pairs, notices)
        count = "the"
    else:
        pairs = find_captions(listing, encoding, notices)
        files = [listing.root / name for name in dict.fromkeys(name for name, _ in pairs)]
        sources, count = files, f"{len(files):,}"
    logger.info("Preparing %s pictures at %d x %d, once", count, size, size)
    shape = _write_pixels(folder / "pixels", sources, size)
    pictures = {name: i for i, name in enumerate(dict.fromkeys(name for name, _ in pairs))}
    listing.check_unchanged(embedded or pictures)
    captions = {text: i for i, text in enumerate(sorted({text for _, text in pairs}))}
    lines = [f"{text}\n".encode() for text in captions]
    tables = {
        "text": np.frombuffer(b"".join(lines), np.uint8),
        "starts": np.cumsum([0, *map(len, lines)], dtype="<i8"),
        "pairs": np.array([(pictures[name], captions[text]) for name, text in pairs], "<i8"),
    }
    for name, table in tables.items():
        table.tofile(folder / name)
    arrays = {name: (table.dtype.str, table.shape) for name, table in tables.items()}
    arrays["pixels"] = "uint8", shape
    return {
        "arrays": arrays,
        "fingerprint": digest([file_digest(folder / name) for name in arrays]),
        "notices": notices.lines(pairs),
    }


def _write_pixels(path: Path, files: Iterable[Path | Picture], size: int) -> tuple[int, ...]:
    """Returns the shape that was written."""
    is_grey, count = True, 0
    with path.open("wb") as out:
        for block in _decode(files, size):
            is_grey = is_grey and bool((block == block[..., :1]).all())
            out.write(block.tobytes())
            count += len(block)
    if is_grey:
        colour = path.rename(path.with_suffix(".rgb"))
        with colour.open("rb") as source, path.open("wb") as out:
            while data := source.read(3 << 20):
                out.write(data[::3])
        colour.unlink()
    return count, size, size, 1 if is_grey else 3


def _decode(files: Iterable[Path | Picture], size: int) -> Iterator[np.ndarray]:
    """Yields the pictures in order, as blocks of `uint8[n, size, size, 3]`."""

    def fitted(file: Path | Picture) -> np.ndarray:
        pixels = read_image(file)
        if pixels.shape[:2] == (size, size):
            return pixels
        picture = Image.fromarray(pixels)
        return np.asarray(ImageOps.fit(picture, (size, size), Image.Resampling.BICUBIC))

    rest = iter(files)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        while block := list(itertools.islice(rest, _BLOCK)):
            first = block[0]
            length = len(first.content) if isinstance(first, Picture) else first.stat().st_size
            is_large = length > _THREADED_BYTES
            yield np.stack(list(pool.map(fitted, block) if is_large else map(fitted, block)))
