"""Captioned pictures, decoded, resized and cropped once into the cache."""

import hashlib
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from jaxtrain.data.files.content import file_digest
from jaxtrain.data.files.listing import Listing
from jaxtrain.data.held_out import MARK, mark_of
from jaxtrain.data.images.caption_tables import CaptionReading
from jaxtrain.data.images.captions import CaptionNotices, find_captions
from jaxtrain.data.images.embedded import read_embedded, tables_of_pictures
from jaxtrain.data.images.pictures import Picture, read_image
from jaxtrain.storage.arrays import Array, ArrayFile, ArrayWriter, Ragged, writing_arrays
from jaxtrain.storage.cache import cached, digest
from jaxtrain.storage.shards import thread_count

logger = logging.getLogger(__name__)

_BLOCK, _BLOCK_BYTES = 256, 32 << 20
# A smaller file's time goes to Python, where threads only get in each other's way.
_THREADED_BYTES = 16_000


@dataclass(frozen=True)
class PictureStore:
    """Pictures and captions, each stored once.

    Attributes:
        pixels: `uint8[count, size, size, channels]`, with 1 channel if all are grey, else 3.
        texts: The distinct captions in sorted order, each as UTF-8 and a line feed.
        pairs: `int64[rows, 2]`, the numbers of each row's picture and caption.
        marks: The `MARK` of each picture's file.
    """

    pixels: Array
    texts: Ragged
    pairs: Array
    marks: Array
    fingerprint: str

    def captions(self, numbers: Sequence[int] | np.ndarray) -> list[str]:
        """Some of the distinct captions."""
        starts, lengths = self.texts.spans(np.asarray(numbers, np.int64))
        text, spans = self.texts.values.whole().data, zip(starts, starts + lengths, strict=True)
        return [str(text[start : stop - 1], "utf-8") for start, stop in spans]


def open_pictures(listing: Listing, how: CaptionReading, size: int) -> PictureStore:
    """The store for a folder of pictures, built unless no file has changed since it last was."""
    key = ["captioned", listing.stamp, how, size]
    build = writing_arrays(lambda writer: _build(writer, listing, how, size))
    entry = cached("pictures", key, build)
    for notice in entry.metadata["notices"]:
        logger.warning("%s: %s", listing.path, notice)
    pixels, pairs, marks = (Array.of([entry], name) for name in ("pixels", "pairs", "marks"))
    return PictureStore(
        pixels, Ragged.of([entry], "texts"), pairs, marks, entry.metadata["fingerprint"]
    )


def _build(writer: ArrayWriter, listing: Listing, how: CaptionReading, size: int) -> dict[str, Any]:
    notices = CaptionNotices()
    sources: Iterable[Path | Picture]
    if embedded := tables_of_pictures(listing):
        pairs: list[tuple[str, str]] = []  # Filled as the pictures are decoded.
        sources = read_embedded(listing, embedded, how, pairs, notices)
        count = "the"
    else:
        pairs = find_captions(listing, how, notices)
        files = [listing.root / name for name in dict.fromkeys(name for name, _ in pairs)]
        sources, count = files, f"{len(files):,}"
    logger.info("Preparing %s pictures at %d x %d, once", count, size, size)
    marks: list[int] = []
    writer.link("pixels", _write_pixels(writer.folder / "pixels", _marking(sources, marks), size))
    writer.extend("marks", np.array(marks, MARK))
    pictures = {name: i for i, name in enumerate(dict.fromkeys(name for name, _ in pairs))}
    listing.check_unchanged(embedded or pictures)
    captions = {text: i for i, text in enumerate(sorted({text for _, text in pairs}))}
    for text in captions:
        writer.append("texts", f"{text}\n".encode())
    numbers = [(pictures[name], captions[text]) for name, text in pairs]
    writer.extend("pairs", np.array(numbers, "<i8"))
    writer.finish()
    names = ("texts", "texts.starts", "pairs", "pixels")
    return {
        "fingerprint": digest([file_digest(writer.folder / name) for name in names]),
        "notices": notices.lines(pairs),
    }


def _marking(sources: Iterable[Path | Picture], marks: list[int]) -> Iterator[Path | Picture]:
    """Notes the mark of each file as it passes, which is the same at any `size`."""
    for source in sources:
        if isinstance(source, Picture):
            sha256 = hashlib.sha256(source.content).hexdigest()
        else:
            sha256 = file_digest(source)
        marks.append(mark_of(sha256.encode()))
        yield source


def _write_pixels(path: Path, files: Iterable[Path | Picture], size: int) -> ArrayFile:
    """Writes one channel if all pictures turn out to be grey."""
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
    return ArrayFile(path, np.dtype("u1"), (count, size, size, 1 if is_grey else 3))


def _decode(files: Iterable[Path | Picture], size: int) -> Iterator[np.ndarray]:
    """Yields the pictures in order, as blocks of `uint8[n, size, size, 3]`."""

    def fitted(file: Path | Picture) -> np.ndarray:
        pixels = read_image(file)
        if pixels.shape[:2] == (size, size):
            return pixels
        picture = Image.fromarray(pixels)
        return np.asarray(ImageOps.fit(picture, (size, size), Image.Resampling.BICUBIC))

    rest, count = iter(files), max(min(_BLOCK, _BLOCK_BYTES // (3 * size**2)), 1)
    with ThreadPoolExecutor(thread_count()) as pool:
        while block := list(itertools.islice(rest, count)):
            first = block[0]
            length = len(first.content) if isinstance(first, Picture) else first.stat().st_size
            is_large = length > _THREADED_BYTES
            yield np.stack(list(pool.map(fitted, block) if is_large else map(fitted, block)))
