"""JSON records: one on each line, in a list, or one after another."""

import collections
import contextlib
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxtrain.data.files.paths import format_suffix
from jaxtrain.data.files.text import read_text
from jaxtrain.data.records.lines import BadRecord, Row, check_length, read_lines
from jaxtrain.errors import DataError

MAX_NESTING = 100
MAX_DOCUMENT_CHARS = 1 << 27
"""Of a .json file that is one object, with its records nested inside."""

_TOO_DEEP = f"is nested over {MAX_NESTING} levels deep. Flatten it."
_SPACE = re.compile(r"[\s\ufeff\x1a]*")
# A list of objects, or an object that is spread over lines.
_NOT_BY_LINE = re.compile(r"\s*(\[\s*\{|\{[ \t]*\n)")
_LIST_IN_LINE = re.compile(r"\s*\[[ \t]*\{[ \t]*\"")


class Number(str):
    """A number as the file spells it, since most are to be text: 1.50 is not 1.5."""

    __slots__ = ()


class _Repeats(dict[str, Any]):
    """An object that has `key` twice."""

    key: str


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) == len(pairs):
        return fields
    repeats = _Repeats(fields)
    counts = collections.Counter(key for key, _ in pairs)
    repeats.key = next(key for key, count in counts.items() if count > 1)
    return repeats


_JSON = json.JSONDecoder(
    object_pairs_hook=_object,
    parse_int=Number,
    parse_float=Number,
    parse_constant=lambda name: math.nan if name == "NaN" else Number(name),
    strict=False,
)


def read_json(path: Path, encoding: str) -> Iterator[Row]:
    """Yields each record, whichever way the file lays them out and whatever its suffix."""
    head = next(read_text(path, encoding), "")
    if format_suffix(path) != ".json" and _LIST_IN_LINE.match(head):
        cursor = _Cursor(path, encoding)
        if (
            cursor.take("[") and cursor.peek() and _is_turn(cursor.value())
        ):  # Then each line is a chat.
            return _read_by_line(path, encoding)
    if _NOT_BY_LINE.match(head) or (format_suffix(path) == ".json" and not _is_whole_line(head)):
        return _read_values(path, encoding)
    return _read_by_line(path, encoding)


def parse(text: str) -> Any:
    """The value that `text` spells, or a `BadRecord`."""
    try:
        return _checked(_JSON.decode(text))
    except json.JSONDecodeError as error:
        return BadRecord(_invalid(error))
    except RecursionError:
        return BadRecord(_TOO_DEEP)


def decoded(value: Any) -> Any:
    """The list or object that `value` spells, if it is such text, and otherwise `value`."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        value = parse(value)
        if isinstance(value, BadRecord):
            raise BadRecord(f"has a value that {value}")
    return value


def with_numbers(value: Any) -> Any:
    """`value` with each `Number` in it as an int or a float."""
    if isinstance(value, dict):
        return {name: with_numbers(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [with_numbers(inner) for inner in value]
    if not isinstance(value, Number):
        return value
    try:
        return int(value) if value.lstrip("-").isdigit() else float(value)
    except ValueError:
        raise BadRecord(f"has a number of {len(value):,} digits. Make it a string.") from None


def _checked(value: Any) -> Any:
    """`value`, or a `BadRecord` if it is nested too deeply or has a key twice."""
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        inner = []
        for item in level:
            if isinstance(item, _Repeats):
                return BadRecord(f"has the key {item.key!r:.60} twice. Remove one.")
            parts = item.values() if isinstance(item, dict) else item
            inner += [part for part in parts if isinstance(part, (dict, list))]
        if not (level := inner):
            return value
    return BadRecord(_TOO_DEEP)


def _invalid(error: json.JSONDecodeError) -> str:
    near = error.doc[max(error.pos - 20, 0) : error.pos + 20].strip()
    advice = "For \\, write / or \\\\." if "escape" in error.msg else "Repair it."
    return f"is not valid JSON ({error.msg}, near {near!r}). {advice}"


def _is_whole_line(head: str) -> bool:
    """Whether a .json file starts as JSONL does."""
    with contextlib.suppress(ValueError, RecursionError):
        return isinstance(_JSON.decode(head.lstrip().partition("\n")[0]), dict)
    return False


def _is_turn(value: Any) -> bool:
    keys = value.keys() if isinstance(value, dict) else set()
    return keys >= {"role", "content"} or keys >= {"from", "value"}


def _read_by_line(path: Path, encoding: str) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path, encoding), 1):
        if text := line.strip():
            yield Row(f"line {number}", parse(text))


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
        if self.peek() != mark:
            return False
        self._at += 1
        return True

    def value(self, limit: int | None = None) -> Any:
        """The value that starts here."""
        while True:
            try:
                value, end = _JSON.raw_decode(self._text, self._at)
                check_length(end - self._at, self._path, self.line, limit)
                self._move(end)
                return _checked(value)
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if is_cut:
                    check_length(len(self._text) - self._at, self._path, self.line, limit)
                if not (is_cut and self._extend()):
                    self._move(error.pos)
                    raise self.error(_invalid(error)) from None
            except RecursionError:
                raise self.error(_TOO_DEEP) from None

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
        if len(parts) > 1:
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1


def _read_values(path: Path, encoding: str) -> Iterator[Row]:
    """A list of records, or records one after another."""
    cursor, count = _Cursor(path, encoding), 0
    is_list = cursor.take("[")
    while cursor.peek() not in ("", "]"):
        count += 1
        limit = None if is_list or count > 1 else MAX_DOCUMENT_CHARS
        yield Row(f"line {cursor.line} (record {count})", cursor.value(limit))
        if not cursor.take(",") and is_list:
            break
    if is_list and not cursor.take("]"):
        raise cursor.error("lacks a comma or the closing ]. Is the file cut short?")
    if cursor.peek():
        raise cursor.error("goes on after the records' end. Keep one list, or save it as JSONL.")
