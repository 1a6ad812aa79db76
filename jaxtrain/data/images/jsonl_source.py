"""`JSONLSource`: random access to the records of a JSONL file, and to the images they name."""

import array
import codecs
import gzip
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.cache import cached
from jaxtrain.data.files.encoding import choose_encoding
from jaxtrain.data.files.paths import file_digest, find_files, open_bytes
from jaxtrain.data.files.text import announce_guess, read_text
from jaxtrain.data.images.pictures import find_image, read_image
from jaxtrain.data.loading.sources import Subset, blame, require_dict, split_by_indices
from jaxtrain.errors import ConfigError, DataError, did_you_mean

MAX_RECORD_BYTES = 16 << 20
MAX_NESTING = 100
_FIELDS = ("image", "prefix", "suffix")


class JSONLSource:
    """A task whose rows are the lines of a JSONL file. Only their offsets are kept in memory.

    In a row, `image` is the picture that the record names, as `uint8[height, width, 3]`. Other
    fields pass through. Every record is checked at the start; an image, when its row is read.

    Args:
        path: The file. It may be gzipped.
        image_root: The folder that image names are relative to, and cannot leave. By default,
            the folder of `path`.
        transform: Makes the row that is returned from that dict, say by resizing and tokenizing.
        encoding: "auto", or a codec's name.

    Raises:
        DataError: Names the file and the line of a record or an image that cannot be used.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        image_root: str | os.PathLike[str] | None = None,
        transform: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
        *,
        encoding: str = "auto",
    ) -> None:
        self.path = Path(path).expanduser().absolute()
        if find_files(os.fspath(self.path)) != [self.path]:
            raise DataError(f"{path} is a folder or a glob. Make a JSONLSource of each file.")
        root = self.path.parent if image_root is None else Path(image_root)
        self.image_root = root.expanduser().absolute()
        if not self.image_root.is_dir():
            raise ConfigError(f"image_root is {self.image_root}, which is not a folder.")
        if not (transform is None or callable(transform)):
            raise ConfigError(f"transform is {transform!r:.60}. Give a function of one record.")
        self.transform = transform
        self._file = _seekable(self.path, encoding)
        self._stamp = _stamp(self._file.stat())
        self._offsets, self._lines = array.array("q"), array.array("q")
        for line, offset, record in self._scan():
            if not self._lines:
                first = line, record
            for field in _FIELDS:
                if field in record or field in first[1] or (field == "image" and image_root):
                    self._require(first[1], field, first[0])
                    self._require(record, field, line)
            self._offsets.append(offset)
            self._lines.append(line)
        if not self._lines:
            raise DataError(f"{self.path} is empty: it holds no records.")

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: int) -> Mapping[str, Any]:
        row, where = self.record(index), self._where(self._lines[index])
        if "image" in row:
            with blame(where):
                row["image"] = read_image(find_image(self.image_root, row["image"]))
        if self.transform is None:
            return row
        with blame(f"{where}: the transform failed"):
            made = self.transform(row)
        return require_dict(made, f"{where}: the transform's result")

    def __repr__(self) -> str:
        # Grain compares this text when it restores a DataLoader's state.
        return f"JSONLSource({str(self.path)!r})"

    def record(self, index: int) -> dict[str, Any]:
        """A record as the file has it: its image is not read, nor is it transformed."""
        offset = self._offsets[index]
        # A file opened for each read has no position for threads or workers to fight over.
        with open_bytes(self._file) as file:
            if _stamp(os.fstat(file.fileno())) != self._stamp:
                raise DataError(f"{self.path} changed while it was in use. Start again.")
            file.seek(offset)
            return _parse(file.readline(), self._where(self._lines[index]))

    def split_by_field(self, field: str) -> dict[str, Subset]:
        """One task for each value of the records' `field`. Reads no image."""
        groups: dict[str, array.array[int]] = {}
        for index, (line, _, record) in enumerate(self._scan()):
            self._require(record, field, line)
            if not isinstance(record[field], str | int):
                raise DataError(
                    f"{self._where(line)} has {record[field]!r:.60} as its {field!r}. "
                    "Name each task by a string or a whole number."
                )
            groups.setdefault(str(record[field]), array.array("q")).append(index)
        return split_by_indices(self, {name: np.asarray(rows) for name, rows in groups.items()})

    def _scan(self) -> Iterator[tuple[int, int, dict[str, Any]]]:
        """Yields each record after its line number and its offset."""
        line = offset = 0
        with open_bytes(self._file) as file:
            while data := file.readline(MAX_RECORD_BYTES + 1):
                line += 1
                if len(data) > MAX_RECORD_BYTES:
                    raise DataError(
                        f"{self._where(line)} is over {MAX_RECORD_BYTES >> 20} MB long. Put one "
                        "record on each line, and images in files of their own."
                    )
                if _bare(data):
                    yield line, offset, _parse(data, self._where(line))
                offset += len(data)

    def _require(self, record: dict[str, Any], field: str, line: int) -> None:
        if field not in record:
            raise DataError(
                f"{self._where(line)} has no {field!r} (it has: {list(record)!r:.200})."
                f"{did_you_mean(field, record)} Add it, or remove the line."
            )

    def _where(self, line: int) -> str:
        return f"{self.path} line {line}"


