"""Streams the rows of a JSONL, JSON, CSV, TSV or Parquet file."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxtrain.data.files.paths import format_suffix, open_bytes
from jaxtrain.data.files.text import read_text
from jaxtrain.data.records.lines import MAX_RECORD_CHARS, BadRecord, Row, read_lines, too_long
from jaxtrain.data.records.shapes import Layout
from jaxtrain.data.records.tables import read_table
from jaxtrain.errors import DataError

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

# Numbers stay as they were spelled, since they are to be text: 1.50 is not 1.5.
_JSON = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False
)
_SPACE = re.compile(r"[\s\ufeff]*")
# A list of objects, or an object that is spread over lines.
_NOT_BY_LINE = re.compile(r"\s*(\[\s*\{|\{[ \t]*\n)")
_PARQUET_ROWS = 256


def read_rows(path: Path, encoding: str, layout: Layout, advice: str = "") -> Iterator[Row]:
    """Yields each row. Raises a DataError for damage that hides where the next row starts.

    `advice` says how to repair a table whose header does not fit `layout`.
    """
    suffix = format_suffix(path)
    if suffix == ".parquet":
        return _read_parquet(path)
    if suffix in (".csv", ".tsv"):
        return read_table(path, encoding, layout, advice)
    head = next(read_text(path, encoding), "")
    if _NOT_BY_LINE.match(head) or (suffix == ".json" and not _is_whole_line(head)):
        return _read_json(path, encoding)
    return _read_json_lines(path, encoding)


def _is_whole_line(head: str) -> bool:
    """Whether a .json file starts as JSONL does."""
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(_JSON.decode(head.lstrip().partition("\n")[0]), dict)
    return False


def _invalid(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[max(error.pos - 20, 0) : error.pos + 20].strip()
        return f"is not valid JSON ({error.msg}, near {near!r}). Repair it."
    return "is nested too deeply to be a record. Flatten it."


def _read_json_lines(path: Path, encoding: str) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        # Files that were joined have byte order marks in the middle.
        if text := line.strip().lstrip("\ufeff"):
            try:
                value = _JSON.decode(text)
            except (ValueError, RecursionError) as error:
                value = BadRecord(_invalid(error))
            yield Row(f"line {number}", value)


class _Cursor:
    """A place in a JSON file, of which only a window is in memory."""

    def __init__(self, path: Path, encoding: str) -> None:
        self._path, self._chunks = path, read_text(path, encoding)
        self._text, self._at, self.line = "", 0, 1

    def peek(self) -> str:
        """The next character that is no space; "" at the end."""
        while True:
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def take(self, mark: str) -> bool:
        """Steps over `mark`, if it is next."""
        found = self.peek() == mark
        self._at += found
        return found

    def value(self) -> Any:
        """The value that starts here."""
        while True:
            try:
                value, end = _JSON.raw_decode(self._text, self._at)
                self._move(end)
                return value
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if is_cut and len(self._text) - self._at > MAX_RECORD_CHARS:
                    raise too_long(self._path, self.line) from None
                if not (is_cut and self._extend()):
                    self._move(error.pos)
                    raise self.error(_invalid(error)) from None
            except RecursionError as error:
                raise self.error(_invalid(error)) from None

    def error(self, problem: str) -> DataError:
        """The error for `problem` at this place."""
        return DataError(f"{self._path} line {self.line} {problem}")

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _extend(self) -> bool:
        """Doubles the unread text, so that parsing a long record again and again stays linear."""
        parts, wanted = [self._text[self._at :]], len(self._text) - self._at
        for chunk in self._chunks:
            parts.append(chunk)
            if (wanted := wanted - len(chunk)) < 0:
                break
        if parts[1:]:
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1


def _read_json(path: Path, encoding: str) -> Iterator[Row]:
    """A list of records, or records one after another."""
    cursor, count = _Cursor(path, encoding), 0
    is_list = cursor.take("[")
    while cursor.peek() not in ("", "]"):
        count += 1
        yield Row(f"line {cursor.line} (record {count})", cursor.value())
        if not cursor.take(",") and is_list:
            break
    if is_list and not cursor.take("]"):
        raise cursor.error("lacks a comma or the closing ]. Is the file cut short?")
    if cursor.peek():
        raise cursor.error("goes on after the records' end. Keep one list, or save it as JSONL.")


def _read_parquet(path: Path) -> Iterator[Row]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise DataError(f"{path} needs pyarrow. Run: pip install 'jaxtrain[parquet]'") from None
    with open_bytes(path) as file:
        try:
            reader = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20)
            batches = reader.iter_batches(_PARQUET_ROWS, use_threads=False)
            for number, row in enumerate((r for batch in batches for r in batch.to_pylist()), 1):
                yield Row(f"row {number}", row)
        except (pyarrow.ArrowException, ValueError, OverflowError) as error:
            raise DataError(f"{path} is not a whole Parquet file ({error}).") from error
