"""Rows of captioned pictures, and of latents with text embeddings, read from mapped files."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxtrain.data.held_out import draw_held_out
from jaxtrain.data.images.latent_store import LatentStore
from jaxtrain.data.images.picture_store import PictureStore, read_captions
from jaxtrain.data.mapped_rows import MappedRows

# The weights of Pillow's conversion to grey (ITU-R 601), in 65,536ths.
_LUMA = np.array([19595, 38470, 7471], np.uint32)


class Split(NamedTuple):
    """One side of a seeded draw. The default is everything."""

    fraction: float = 0.0
    seed: int = 0
    held_out: bool = False

    def of(self, count: int) -> np.ndarray:
        """The ascending numbers of this side's items, out of `count`."""
        kept, drawn = draw_held_out(count, self.fraction, self.seed)
        return drawn if self.held_out else kept


class _PictureMaps(NamedTuple):
    """The arrays of a `PictureStore`, mapped into memory."""

    pixels: np.ndarray
    text: np.ndarray
    starts: np.ndarray
    picture_of_row: np.ndarray
    caption_of_row: np.ndarray


@dataclass(frozen=True)
class PixelRows(MappedRows):
    """Rows of `image`, `uint8[size, size, channels]`, and `caption`, a string."""

    store: PictureStore
    split: Split
    channels: int

    def __len__(self) -> int:
        return len(self.chosen)

    @cached_property
    def chosen(self) -> np.ndarray:
        """The store's rows that these are. All of a picture's captions fall on one side."""
        pictures = self.split.of(self.store.pixels.shape[0])
        return np.flatnonzero(np.isin(self._maps.picture_of_row, pictures))

    def distinct_captions(self, limit: int) -> list[str]:
        """The captions, sorted; evenly spaced ones if there are more than `limit`."""
        numbers = np.unique(self._maps.caption_of_row[self.chosen])
        return self.captions(numbers[spread(len(numbers), limit)])

    def numbers(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The store's numbers of these rows' pictures, and of their captions."""
        rows = self.chosen[indices]
        return self._maps.picture_of_row[rows], self._maps.caption_of_row[rows]

    def images(self, numbers: np.ndarray) -> np.ndarray:
        """The store's pictures of these numbers."""
        return with_channels(self._maps.pixels[numbers], self.channels)

    def captions(self, numbers: np.ndarray) -> list[str]:
        """The store's captions of these numbers."""
        return read_captions(self._maps.text, self._maps.starts, numbers)

    def _read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        pictures, captions = self.numbers(indices)
        texts = np.array(self.captions(captions), object)
        return {"image": self.images(pictures), "caption": texts}

    @cached_property
    def _maps(self) -> _PictureMaps:
        picture_of_row, caption_of_row = np.asarray(self.store.pairs.map()).T
        return _PictureMaps(
            pixels=np.asarray(self.store.pixels.map()),
            text=np.asarray(self.store.text.map()),
            starts=np.asarray(self.store.starts.map()),
            picture_of_row=picture_of_row,
            caption_of_row=caption_of_row,
        )


@dataclass(frozen=True)
class LatentRows(MappedRows):
    """Rows of scaled `latents`, `float32[H, W, C]`, `text_embeddings`, `float32[length, D]`, and
    `text_mask`, `bool[length]`. A shorter text is padded with zeros."""

    store: LatentStore
    split: Split
    channels_first: bool
    scale: float
    length: int

    def __len__(self) -> int:
        return len(self.chosen)

    @cached_property
    def chosen(self) -> np.ndarray:
        """The store's rows that these are."""
        return self.split.of(self.store.latents.shape[0])

    def _read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        latents, tokens, mask, starts = self._arrays
        rows = self.chosen[indices]
        values = latents[rows].transpose(0, 2, 3, 1) if self.channels_first else latents[rows]
        positions = starts[rows, None] + np.arange(self.length)
        real = positions < starts[rows + 1, None]
        positions[~real] = 0
        embeddings = tokens[positions].astype(np.float32, copy=False)
        embeddings[~real] = 0
        return {
            "latents": np.ascontiguousarray(values, np.float32) * np.float32(self.scale),
            "text_embeddings": embeddings,
            "text_mask": mask[positions] & real,
        }

    @cached_property
    def _arrays(self) -> list[np.ndarray]:
        store = self.store
        return [
            np.asarray(f.map()) for f in (store.latents, store.tokens, store.mask, store.starts)
        ]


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
