"""Checked records in the cache: a JSONL file, and the offset of each of its lines."""

import array
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from jaxtrain.data.files.content import open_bytes

_LINES = "records.jsonl"
_OFFSETS = "offsets.npy"
_JSON = json.JSONEncoder(ensure_ascii=False)


class RecordWriter:
    """Writes a `RecordStore` into `folder`. Use it in a `with` statement."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lines = (folder / _LINES).open("wb")
        self._offsets = array.array("q")

    def __len__(self) -> int:
        return len(self._offsets)

    def add(self, file: int, place: str, record: Any) -> bytes:
        """Stores the record at `place` ("line 3") of file number `file`, and returns its JSON."""
        content = _JSON.encode(record).encode(errors="surrogatepass")
        self._offsets.append(self._lines.tell())
        self._lines.write(b'[%d,"%s",%s]\n' % (file, place.encode(), content))
        return content

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._lines.close()
        np.save(self._folder / _OFFSETS, self._offsets)


class RecordStore:
    """The records that were written into `folder`, by number. They came from `files`."""

    def __init__(self, folder: Path, files: Sequence[Path]) -> None:
        self.files = files
        self._lines = folder / _LINES
        self._offsets = np.load(folder / _OFFSETS, "r")

    def __len__(self) -> int:
        return len(self._offsets)

    def read(self, numbers: Iterable[int]) -> Iterator[tuple[str, Any]]:
        """Yields where each record came from ("a.jsonl line 3"), and the record."""
        # A file opened for each call has no position for threads or workers to fight over.
        with open_bytes(self._lines) as lines:
            for number in numbers:
                lines.seek(self._offsets[number])
                file, place, record = json.loads(lines.readline())
                yield f"{self.files[file]} {place}", record
