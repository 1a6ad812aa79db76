"""A task made of running text: tokenized once into the cache, then cut into windows."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.cache import cached
from jaxtrain.data.files.arrays import ArrayFile
from jaxtrain.data.files.paths import name_files
from jaxtrain.data.records.readers import RECORD_SUFFIXES
from jaxtrain.data.records.shapes import is_usual_name
from jaxtrain.data.text.spec import Part, TaskSpec, require_one_window, windows
from jaxtrain.data.text.token_rows import token_dtype
from jaxtrain.data.tokenizer.corpus import (
    Corpus,
    announce_guesses,
    corpus_fingerprint,
    open_corpus,
    split_corpus,
)
from jaxtrain.data.tokenizer.pieces import encode_chunks
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError, DataError

logger = logging.getLogger(__name__)


class TextTask:
    """Text files, separated by end-of-text. Without `val_files`, their tail is held out."""

    natural_seq_len = None
    largest_id = None

    def __init__(
        self, spec: TaskSpec, files: Sequence[Path], val_files: Sequence[Path], val_fraction: float
    ) -> None:
        self._files = files
        corpus = open_corpus(files, spec.encoding)
        if val_files:
            self.texts = corpus, open_corpus(val_files, spec.encoding)
        else:
            self.texts = split_corpus(corpus, val_fraction)

    def prepare(
        self, tokenizer: Tokenizer | None, seq_len: int, seed: int
    ) -> tuple[Part, Part | None]:
        """The training part, and the validation part if there is one."""
        if tokenizer is None:
            raise ConfigError(f"{name_files(self._files)} is text, which needs a tokenizer.")
        train, val = self.texts
        announce_guesses([*train, *val])
        # Notepad adds .txt to a name, and Windows then hides it.
        if renamed := [f for f in self._files if Path(f.stem).suffix.lower() in RECORD_SUFFIXES]:
            logger.warning(
                "Reading %s as running text. For records, remove the last suffix from the name.",
                name_files(renamed),
            )
        if tokenizer.eot_id is None and len(self._files) > 1:
            logger.warning("The tokenizer has no end-of-text token, so nothing separates the files")
        return (
            _tokenize(train, tokenizer, seq_len),
            _tokenize(val, tokenizer, seq_len) if val else None,
        )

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


def _tokenize(corpus: Corpus, tokenizer: Tokenizer, seq_len: int) -> Part:
    dtype, fingerprint = token_dtype(tokenizer.vocab_size), corpus_fingerprint(corpus)

    def build(folder: Path) -> dict[str, Any]:
        logger.info("Tokenizing %s characters", f"{sum(d.stop - d.start for d in corpus):,}")
        with (folder / "tokens.bin").open("wb") as out:
            for number, document in enumerate(corpus):
                if number and tokenizer.eot_id is not None:
                    out.write(np.array([tokenizer.eot_id], dtype).tobytes())
                try:
                    for ids in encode_chunks(tokenizer, document.chunks()):
                        out.write(np.array(ids, dtype).tobytes())
                except DataError as error:
                    raise DataError(f"cannot tokenize {document.path}. {error}") from error
            size = out.tell() // np.dtype(dtype).itemsize
        start = next(corpus[0].chunks(), "") if corpus and not corpus[0].start else ""
        return {"size": size, "starts_like": _record_suffix(start)}

    entry = cached("tokens", ["text", fingerprint, tokenizer.fingerprint], build)
    if suffix := entry.metadata.get("starts_like"):
        logger.warning(
            "Reading %s as running text, though it starts like records. For those, rename it to "
            "end in %s.",
            corpus[0].path,
            suffix,
        )
    tokens = ArrayFile(entry.folder / "tokens.bin", dtype, (entry.metadata["size"],))
    return windows(tokens, 0, tokens.shape[0], seq_len, fingerprint)
