"""Checked latents and text embeddings: mapped where they lie, or else copied into the cache."""

import hashlib
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.cache import cached, digest
from jaxtrain.data.files.arrays import ARRAY_SUFFIXES, BFLOAT16
from jaxtrain.data.files.content import file_digest
from jaxtrain.data.files.listing import Listing
from jaxtrain.data.images.latent_files import Found, LatentArrays, finite_blocks, read_examples
from jaxtrain.data.mapped_arrays import ArrayFile
from jaxtrain.errors import DataError


@dataclass(frozen=True)
class LatentStore:
    """Examples whose texts lie end to end, so that they may differ in length.

    Attributes:
        latents: `[count, _, _, _]`, in the layout and type that they were saved in.
        tokens: The embeddings, `[total, D]`.
        mask: `bool[total]`.
        starts: `int64[count + 1]`, where each text begins.
        longest: The most tokens in a text.
        rms: The root mean square of the latents.
    """

    latents: ArrayFile
    tokens: ArrayFile
    mask: ArrayFile
    starts: ArrayFile
    longest: int
    rms: float
    fingerprint: str


def open_latents(listing: Listing) -> LatentStore:
    """The store for a file or folder of arrays, which are read through only when they change."""
    entry = cached(
        "latents",
        listing.stamp,
        lambda folder: _build(folder, read_examples(listing)),
        lambda: listing.check_unchanged(listing.ending_in(ARRAY_SUFFIXES)),
    )
    fields = dict(entry.metadata)
    for name, (path, dtype, shape, offset) in fields.pop("arrays").items():
        # The path of an array that stays in the user's file is absolute, and so wins the join.
        fields[name] = ArrayFile(entry.folder / path, dtype, tuple(shape), offset)
    return LatentStore(**fields)


class _Column:
    """Joins arrays along the first axis, and hashes their values whatever their type."""

    def __init__(self, path: Path, first: Found, shared_axes: int, is_alone: bool) -> None:
        array = first.array
        self._path, self._first, self._row = path, first, array.shape[-shared_axes:]
        self._in_place = is_alone and isinstance(array, np.memmap) and array.flags.c_contiguous
        self.sha256, self.size, self.squares = hashlib.sha256(), 0, 0.0

    def add(self, found: Found) -> None:
        array, path = found
        role, dtype = self._path.name, self._first.array.dtype
        if (row := array.shape[-len(self._row) :]) != self._row or array.dtype != dtype:
            raise DataError(
                f"{path} has {role} of {array.dtype}{list(row)}, but {self._first.path} has "
                f"{dtype}{list(self._row)}. Save all examples in one size and type."
            )
        with self._path.open("ab") as out:
            for block in finite_blocks(found, role):
                self.sha256.update(block.data)
                self.size += block.size
                self.squares += float(np.square(block, dtype=np.float64).sum())
                if not self._in_place:
                    out.write(block.astype(dtype).tobytes())

    def location(self) -> list[Any]:
        array, path = self._first
        dtype = "bfloat16" if array.dtype == BFLOAT16 else array.dtype.str
        shape = self.size // int(np.prod(self._row)), *self._row
        if self._in_place and isinstance(array, np.memmap):
            return [str(path.resolve()), dtype, shape, array.offset]
        return [self._path.name, dtype, shape, 0]


def _build(folder: Path, parts: Iterable[LatentArrays]) -> dict[str, Any]:
    rest = iter(parts)
    head = list(itertools.islice(rest, 2))
    first, is_alone = head[0], len(head) == 1
    latents = _Column(folder / "latents", first.latents, shared_axes=3, is_alone=is_alone)
    tokens = _Column(folder / "text_embeddings", first.embeddings, shared_axes=1, is_alone=is_alone)
    lengths: list[int] = []
    with (folder / "mask").open("wb") as mask:
        for part in itertools.chain(head, rest):
            latents.add(part.latents)
            tokens.add(part.embeddings)
            mask.write(part.mask.tobytes())
            lengths += [part.mask.shape[1]] * len(part.mask)
    np.cumsum([0, *lengths], dtype="<i8").tofile(folder / "starts")
    hashes = [column.sha256.hexdigest() for column in (latents, tokens)]
    return {
        "arrays": {
            "latents": latents.location(),
            "tokens": tokens.location(),
            "mask": ["mask", "bool", [sum(lengths)], 0],
            "starts": ["starts", "<i8", [len(lengths) + 1], 0],
        },
        "longest": max(lengths),
        "rms": (latents.squares / latents.size) ** 0.5,
        "fingerprint": digest([*hashes, *(file_digest(folder / n) for n in ("mask", "starts"))]),
    }
