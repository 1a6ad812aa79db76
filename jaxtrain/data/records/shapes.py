"""Recognises a row's fields as a text, a prompt and its completion, or a chat."""

import datetime
import json
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxtrain.data.lm.record_text import Record
from jaxtrain.data.records.lines import BadRecord
from jaxtrain.errors import ConfigError

Column = str | int
Shape = Mapping[str, Sequence[Column]]
"""The columns that make up each part of a record."""

FIELDS_ADVICE = "Set `fields`, such as {prompt: question, completion: answer} or {text: body}."

# The first that fits wins: Alpaca files often have a `text` as well.
_SHAPES: list[Shape] = [
    {"messages": ["messages"], "system": ["system"]},
    {"messages": ["conversations"], "system": ["system"]},
    {"prompt": ["prompt"], "completion": ["completion"]},
    {"prompt": ["instruction"], "input": ["input"], "completion": ["output"]},
    {"prompt": ["prefix"], "completion": ["suffix"]},
    {"prompt": ["question"], "completion": ["answer"]},
    {"text": ["text"]},
]
_OPTIONAL = ("input", "system")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_USUAL_NAMES = {name for shape in _SHAPES for names in shape.values() for name in names}
_USUAL_NAMES |= {"id", "task", "label", "category", "source", "target", "response"}
_SURROGATE = re.compile("[\ud800-\udfff]")


class HasImage(BadRecord):
    """A record that means nothing without its picture. It is never just skipped."""

    def __init__(self) -> None:
        super().__init__(
            "has an image, which a language model cannot see. Set `ignore_image: true` to train "
            "on the text alone, or use a recipe of your own."
        )


def plain_name(name: Any) -> Column:
    """A field's name without its case and stray spaces."""
    return name if isinstance(name, int) else " ".join(name.strip("\ufeff").split()).casefold()


def is_usual_name(cell: str) -> bool:
    """Whether a cell looks like part of a header."""
    return plain_name(cell) in _USUAL_NAMES


