"""Checked latents and text embeddings: mapped where they lie, or else copied into the cache."""

import hashlib
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.files.arrays import ARRAY_SUFFIXES
from jaxtrain.data.files.content import file_digest
from jaxtrain.data.files.listing import Listing
from jaxtrain.data.files.versions import version_of
from jaxtrain.data.held_out import MARK, mark_of
from jaxtrain.data.images.latent_files import Found, LatentArrays, finite_blocks, read_examples
from jaxtrain.errors import DataError
from jaxtrain.storage.arrays import Array, ArrayFile, ArrayWriter, Ragged, writing_arrays
from jaxtrain.storage.cache import cached, digest


@dataclass(frozen=True)
class LatentStore:
    """Examples whose texts lie end to end, so that they may differ in length.

    Attributes:
        latents: `[count, _, _, _]`, in the layout and type that they were saved in.
        embeddings: Each text's `[tokens, D]`.
        mask: Each text's `bool[tokens]`.
        marks: The `MARK` of each example's latents.
        sources: The last write of each file that is read where it lies, by its path.
        longest: The most tokens in a text.
        rms: The root mean square of the latents.
    """

    latents: Array
    embeddings: Ragged
    mask: Ragged
    marks: Array
    sources: tuple[tuple[str, str], ...]
    longest: int
    rms: float
    fingerprint: str

    def check_unchanged(self) -> None:
        """Raises a DataError if a file that is read where it lies has been written to."""
        for path, version in self.sources:
            if _last_write(path) != version:
                raise DataError(f"{path} changed during the run. Restore it, or start a new run.")


def open_latents(listing: Listing) -> LatentStore:
    """The store for a file or folder of arrays, which are read through only when they change."""
    entry = cached(
        "latents",
        listing.stamp,
        writing_arrays(lambda writer: _build(writer, read_examples(listing))),
        lambda: listing.check_unchanged(listing.ending_in(ARRAY_SUFFIXES)),
    )
    mask = Ragged.of([entry], "mask")
    embeddings = Ragged(Array.of([entry], "text_embeddings"), mask.starts)
    figures = (entry.metadata[name] for name in ("longest", "rms", "fingerprint"))
    latents, marks = Array.of([entry], "latents"), Array.of([entry], "marks")
    paths = {str(file.path) for file in (*latents.files, *embeddings.values.files)}
    sources = tuple((p, _last_write(p)) for p in sorted(paths) if Path(p).parent != entry.folder)
    return LatentStore(latents, embeddings, mask, marks, sources, *figures)


def _last_write(path: str) -> str:
    """The size and the time. A new link or mode, which changes a whole version, does no harm."""
    return (version_of(path) or "").rpartition(" ")[0]


class _Column:
    """Joins arrays along the first axis, and hashes their values whatever their type.

    A file that is alone, and can be mapped, is not copied.
    """

    def __init__(
        self, writer: ArrayWriter, role: str, first: Found, shared_axes: int, is_alone: bool
    ) -> None:
        array, path = first
        self._writer, self._role, self._first = writer, role, first
        self._row, self._is_copied = array.shape[-shared_axes:], True
        self.sha256, self.size, self.squares = hashlib.sha256(), 0, 0.0
        if is_alone and isinstance(array, np.memmap) and array.flags.c_contiguous:
            shape = array.reshape(-1, *self._row).shape
            writer.link(role, ArrayFile(path, array.dtype, shape, array.offset))
            self._is_copied = False

    def add(self, found: Found) -> None:
        array, path = found
        role, dtype = self._role, self._first.array.dtype
        if (row := array.shape[-len(self._row) :]) != self._row or array.dtype != dtype:
            raise DataError(
                f"{path} has {role} of {array.dtype}{list(row)}, but {self._first.path} has "
                f"{dtype}{list(self._row)}. Save all examples in one size and type."
            )
        for block in finite_blocks(found, role):
            self.sha256.update(block.data)
            self.size += block.size
            self.squares += float(np.square(block, dtype=np.float64).sum())
            if self._is_copied:
                self._writer.extend(role, block.astype(dtype).reshape(-1, *row))


def _build(writer: ArrayWriter, parts: Iterable[LatentArrays]) -> dict[str, Any]:
    rest = iter(parts)
    head = list(itertools.islice(rest, 2))
    first, is_alone, longest = head[0], len(head) == 1, 0
    latents = _Column(writer, "latents", first.latents, shared_axes=3, is_alone=is_alone)
    texts = _Column(writer, "text_embeddings", first.embeddings, shared_axes=1, is_alone=is_alone)
    for part in itertools.chain(head, rest):
        latents.add(part.latents)
        texts.add(part.embeddings)
        rows = part.latents.array.reshape(-1, *part.latents.array.shape[-3:])
        marks = (mark_of(np.ascontiguousarray(row, "<f4").data) for row in rows)
        writer.extend("marks", np.fromiter(marks, MARK))
        count, length = part.mask.shape
        writer.extend_ragged("mask", part.mask.ravel(), [length] * count)
        longest = max(longest, length)
    writer.finish()
    hashes = [column.sha256.hexdigest() for column in (latents, texts)]
    hashes += [file_digest(writer.folder / name) for name in ("mask", "mask.starts")]
    rms = (latents.squares / latents.size) ** 0.5
    return {"longest": longest, "rms": rms, "fingerprint": digest(hashes)}
