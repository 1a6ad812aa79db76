"""`JSONLSource`: random access to the records of a JSONL file, and to the images they name."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxtrain.data.files.content import file_digest
from jaxtrain.data.files.encoding import announce_guess, choose_encoding
from jaxtrain.data.files.paths import find_files, format_suffix
from jaxtrain.data.files.versions import watch
from jaxtrain.data.images.pictures import find_image, read_image
from jaxtrain.data.loader.sources import (
    Subset,
    blame,
    group_by_field,
    require_dict,
    split_by_indices,
)
from jaxtrain.data.records.fields import as_object, it_has, plain_name
from jaxtrain.data.records.json_files import read_json, with_numbers
from jaxtrain.data.records.lines import BadRecord
from jaxtrain.errors import ConfigError, DataError, did_you_mean
from jaxtrain.storage.arrays import ArrayWriter, Ragged, writing_arrays
from jaxtrain.storage.cache import cached

_FIELDS = ("image", "prefix", "suffix")


class JSONLSource:
    """A task whose rows are the lines of a JSONL file. They are read from disk as they are used.

    In a row, `image` is the picture that the record names, as `uint8[height, width, 3]`. Other
    fields pass through. Every record is checked at the start, and copied into the cache. An image
    is checked when its row is read.

    Args:
        path: The file. It may be compressed.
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
        needed = [] if image_root is None else ["image"]
        unchanged = watch([self.path])
        key = [file_digest(self.path), format_suffix(self.path), encoding, needed]
        build = writing_arrays(lambda writer: _build(writer, self.path, encoding, needed))
        entry = cached("jsonl", key, build, unchanged)
        if entry.metadata["guessed"]:
            announce_guess(self.path, entry.metadata["codec"])
        self._records = Ragged.of([entry], "records")

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, index: int) -> Mapping[str, Any]:
        where, row = self._read(index)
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
        return self._read(index)[1]

    def split_by_field(self, field: str) -> dict[str, Subset]:
        """One task for each value of the records' `field`. Reads no image."""
        records = map(self._read, range(len(self)))
        return split_by_indices(self, group_by_field(records, field))

    def _read(self, index: int) -> tuple[str, dict[str, Any]]:
        place, record = json.loads(self._records[range(len(self))[index]].tobytes())
        return f"{self.path} {place}", record


def _build(writer: ArrayWriter, path: Path, encoding: str, needed: list[str]) -> dict[str, Any]:
    codec, guessed = choose_encoding(path, encoding)
    found = None
    for found in _records(path, codec, needed):
        text = json.dumps(found, ensure_ascii=False)
        writer.append("records", text.encode(errors="surrogatepass"))
    if found is None:
        raise DataError(f"{path} is empty: it holds no records.")
    return {"codec": codec, "guessed": guessed}


def _records(path: Path, codec: str, needed: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record after its place. Each of `_FIELDS` must be in all of them, or in none."""
    first = None
    for place, value in read_json(path, codec):
        try:
            record = _record(value)
        except BadRecord as problem:
            raise DataError(f"{path} {place} {problem}") from None
        first = first or (place, record)
        _, first_record = first
        expected = {*needed, *first_record, *record}
        for field in (field for field in _FIELDS if field in expected):
            for where, row in (first, (place, record)):
                if field not in row:
                    raise DataError(
                        f"{path} {where} has no {field!r} {it_has(row)}."
                        f"{did_you_mean(field, row)} Add it, or remove the line."
                    )
        yield place, record


def _record(value: Any) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for name, cell in as_object(value).items():
        if (field := str(plain_name(name))) not in _FIELDS:
            record[name] = with_numbers(cell)
        elif field in record:
            raise BadRecord(f"has two fields named {field!r}. Rename one.")
        elif isinstance(cell, str):  # A number too, such as the answer to "how many?".
            record[field] = cell
        else:
            raise BadRecord(f"has {cell!r:.60} as its {field!r}. Make it a string.")
    return record
