"""Rows of captioned pictures, and of latents with text embeddings, read from mapped files."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxtrain.data.held_out import Split
from jaxtrain.data.images.latent_store import LatentStore
from jaxtrain.data.images.picture_store import PictureStore
from jaxtrain.data.mapped_rows import MappedRows
from jaxtrain.storage.arrays import Array

# The weights of Pillow's conversion to grey (ITU-R 601), in 65,536ths.
_LUMA = np.array([19595, 38470, 7471], np.uint32)


class Side(NamedTuple):
    """One side of a split. The default is everything."""

    split: Split = Split()
    held_out: bool = False

    def of(self, marks: Array) -> np.ndarray:
        """The ascending numbers of this side's items."""
        return self.split.sides(marks.whole())[self.held_out]


@dataclass(frozen=True)
class PixelRows(MappedRows):
    """Rows of `image`, `uint8[size, size, channels]`, and `caption`, a string."""

    store: PictureStore
    side: Side
    channels: int

    def __len__(self) -> int:
        return len(self.chosen)

    @cached_property
    def chosen(self) -> np.ndarray:
        """The store's rows that these are. All of a picture's captions fall on one side."""
        pictures = self.side.of(self.store.marks)
        return np.flatnonzero(np.isin(self.store.pairs.whole()[:, 0], pictures))

    def distinct_captions(self, limit: int) -> list[str]:
        """The captions, sorted; evenly spaced ones if there are more than `limit`."""
        numbers = np.unique(self.store.pairs.take(self.chosen)[:, 1])
        return self.store.captions(numbers[spread(len(numbers), limit)])

    def numbers(self, indices: np.ndarray) -> np.ndarray:
        """`[2, n]`: the store's numbers of these rows' pictures, and of their captions."""
        return self.store.pairs.take(self.chosen[indices]).T

    def images(self, numbers: np.ndarray) -> np.ndarray:
        """The store's pictures of these numbers."""
        return with_channels(self.store.pixels.take(numbers), self.channels)

    def _read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        pictures, captions = self.numbers(indices)
        texts = np.array(self.store.captions(captions), object)
        return {"image": self.images(pictures), "caption": texts}


@dataclass(frozen=True)
class LatentRows(MappedRows):
    """Rows of scaled `latents`, `float32[H, W, C]`, `text_embeddings`, `float32[length, D]`, and
    `text_mask`, `bool[length]`. A shorter text is padded with zeros."""

    store: LatentStore
    side: Side
    channels_first: bool
    scale: float
    length: int

    def __len__(self) -> int:
        return len(self.chosen)

    @cached_property
    def chosen(self) -> np.ndarray:
        """The store's rows that these are."""
        return self.side.of(self.store.marks)

    def _read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        rows = self.chosen[indices]
        self.store.check_unchanged()  # A map of a file that has shrunk cannot be read.
        latents = self.store.latents.take(rows)
        latents = latents.transpose(0, 2, 3, 1) if self.channels_first else latents
        embeddings, _ = self.store.embeddings.padded(rows, self.length)
        self.store.check_unchanged()
        return {
            "latents": np.ascontiguousarray(latents, np.float32) * np.float32(self.scale),
            "text_embeddings": embeddings.astype(np.float32, copy=False),
            "text_mask": self.store.mask.padded(rows, self.length)[0],
        }


def with_channels(images: np.ndarray, channels: int) -> np.ndarray:
    """Pictures, `uint8[..., 1 or 3]`, in grey or in colour."""
    if images.shape[-1] < channels:
        return images.repeat(channels, -1)
    if images.shape[-1] > channels:
        return ((images @ _LUMA + 0x8000) >> 16).astype(np.uint8)[..., None]
    return images


def spread(count: int, limit: int) -> np.ndarray:
    """At most `limit` evenly spaced numbers below `count`."""
    kept = min(count, limit)
    return np.arange(kept) * count // max(kept, 1)