@dataclass(frozen=True)
class Layout:
    """How to read rows: by one of `shapes`, and with the task's name in `task_field`."""

    shapes: Sequence[Shape]
    task_field: Column | None
    ignore_image: bool
    by_number: bool

    @classmethod
    def create(
        cls,
        fields: Mapping[str, Any] | None = None,
        task_field: Column | None = None,
        ignore_image: bool = False,
    ) -> "Layout":
        """`fields` gives each part's column or list of columns. Without it, shapes are detected."""
        shape = {
            part: [plain_name(name) for name in (given if isinstance(given, list) else [given])]
            for part, given in (fields or {}).items()
            if given not in (None, [])
        }
        if shape and set(shape) not in ({"text"}, {"messages"}, {"prompt", "completion"}):
            raise ConfigError(
                f"fields has {' and '.join(shape)}. Give text, messages, or prompt and completion."
            )
        task = None if task_field is None else plain_name(task_field)
        columns = _needed(shape) or ["a name"]
        kinds = {isinstance(column, int) for column in [*columns, task] if column is not None}
        if len(kinds) > 1:
            raise ConfigError("fields and task_field mix names and column numbers. Use one kind.")
        return cls([shape] if shape else _SHAPES, task, ignore_image, True in kinds)

    def fits(self, names: Iterable[Column]) -> bool:
        """Whether rows with these fields can be read."""
        return self._match(set(map(plain_name, names))) is not None

    def used(self, names: Sequence[str]) -> list[str]:
        """Those of a row's fields that are read."""
        shape = self._match(set(map(plain_name, names))) or {}
        read = {self.task_field, *(column for columns in shape.values() for column in columns)}
        return [name for name in names if plain_name(name) in read]

    def describe(self) -> str:
        """The fields that a row needs, for a message."""
        return " or ".join("+".join(map(str, _needed(shape))) for shape in self.shapes)

    def read(self, value: Any) -> tuple[str, Record] | None:
        """A row's task ("" without `task_field`) and record; None if all its fields are empty.

        Raises:
            BadRecord: The row has no known shape, or a part of it is no text.
        """
        if isinstance(value, BadRecord):
            raise value
        row = _fields(dict(enumerate(value)) if self.by_number and type(value) is list else value)
        if value and all(isinstance(cell, str) and not cell.strip() for cell in row.values()):
            return None
        if not self.ignore_image and (row.get("image") or row.get("images")):
            raise HasImage
        shape = self._match(set(row))
        if shape is None:
            raise BadRecord(self._missing(row))
        task = "" if self.task_field is None else _text(row, [self.task_field]).strip()
        if self.task_field is not None and not task:
            raise BadRecord(f"has no {self.task_field!r} to name its task {_has(row)}.")
        if "messages" in shape:
            return task, Record("chat", self._turns(row, shape))
        columns = shape.get("text") or shape["completion"]
        if not (scored := _text(row, columns)).strip():
            raise BadRecord(f"has an empty {columns[0]!r}, so nothing to learn. Fill or remove it.")
        if "text" in shape:
            return task, Record("text", scored)
        prompt = _text(row, [*shape["prompt"], *shape.get("input", ())])
        return task, Record("completion", (prompt, scored))

    def _match(self, names: set[Column]) -> Shape | None:
        # Half of a pair beside a `text` is a mistake, not a text.
        has_half = any(names.intersection(_needed(shape)) for shape in self.shapes[:-1])
        for shape in self.shapes:
            if names.issuperset(_needed(shape)) and not (has_half and "text" in shape):
                return shape
        return None

    def _missing(self, row: Mapping[Column, Any]) -> str:
        for shape in self.shapes:
            if len(self.shapes) == 1 or row.keys() & _needed(shape):
                for part, columns in shape.items():
                    for column in () if part in _OPTIONAL else columns:
                        if column not in row:
                            name = f"column {column}" if self.by_number else repr(column)
                            return f"has no {name} {_has(row)}. Repair it, or set fields.{part}."
        return f"has none of {self.describe()} {_has(row)}. {FIELDS_ADVICE}"

    def _turns(self, row: Mapping[Column, Any], shape: Shape) -> list[tuple[str, str]]:
        system = _text(row, shape.get("system", ()))
        turns = [("system", system)] if system else []
        for column in shape["messages"]:
            turns += map(self._turn, _as_list(row[column], column))
        while turns and turns[-1][0] != "assistant":
            turns.pop()
        if not turns:
            raise BadRecord("has no turn of the assistant's, so nothing to learn. Remove it.")
        return turns

    def _turn(self, value: Any) -> tuple[str, str]:
        turn = _fields(value, "has a turn that is")
        name = _text(turn, ["role" if "role" in turn else "from"])
        if (role := _ROLES.get(name.strip().casefold())) is None:
            raise BadRecord(f"has the role {name!r:.40}. Use system, user, assistant or tool.")
        key = "content" if "content" in turn else "value"
        if isinstance(turn.get(key), list):
            parts = [_fields(part, "has a part of a turn that is") for part in turn[key]]
            if not self.ignore_image and any("image" in str(part.get("type")) for part in parts):
                raise HasImage
            turn[key] = "".join(_text(part, ["text"]) for part in parts)
        text = _text(turn, [key])
        if key not in turn or (role == "assistant" and not text.strip()):
            raise BadRecord(f"has a turn of the {role}'s with no content. Fill or remove it.")
        return role, text


def _needed(shape: Shape) -> list[Column]:
    return [name for part, names in shape.items() if part not in _OPTIONAL for name in names]


def _has(row: Mapping[Column, Any]) -> str:
    return f"(it has: {', '.join(map(str, row)) or 'nothing':.200})"


def _fields(value: Any, subject: str = "is") -> dict[Column, Any]:
    """The fields that are not null, by plain name."""
    if not isinstance(value, dict):
        kind = {list: "a list", type(None): "null"}.get(type(value), "a single value")
        raise BadRecord(f'{subject} {kind}, not an object of fields such as {{"text": "..."}}.')
    fields = {}
    for name, cell in value.items():
        if cell is not None and cell == cell:  # Tables write a missing number as NaN.
            if (plain := plain_name(name)) in fields and plain in _USUAL_NAMES:
                raise BadRecord(f"has two fields named {plain!r}. Rename one.")
            fields[plain] = cell
    return fields


def _as_list(value: Any, column: Column) -> list[Any]:
    try:
        turns = json.loads(value) if isinstance(value, str) else value  # A table's cell.
    except (ValueError, RecursionError):
        turns = None
    if not isinstance(turns, list):
        raise BadRecord(f"has no list of turns in {column!r}. Write them as a JSON list.")
    return turns


def _text(row: Mapping[Column, Any], columns: Sequence[Column]) -> str:
    """The columns that are not empty, with a blank line between them."""
    texts = []
    for column in columns:
        value = row.get(column, "")
        if isinstance(value, bool):
            value = json.dumps(value)
        elif not isinstance(value, str | numbers.Number | datetime.date):
            raise BadRecord(f"has a {type(value).__name__} as its {column!r}. Give text.")
        if _SURROGATE.search(text := str(value)):
            raise BadRecord(f"has half of a surrogate pair in its {column!r}. Repair the escape.")
        texts.append(text.replace("\r\n", "\n"))
    return "\n\n".join(filter(None, texts))
