"""What an encoder gives, kept in the cache in shards, each named by the hash of its inputs.

So a killed encoding loses one shard, a changed picture costs one, and hosts can share the work.
"""

import dataclasses
import functools
import hashlib
import logging
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import rich.console
import rich.progress

from jaxtrain.data.cache import CacheEntry, cached, digest, find
from jaxtrain.data.images.picture_store import PictureStore
from jaxtrain.data.images.rows import with_channels
from jaxtrain.errors import DataError
from jaxtrain.recipes.diffusion import encoders
from jaxtrain.recipes.diffusion.encoder_folders import Autoencoder, TextEncoder
from jaxtrain.recipes.diffusion.encoders import Encoded, Runner

logger = logging.getLogger(__name__)

_KIND = "encoded"
# At 512 x 512, that is 4 pictures a batch and 64 a shard.
BATCH_PIXELS, LARGEST_BATCH, BATCHES_A_SHARD = 2**20, 64, 16


@dataclasses.dataclass(frozen=True)
class Shards:
    """An array `[rows, *shape]` for each input. No file stays open, so there may be any number.

    Attributes:
        size: inputs a shard.
        longest: the most rows of an array.
        cut: how many inputs were cut.
    """

    folders: tuple[Path, ...]
    size: int
    shape: tuple[int, ...]
    longest: int
    cut: int

    def read(self, number: int) -> np.ndarray:
        """The array of one input."""
        shard, place = divmod(int(number), self.size)
        folder = self.folders[shard]
        start, stop = np.fromfile(folder / "starts", "<i8", 2, offset=8 * place).tolist()
        values = np.fromfile(folder / "values", "<f4", stop - start, offset=4 * start)
        return values.reshape(-1, *self.shape)

    def padded(self, numbers: Sequence[int] | np.ndarray, length: int) -> dict[str, np.ndarray]:
        """Of texts: `text_embeddings`, `[n, length, width]`, and `text_mask`, `[n, length]`."""
        embeddings = np.zeros((len(numbers), length, *self.shape), np.float32)
        mask = np.zeros(embeddings.shape[:2], bool)
        for row, vectors in enumerate(map(self.read, numbers)):
            embeddings[row, : len(vectors)], mask[row, : len(vectors)] = vectors, True
        return {"text_embeddings": embeddings, "text_mask": mask}


@dataclasses.dataclass(frozen=True)
class _Job:
    """Inputs to encode.

    Attributes:
        source: changes whenever any input does.
        method: changes whenever `encode` would give something else for the same input.
        read: gives the inputs of a range of numbers.
    """

    noun: str
    count: int
    batch: int
    source: object
    method: object
    read: Callable[[range], Any]
    encode: Callable[[Any], Encoded]


def picture_shards(
    run: Runner, autoencoder: Autoencoder, store: PictureStore, *, flipped: bool
) -> Shards:
    """Each picture's posterior, as `encode_pictures` gives it."""
    count, side = store.pixels.shape[:2]

    def read(numbers: range) -> np.ndarray:
        pictures = with_channels(store.pixels.map()[numbers], autoencoder.channels)
        return np.ascontiguousarray(pictures[:, :, ::-1] if flipped else pictures)

    return _shards(
        _Job(
            "flipped pictures" if flipped else "pictures",
            count,
            batch=max(1, min(LARGEST_BATCH, BATCH_PIXELS // side**2)),
            source=[store.fingerprint, autoencoder.channels, flipped],
            method=[autoencoder.fingerprint, side],
            read=read,
            encode=functools.partial(run, encoders.encode_pictures, autoencoder),
        )
    )


def caption_shards(run: Runner, encoder: TextEncoder, limit: int, store: PictureStore) -> Shards:
    """The embeddings of a store's distinct captions."""
    count = store.starts.shape[0] - 1
    return _text_shards(run, encoder, limit, "captions", count, store.fingerprint, store.captions)


def prompt_shards(run: Runner, encoder: TextEncoder, limit: int, prompts: Sequence[str]) -> Shards:
    """The embeddings of a few texts."""

    def read(numbers: range) -> list[str]:
        return [prompts[number] for number in numbers]

    return _text_shards(run, encoder, limit, "prompt(s)", len(prompts), list(prompts), read)


def _text_shards(
    run: Runner,
    encoder: TextEncoder,
    limit: int,
    noun: str,
    count: int,
    source: object,
    read: Callable[[range], list[str]],
) -> Shards:
    encode = functools.partial(run, encoders.encode_texts, encoder, limit)
    method = [encoder.fingerprint, limit]
    return _shards(_Job(noun, count, LARGEST_BATCH // 2, source, method, read, encode))


def _shards(job: _Job) -> Shards:
    size = job.batch * BATCHES_A_SHARD
    spans = _pieces(range(job.count), size)
    hashes = cached(
        _KIND,
        [job.noun, job.source, size],
        lambda _: {"hashes": [_hash(job.read(span)) for span in spans]},
    ).metadata["hashes"]
    keys = [[job.method, job.batch, one] for one in hashes]
    entries = {n: entry for n, key in enumerate(keys) if (entry := find(_KIND, key))}
    if missing := [n for n in range(len(spans)) if n not in entries]:
        left = sum(len(spans[n]) for n in missing)
        logger.info("Encoding %s of %s %s, once", f"{left:,}", f"{job.count:,}", job.noun)
        # Hosts that share a cache begin at different places, and find each other's shards.
        first = len(missing) * jax.process_index() // jax.process_count()
        with _progress_bar() as bar:
            task = bar.add_task(f"Encoding {job.noun}", total=job.count, completed=job.count - left)
            advance = functools.partial(bar.advance, task)
            for n in missing[first:] + missing[:first]:
                build = functools.partial(_write, job, spans[n], advance)
                entries[n] = cached(_KIND, keys[n], build)
                left -= len(spans[n])
                bar.update(task, completed=job.count - left)
    return _joined([entries[n] for n in range(len(spans))], size)


def _pieces(numbers: range, size: int) -> list[range]:
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


def _hash(inputs: np.ndarray | list[str]) -> str:
    return digest(inputs) if isinstance(inputs, list) else hashlib.sha256(inputs.data).hexdigest()


def _progress_bar() -> rich.progress.Progress:
    is_shown = sys.stderr.isatty() and jax.process_index() == 0
    console = rich.console.Console(stderr=True)
    return rich.progress.Progress(console=console, transient=True, disable=not is_shown)


def _write(job: _Job, span: range, advance: Callable[[int], None], folder: Path) -> dict[str, Any]:
    lengths, cut = [], 0
    with (folder / "values").open("wb") as values:
        for batch in _pieces(span, job.batch):
            encoded = job.encode(job.read(batch))
            for array in encoded.arrays:
                if not np.isfinite(array).all():
                    raise DataError(
                        f"The encoder gives values that are not finite for some {job.noun}. Its "
                        "weights may be damaged: fetch or save it again."
                    )
                values.write(array.astype("<f4").tobytes())
                lengths.append(len(array))
            cut += encoded.cut
            advance(len(batch))
    shape = encoded.arrays[0].shape[1:]
    (np.cumsum([0, *lengths], dtype="<i8") * math.prod(shape)).tofile(folder / "starts")
    return {"shape": shape, "longest": max(lengths), "cut": cut}


def _joined(entries: Sequence[CacheEntry], size: int) -> Shards:
    return Shards(
        tuple(entry.folder for entry in entries),
        size,
        tuple(entries[0].metadata["shape"]),
        longest=max(entry.metadata["longest"] for entry in entries),
        cut=sum(entry.metadata["cut"] for entry in entries),
    )