def _seekable(path: Path, encoding: str) -> Path:
    """`path` if it is plain UTF-8 with line feeds, else a cached copy that is."""
    codec, guessed = choose_encoding(path, encoding)
    if guessed:
        announce_guess(path, codec)
    with open_bytes(path) as file:
        is_packed = isinstance(file, gzip.GzipFile)
        head = file.readline(MAX_RECORD_BYTES)
    if codec == "utf-8" and not is_packed and b"\r" not in head.rstrip():
        return path

    def copy(folder: Path) -> dict[str, Any]:
        with (folder / "records.jsonl").open("w", encoding="utf-8", newline="") as out:
            out.writelines(read_text(path, codec))
        return {}

    return cached("jsonl", [file_digest(path), codec], copy).folder / "records.jsonl"


def _stamp(stat: os.stat_result) -> tuple[int, int]:
    return stat.st_size, stat.st_mtime_ns


def _bare(data: bytes) -> bytes:
    # Files joined end to end keep their byte order marks, and on Windows gain an end mark.
    return data.removeprefix(codecs.BOM_UTF8).rstrip(b" \t\r\n\f\x1a")


def _parse(data: bytes, where: str) -> dict[str, Any]:
    too_deep = f"{where} is nested over {MAX_NESTING} levels deep. Flatten it."
    try:
        record = _DECODER.decode(_bare(data).decode())
    except UnicodeDecodeError as error:
        raise DataError(f"{where} is not valid UTF-8. Repair it, or set `encoding`.") from error
    except RecursionError:
        raise DataError(too_deep) from None
    except json.JSONDecodeError as error:
        hint = " In an image name, write / or \\\\ for \\." if "escape" in error.msg else ""
        raise DataError(
            f"{where} is not valid JSON ({error.msg}: column {error.colno}). "
            f"Each line must be one whole object.{hint}"
        ) from error
    except ValueError as error:
        raise DataError(f"{where} cannot be read: {error}") from error
    if not isinstance(record, dict):
        raise DataError(f"{where} is a {type(record).__name__}. Put one JSON object on each line.")
    if data.count(b"[") + data.count(b"{") > MAX_NESTING and _depth(record) > MAX_NESTING:
        raise DataError(too_deep)
    for field in _FIELDS:
        value = record.get(field, "")
        if type(value) is int:  # Such as the answer to "how many?".
            record[field] = str(value)
        elif not isinstance(value, str):
            raise DataError(f"{where} has {value!r:.60} as its {field!r}. Make it a string.")
    return record


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"it has the key {key!r:.60} twice. Remove one.")
        fields[key] = value
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_unique)


def _depth(record: dict[str, Any]) -> int:
    depth, level = 0, list[Any]([record])
    while level:
        values = (item.values() if isinstance(item, dict) else item for item in level)
        level = [value for group in values for value in group if isinstance(value, dict | list)]
        depth += 1
    return depth
