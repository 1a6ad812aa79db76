"""Making a tokenizer from text: byte-level BPE, characters or bytes."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from jaxtrain.data.tokenizer.tokenizer import END_OF_TEXT, Tokenizer, byte_alphabet
from jaxtrain.errors import ConfigError
from jaxtrain.storage.cache import cached

logger = logging.getLogger(__name__)

# The trainer keeps every distinct word, and in Chinese nearly every clause is one. Its time also
# grows with the square of a word's length. So it gets a sample, in short stretches.
_SAMPLE_BYTES = 12 << 20
_STRETCH = re.compile(r"(?s).{1,256}\Z|.{0,255}\S(?=\s)|.{1,256}")
_MAX_VOCAB_SIZE = 1 << 20


class TrainingText(NamedTuple):
    """The text of one or more tasks that are read together.

    Attributes:
        fingerprint: A hash of the text.
        sizes: Each task's bytes.
        chunks: Yields the text in pieces, each after the number of its task.
    """

    fingerprint: str
    sizes: Sequence[float]
    chunks: Callable[[], Iterator[tuple[int, str]]]


def train_tokenizer(kind: str, texts: Sequence[TrainingText], vocab_size: int) -> Tokenizer:
    """A tokenizer for `texts`, trained now or found in the cache.

    Args:
        kind: "bpe", "char" or "byte".
        texts: BPE learns from an equal amount of each task.
        vocab_size: The most ids that BPE may have. The other kinds have no use for it.
    """
    if kind == "bpe":
        return _bpe_tokenizer(texts, vocab_size)
    if kind == "char":
        return _char_tokenizer(texts)
    if kind == "byte":
        return byte_tokenizer()
    raise ConfigError(f"tokenizer.kind is {kind!r}. Use bpe, char or byte.")


def byte_tokenizer() -> Tokenizer:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 is end-of-text."""
    backend = _without_merges(byte_alphabet())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return Tokenizer(backend.to_str())


def _char_tokenizer(texts: Sequence[TrainingText]) -> Tokenizer:
    """One id for each character of the texts, in code point order, then end-of-text."""

    def train() -> tokenizers.Tokenizer:
        characters: set[str] = set()
        for text in texts:
            for _, chunk in text.chunks():
                characters.update(chunk)
        backend = _without_merges(sorted(characters))
        backend.decoder = decoders.Fuse()
        return backend

    return _cached_tokenizer(["char", *(text.fingerprint for text in texts)], train)


def _bpe_tokenizer(texts: Sequence[TrainingText], vocab_size: int) -> Tokenizer:
    """Byte-level BPE with at most `vocab_size` ids, learned from an even sample of each task."""
    if not 257 <= vocab_size <= _MAX_VOCAB_SIZE:
        raise ConfigError(
            f"tokenizer.vocab_size is {vocab_size}, but BPE takes from 257 (the bytes and "
            f"end-of-text) to {_MAX_VOCAB_SIZE:,}."
        )

    def train() -> tokenizers.Tokenizer:
        logger.info("Training a BPE tokenizer of %d tokens", vocab_size)
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            min_frequency=2,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=byte_alphabet(),
            show_progress=False,
        )
        budget = _SAMPLE_BYTES // sum(len(text.sizes) for text in texts)
        sample = (stretch for text in texts for stretch in _sample(text, budget))
        backend.train_from_iterator(sample, trainer)
        return backend

    key = ["bpe", vocab_size, *(text.fingerprint for text in texts)]
    tokenizer = _cached_tokenizer(key, train)
    if tokenizer.vocab_size < vocab_size:
        logger.info(
            "The text gives %d of the %d tokens asked for", tokenizer.vocab_size, vocab_size
        )
    return tokenizer


def _without_merges(alphabet: Sequence[str]) -> tokenizers.Tokenizer:
    vocab = {token: id_ for id_, token in enumerate([*alphabet, END_OF_TEXT])}
    backend = tokenizers.Tokenizer(models.BPE(vocab, []))
    backend.add_special_tokens([END_OF_TEXT])
    return backend


def _sample(text: TrainingText, budget: int) -> Iterator[str]:
    """Evenly spaced chunks that hold about `budget` bytes of each task, cut into stretches."""
    credit = [0.0] * len(text.sizes)
    for task, chunk in text.chunks():
        if credit[task] >= 0:
            credit[task] -= len(chunk)
            for part in chunk.split(END_OF_TEXT):
                yield from _STRETCH.findall(part)
        credit[task] += len(chunk) * budget / text.sizes[task]


def _cached_tokenizer(key: list[Any], train: Callable[[], tokenizers.Tokenizer]) -> Tokenizer:
    def build(folder: Path) -> dict[str, Any]:
        (folder / "tokenizer.json").write_text(train().to_str(), encoding="utf-8")
        return {}

    return Tokenizer.from_file(cached("tokenizers", key, build).folder)
