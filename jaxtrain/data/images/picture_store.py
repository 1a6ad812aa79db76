"""Captioned pictures, decoded, resized and cropped once into the cache."""

import logging
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from jaxtrain.data.cache import cached, digest
from jaxtrain.data.files.arrays import ArrayFile
from jaxtrain.data.files.content import file_digest
from jaxtrain.data.files.listing import Listing
from jaxtrain.data.images.captions import find_captions
from jaxtrain.data.images.pictures import read_image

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


def open_pictures(listing: Listing, encoding: str, size: int) -> PictureStore:
    """The store for a folder of pictures, built unless no file has changed since it last was."""
    key = [listing.stamp, encoding, size]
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
    pairs, notices = find_captions(listing, encoding)
    pictures = {name: i for i, name in enumerate(dict.fromkeys(name for name, _ in pairs))}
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
    files = [listing.root / name for name in pictures]
    arrays["pixels"] = "uint8", _write_pixels(folder / "pixels", files, size)
    return {
        "arrays": arrays,
        "fingerprint": digest([file_digest(folder / name) for name in arrays]),
        "notices": notices,
    }


def _write_pixels(path: Path, files: Sequence[Path], size: int) -> tuple[int, ...]:
    """Returns the shape that was written."""
    is_grey = True
    with path.open("wb") as out:
        for block in _decode(files, size):
            is_grey = is_grey and bool((block == block[..., :1]).all())
            out.write(block.tobytes())
    if is_grey:
        colour = path.rename(path.with_suffix(".rgb"))
        with colour.open("rb") as source, path.open("wb") as out:
            while data := source.read(3 << 20):
                out.write(data[::3])
        colour.unlink()
    return len(files), size, size, 1 if is_grey else 3


def _decode(files: Sequence[Path], size: int) -> Iterator[np.ndarray]:
    """Yields the pictures in order, as blocks of `uint8[n, size, size, 3]`."""

    def fitted(file: Path) -> np.ndarray:
        pixels = read_image(file)
        if pixels.shape[:2] == (size, size):
            return pixels
        picture = Image.fromarray(pixels)
        return np.asarray(ImageOps.fit(picture, (size, size), Image.Resampling.BICUBIC))

    logger.info("Preparing %s pictures at %d x %d, once", f"{len(files):,}", size, size)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        for start in range(0, len(files), _BLOCK):
            block = files[start : start + _BLOCK]
            is_large = block[0].stat().st_size > _THREADED_BYTES
            yield np.stack(list(pool.map(fitted, block) if is_large else map(fitted, block)))
