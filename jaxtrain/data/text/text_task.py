"""A task made of running text: tokenized once into the cache, then cut into windows."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.files.paths import name_files
from jaxtrain.data.preparation.spec import (
    Part,
    Parts,
    Rows,
    Sizes,
    TaskSpec,
    require_one_window,
    windows,
)
from jaxtrain.data.records.readers import RECORD_SUFFIXES
from jaxtrain.data.records.shapes import is_usual_name
from jaxtrain.data.text.token_rows import token_dtype
from jaxtrain.data.tokenizer.corpus import (
    Corpus,
    announce_guesses,
    corpus_fingerprint,
    open_corpus,
    split_corpus,
    training_text,
)
from jaxtrain.data.tokenizer.pieces import encode_chunks
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.data.tokenizer.vocabulary import TrainingText
from jaxtrain.errors import ConfigError, DataError
from jaxtrain.storage.arrays import Array, ArrayWriter, writing_arrays
from jaxtrain.storage.shards import (
    Shard,
    cached_shards,
    describe_need,
    in_groups,
    thread_count,
    until_abandoned,
)

logger = logging.getLogger(__name__)

_SAMPLES, _SAMPLE_CHARS = 16, 1 << 14


class TextTask:
    """Text files, separated by end-of-text. Without `val_files`, their tail is held out.

    With `with_start`, a tokenizer's start token goes before each file and each window.
    """

    largest_id = None

    def __init__(
        self,
        spec: TaskSpec,
        files: Sequence[Path],
        val_files: Sequence[Path],
        val_fraction: float,
        *,
        with_start: bool = True,
    ) -> None:
        self._name, self._files, self._with_start = spec.name, files, with_start
        corpus = open_corpus(files, spec.encoding)
        if val_files:
            self._corpora = corpus, open_corpus(val_files, spec.encoding)
        else:
            self._corpora = split_corpus(corpus, val_fraction)

    def texts(self, with_held_out: bool) -> list[TrainingText]:
        """What a tokenizer learns from."""
        return [training_text(corpus) for corpus in self._corpora[: 1 + with_held_out]]

    def sizes(self, tokenizer: Tokenizer | None) -> Sizes:
        """Running text fits rows of any length."""
        return Sizes()

    def prepare(self, tokenizer: Tokenizer | None, rows: Rows) -> dict[str, Parts]:
        """The task's parts, by its name."""
        seq_len = rows.seq_len
        if tokenizer is None:
            raise ConfigError(f"{name_files(self._files)} is text, which needs a tokenizer.")
        train, val = self._corpora
        announce_guesses([*train, *val])
        # Notepad adds .txt to a name, and Windows then hides it.
        if renamed := [f for f in self._files if Path(f.stem).suffix.lower() in RECORD_SUFFIXES]:
            logger.warning(
                "Reading %s as running text. For records, remove the last suffix from the name.",
                name_files(renamed),
            )
        if tokenizer.eot_id is None and len(self._files) > 1:
            logger.warning("The tokenizer has no end-of-text token, so nothing separates the files")
        opening = tokenizer.encode(tokenizer.prefix)[:1] if self._with_start else []
        tokenize = partial(_tokenize, tokenizer=tokenizer, seq_len=seq_len, opening=opening)
        return {self._name: Parts(tokenize(train), tokenize(val) if val else None)}

    def check_trainable(self, train: Part) -> None:
        """Raises a DataError if the training part is too small to train on."""
        require_one_window(train, self._files)


def _record_suffix(start: str) -> str | None:
    """The format that a text's first line belongs to, as when Excel saves "Unicode Text"."""
    line = start[:1000].partition("\n")[0]
    if line.startswith('{"'):
        return ".jsonl"
    for delimiter, suffix in (("\t", ".tsv"), (",", ".csv"), (";", ".csv")):
        if sum(is_usual_name(cell.strip('"')) for cell in line.split(delimiter)) > 1:
            return suffix
    return None


def _tokenize(corpus: Corpus, tokenizer: Tokenizer, seq_len: int, opening: list[int]) -> Part:
    """Each document follows an end-of-text token and the `opening`, a start token or nothing.

    The very first end-of-text token is skipped, unless it is the start token too.
    """
    dtype = np.dtype(token_dtype(tokenizer.vocab_size))
    marks = dict.fromkeys(id_ for id_ in [tokenizer.eot_id, *opening] if id_ is not None)
    separator = np.array(list(marks), dtype)
    groups = in_groups(corpus, lambda document: (document.sha256, document.stop - document.start))
    threads = min(thread_count(), len(groups))

    def build(documents: Corpus, writer: ArrayWriter) -> dict[str, Any]:
        for document in documents:
            writer.extend("ids", separator)
            try:
                for ids in encode_chunks(tokenizer, until_abandoned(document.chunks()), threads):
                    writer.extend("ids", np.array(ids, dtype))
            except DataError as error:
                raise DataError(f"cannot tokenize {document.path}. {error}") from error
        start = "" if documents[0].start else next(documents[0].chunks(), "")
        return {"starts_like": _record_suffix(start)}

    def announce(missing: list[int]) -> None:
        documents = [document for number in missing for document in groups[number]]
        need = describe_need(dtype.itemsize * _estimated_tokens(documents, tokenizer))
        characters = sum(document.stop - document.start for document in documents)
        logger.info("Tokenizing %s characters, for %s", f"{characters:,}", need)

    keys = (
        ["text", corpus_fingerprint(group), tokenizer.fingerprint, *opening] for group in groups
    )
    shards = [
        Shard(key, writing_arrays(partial(build, group)))
        for key, group in zip(keys, groups, strict=True)
    ]
    entries = cached_shards("text-tokens", shards, announce, threads)
    if suffix := entries and entries[0].metadata["starts_like"]:
        logger.warning(
            "Reading %s as running text, though it starts like records. For those, rename it to "
            "end in %s.",
            corpus[0].path,
            suffix,
        )
    tokens = Array.of(entries, "ids")
    start = min(len(separator) - len(opening), len(tokens))
    part = windows(tokens, start, len(tokens), seq_len, corpus_fingerprint(corpus))
    if not opening:
        return part
    rows = replace(part.rows, start_id=opening[0], scores_start=opening[0] == tokenizer.eot_id)
    return replace(
        part, rows=rows, targets=part.targets - (len(marks) - 1) * max(len(corpus) - 1, 0)
    )


def _estimated_tokens(documents: Corpus, tokenizer: Tokenizer) -> float:
    """From the opening text of the documents that lie at even steps through all the bytes."""
    ends = np.cumsum([(one.stop - one.start) * one.bytes_per_char for one in documents])
    chosen = np.searchsorted(ends, (np.arange(_SAMPLES) + 0.5) * ends[-1] / _SAMPLES)
    rates = {}
    for number in set(chosen.tolist()):
        text = next(documents[number].chunks())[:_SAMPLE_CHARS]
        try:
            rates[number] = len(tokenizer.encode(text)) / len(text.encode())
        except DataError:  # Tokenizing will say so, with the file's name.
            rates[number] = 1.0
    return float(ends[-1] * np.mean([rates[number] for number in chosen.tolist()]))
