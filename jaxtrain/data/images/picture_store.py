"""Captioned pictures, decoded, resized and cropped once into the cache."""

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
from jaxtrain.data.images.captions import CaptionNotices, find_captions
from jaxtrain.data.images.embedded import read_embedded, tables_of_pictures
from jaxtrain.data.images.pictures import Picture, read_image
from jaxtrain.storage.arrays import Array, ArrayFile, ArrayWriter, Ragged, writing_arrays
from jaxtrain.storage.cache import cached, digest
from jaxtrain.storage.shards import thread_count

logger = logging.getLogger(__name__)

_BLOCK = 256
# A smaller file's time goes to Python, where threads only get in each other's way.
_THREADED_BYTES = 16_000


@dataclass(frozen=True)
class PictureStore:
    """Pictures and captions, each stored once.

    Attributes:
        pixels: `uint8[count, size, size, channels]`, with 1 channel if all are grey, else 3.
        texts: The distinct captions in sorted order, each as UTF-8 and a line feed.
        pairs: `int64[rows, 2]`, the numbers of each row's picture and caption.
    """

    pixels: Array
    texts: Ragged
    pairs: Array
    fingerprint: str

    def captions(self, numbers: Sequence[int] | np.ndarray) -> list[str]:
        """Some of the distinct captions."""
        starts, lengths = self.texts.spans(np.asarray(numbers, np.int64))
        text, spans = self.texts.values.whole().data, zip(starts, starts + lengths, strict=True)
        return [str(text[start : stop - 1], "utf-8") for start, stop in spans]


def open_pictures(listing: Listing, encoding: str, size: int) -> PictureStore:
    """The store for a folder of pictures, built unless no file has changed since it last was."""
    key = ["captioned", listing.stamp, encoding, size]
    build = writing_arrays(lambda writer: _build(writer, listing, encoding, size))
    entry = cached("pictures", key, build)
    for notice in entry.metadata["notices"]:
        logger.warning("%s: %s", listing.path, notice)
    pixels, pairs = (Array.of([entry], name) for name in ("pixels", "pairs"))
    return PictureStore(pixels, Ragged.of([entry], "texts"), pairs, entry.metadata["fingerprint"])


def _build(writer: ArrayWriter, listing: Listing, encoding: str, size: int) -> dict[str, Any]:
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
    writer.link("pixels", _write_pixels(writer.folder / "pixels", sources, size))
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

    rest = iter(files)
    with ThreadPoolExecutor(thread_count()) as pool:
        while block := list(itertools.islice(rest, _BLOCK)):
            first = block[0]
            length = len(first.content) if isinstance(first, Picture) else first.stat().st_size
            is_large = length > _THREADED_BYTES
            yield np.stack(list(pool.map(fitted, block) if is_large else map(fitted, block)))
