"""A task's text files as one sequence of characters, which can be split and streamed."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jaxtrain.data.files.content import file_digest
from jaxtrain.data.files.encoding import announce_guess, choose_encoding
from jaxtrain.data.files.text import decode_text
from jaxtrain.data.files.versions import check_version, version_of
from jaxtrain.data.tokenizer.vocabulary import TrainingText
from jaxtrain.errors import DataError
from jaxtrain.storage.cache import digest
from jaxtrain.storage.shards import Shard, cached_shards, in_groups


@dataclass(frozen=True)
class Document:
    """Characters `start` to `stop` of a file whose clean text has the hash `sha256`.

    That is so while the file is at `version`.
    """

    path: Path
    codec: str
    guessed: bool
    sha256: str
    bytes_per_char: float
    start: int
    stop: int
    version: str | None

    def chunks(self) -> Iterator[str]:
        """Yields the text."""
        position = 0
        for chunk in decode_text(self.path, self.codec):
            check_version(self.path, self.version)
            if part := chunk[max(self.start - position, 0) : self.stop - position]:
                yield part
            position += len(chunk)
            if position >= self.stop:
                return
        raise DataError(f"{self.path} changed while it was being read. Run the command again.")


Corpus = Sequence[Document]


def open_corpus(files: Sequence[Path], encoding: str) -> Corpus:
    """Checks and measures text files. Files seen before are not decoded again."""

    def shard(group: list[tuple[Path, str]]) -> Shard:
        paths, hashes = zip(*group, strict=True)

        def check() -> None:
            for path in paths:
                check_version(path, versions[path])

        return Shard(
            [encoding, *hashes], lambda _: {"files": [_scan(p, encoding) for p in paths]}, check
        )

    versions = {file: version_of(file) for file in files}
    hashed = [(file, file_digest(file)) for file in files]
    groups = in_groups(hashed, lambda one: (one[1], one[0].stat().st_size))
    entries = cached_shards("scans", list(map(shard, groups)))
    scans = [found for entry in entries for found in entry.metadata["files"]]
    return [
        Document(file, **found, version=versions[file])
        for file, found in zip(files, scans, strict=True)
    ]


def announce_guesses(corpus: Corpus) -> None:
    """Names each guessed encoding once, with the first file that has it."""
    first = {document.codec: document.path for document in reversed(corpus) if document.guessed}
    for codec, path in first.items():
        announce_guess(path, codec)


def split_corpus(corpus: Corpus, val_fraction: float) -> tuple[Corpus, Corpus]:
    """The head that is trained on, and the last `val_fraction` of the characters."""
    left = int((1 - val_fraction) * sum(document.stop - document.start for document in corpus))
    head, tail = [], []
    for document in corpus:
        cut = min(document.start + left, document.stop)
        left -= cut - document.start
        if cut > document.start:
            head.append(replace(document, stop=cut))
        if cut < document.stop:
            tail.append(replace(document, start=cut))
    return head, tail


def corpus_fingerprint(corpus: Corpus) -> str:
    """A hash of the text, whatever the files' names, encodings and line ends."""
    return digest([[document.sha256, document.start, document.stop] for document in corpus])


def training_text(corpus: Corpus) -> TrainingText:
    """The corpus as one task's text, for a tokenizer to learn from."""
    size = sum((document.stop - document.start) * document.bytes_per_char for document in corpus)
    return TrainingText(
        corpus_fingerprint(corpus),
        [size],
        lambda: ((0, chunk) for document in corpus for chunk in document.chunks()),
    )


def _scan(path: Path, encoding: str) -> dict[str, Any]:
    codec, guessed = choose_encoding(path, encoding)
    sha256, chars, size, blank = hashlib.sha256(), 0, 0, True
    for chunk in decode_text(path, codec):
        data = chunk.encode()
        sha256.update(data)
        chars, size, blank = chars + len(chunk), size + len(data), blank and chunk.isspace()
    if blank:
        raise DataError(f"{path} is empty: it holds no text. Fill it or leave it out.")
    return {
        "codec": codec,
        "guessed": guessed,
        "sha256": sha256.hexdigest(),
        "bytes_per_char": size / chars,
        "start": 0,
        "stop": chars,
    }
