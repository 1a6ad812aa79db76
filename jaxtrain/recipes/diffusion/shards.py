"""What an encoder gives, kept in the cache in shards, each named by the hash of its inputs.

So a killed encoding loses one shard, a changed picture costs one, and hosts can share the work.
"""

import dataclasses
import functools
import hashlib
import logging
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import rich.console
import rich.progress

from jaxtrain.data.images.picture_store import PictureStore
from jaxtrain.data.images.rows import with_channels
from jaxtrain.errors import DataError
from jaxtrain.recipes.diffusion import encoders
from jaxtrain.recipes.diffusion.encoder_folders import Autoencoder, TextEncoder
from jaxtrain.recipes.diffusion.encoders import Encoded, Runner
from jaxtrain.storage.arrays import ArrayWriter, Ragged, writing_arrays
from jaxtrain.storage.cache import cached, digest
from jaxtrain.storage.shards import Shard, cached_shards

logger = logging.getLogger(__name__)

_KIND = "encoded"
# At 512 x 512, that is 4 pictures a batch and 64 a shard.
BATCH_PIXELS, LARGEST_BATCH, BATCHES_A_SHARD = 2**20, 64, 16


@dataclasses.dataclass(frozen=True)
class EncoderOutputs:
    """An array for each input, the most rows that one has, and how many inputs were cut."""

    arrays: Ragged
    longest: int
    cut: int

    @property
    def shape(self) -> tuple[int, ...]:
        """That of one row of an array."""
        return self.arrays.values.shape[1:]

    def padded(self, numbers: Sequence[int] | np.ndarray, length: int) -> dict[str, np.ndarray]:
        """Of texts: `text_embeddings`, `[n, length, width]`, and `text_mask`, `[n, length]`."""
        embeddings, mask = self.arrays.padded(np.asarray(numbers), length)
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
) -> EncoderOutputs:
    """Each picture's posterior, as `encode_pictures` gives it."""
    count, side = store.pixels.shape[:2]

    def read(numbers: range) -> np.ndarray:
        pictures = with_channels(store.pixels.take(np.array(numbers)), autoencoder.channels)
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


def caption_shards(
    run: Runner, encoder: TextEncoder, limit: int, store: PictureStore
) -> EncoderOutputs:
    """The embeddings of a store's distinct captions."""
    count = len(store.texts)
    return _text_shards(run, encoder, limit, "captions", count, store.fingerprint, store.captions)


def prompt_shards(
    run: Runner, encoder: TextEncoder, limit: int, prompts: Sequence[str]
) -> EncoderOutputs:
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
) -> EncoderOutputs:
    encode = functools.partial(run, encoders.encode_texts, encoder, limit)
    method = [encoder.fingerprint, limit]
    return _shards(_Job(noun, count, LARGEST_BATCH // 2, source, method, read, encode))


def _shards(job: _Job) -> EncoderOutputs:
    size = job.batch * BATCHES_A_SHARD
    spans = _pieces(range(job.count), size)
    hashes = cached(
        _KIND,
        [job.noun, job.source, size],
        lambda _: {"hashes": [_hash(job.read(span)) for span in spans]},
    ).metadata["hashes"]
    with _progress_bar() as bar:
        task = bar.add_task(f"Encoding {job.noun}", total=job.count, visible=False)

        def announce(missing: list[int]) -> None:
            left = sum(len(spans[n]) for n in missing)
            logger.info("Encoding %s of %s %s, once", f"{left:,}", f"{job.count:,}", job.noun)
            bar.update(task, completed=job.count - left, visible=True)

        write = functools.partial(_write, job, functools.partial(bar.advance, task))
        shards = [
            Shard([job.method, job.batch, one], writing_arrays(functools.partial(write, span)))
            for span, one in zip(spans, hashes, strict=True)
        ]
        entries = cached_shards(_KIND, shards, announce)
    return EncoderOutputs(
        Ragged.of(entries, "outputs"),
        longest=max(entry.metadata["longest"] for entry in entries),
        cut=sum(entry.metadata["cut"] for entry in entries),
    )


def _pieces(numbers: range, size: int) -> list[range]:
    return [numbers[start : start + size] for start in range(0, len(numbers), size)]


def _hash(inputs: np.ndarray | list[str]) -> str:
    return digest(inputs) if isinstance(inputs, list) else hashlib.sha256(inputs.data).hexdigest()


def _progress_bar() -> rich.progress.Progress:
    is_shown = sys.stderr.isatty() and jax.process_index() == 0
    console = rich.console.Console(stderr=True)
    return rich.progress.Progress(console=console, transient=True, disable=not is_shown)


def _write(
    job: _Job, advance: Callable[[int], None], span: range, writer: ArrayWriter
) -> dict[str, Any]:
    longest = cut = 0
    for batch in _pieces(span, job.batch):
        encoded = job.encode(job.read(batch))
        for array in encoded.arrays:
            if not np.isfinite(array).all():
                raise DataError(
                    f"The encoder gives values that are not finite for some {job.noun}. Its "
                    "weights may be damaged: fetch or save it again."
                )
            writer.append("outputs", array.astype("<f4"))
            longest = max(longest, len(array))
        cut += encoded.cut
        advance(len(batch))
    return {"longest": longest, "cut": cut}
