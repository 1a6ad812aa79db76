"""Recognises a row's fields as a text, a prompt and its completion, or a chat."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxtrain.data.records.fields import Column, fields_of, it_has, plain_name, shown, text_of
from jaxtrain.data.records.json_files import parse
from jaxtrain.data.records.lines import BadRecord
from jaxtrain.data.records.record import Record
from jaxtrain.errors import ConfigError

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


class HasImage(BadRecord):
    """A record that means nothing without its picture. It is never just skipped."""

    def __init__(self) -> None:
        super().__init__(
            "has an image, which a language model cannot see. Set `ignore_image: true` to train "
            "on the text alone, or use a recipe of your own."
        )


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
        numbered = [isinstance(column, int) for column in [*columns, task] if column is not None]
        if any(numbered) and not all(numbered):
            raise ConfigError("fields and task_field mix names and column numbers. Use one kind.")
        return cls([shape] if shape else _SHAPES, task, ignore_image, by_number=all(numbered))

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
        if self.by_number and type(value) is list:
            value = dict(enumerate(value))
        row = fields_of(value, _USUAL_NAMES)
        if value and all(isinstance(cell, str) and not cell.strip() for cell in row.values()):
            return None
        if not self.ignore_image and (row.get("image") or row.get("images")):
            raise HasImage
        shape = self._match(set(row))
        if shape is None:
            raise BadRecord(self._missing(row))
        task = "" if self.task_field is None else text_of(row, [self.task_field]).strip()
        if self.task_field is not None and not task:
            raise BadRecord(f"has no {shown(self.task_field)} to name its task {it_has(row)}.")
        if "messages" in shape:
            return task, Record("chat", self._turns(row, shape))
        columns = shape.get("text") or shape["completion"]
        if not (scored := text_of(row, columns)).strip():
            name = shown(columns[0])
            raise BadRecord(f"has an empty {name}, so nothing to learn. Fill or remove it.")
        if "text" in shape:
            return task, Record("text", scored)
        prompt = text_of(row, [*shape["prompt"], *shape.get("input", ())])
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
                    absent = [column for column in columns if column not in row]
                    if absent and part not in _OPTIONAL:
                        name = shown(absent[0])
                        return f"has no {name} {it_has(row)}. Repair it, or set fields.{part}."
        return f"has none of {self.describe()} {it_has(row)}. {FIELDS_ADVICE}"

    def _turns(self, row: Mapping[Column, Any], shape: Shape) -> list[tuple[str, str]]:
        system = text_of(row, shape.get("system", ()))
        turns = [("system", system)] if system else []
        for column in shape["messages"]:
            turns += map(self._turn, _as_list(row[column], column))
        while turns and turns[-1][0] != "assistant":
            turns.pop()
        if not turns:
            raise BadRecord("has no turn of the assistant's, so nothing to learn. Remove it.")
        return turns

    def _turn(self, value: Any) -> tuple[str, str]:
        turn = fields_of(value, _USUAL_NAMES, "has a turn that is")
        if not (name := text_of(turn, ["role" if "role" in turn else "from"])):
            raise BadRecord(f"has a turn with no role {it_has(turn)}. Add one.")
        if (role := _ROLES.get(name.strip().casefold())) is None:
            raise BadRecord(f"has the role {name!r:.40}. Use system, user, assistant or tool.")
        key = "content" if "content" in turn else "value"
        if isinstance(turn.get(key), list):
            parts = [fields_of(part, (), "has a part of a turn that is") for part in turn[key]]
            if not self.ignore_image and any("image" in str(part.get("type")) for part in parts):
                raise HasImage
            turn[key] = "".join(text_of(part, ["text"]) for part in parts)
        text = text_of(turn, [key])
        if key not in turn or (role == "assistant" and not text.strip()):
            raise BadRecord(f"has a turn of the {role}'s with no content. Fill or remove it.")
        return role, text


def _needed(shape: Shape) -> list[Column]:
    return [name for part, names in shape.items() if part not in _OPTIONAL for name in names]


def _as_list(value: Any, column: Column) -> list[Any]:
    turns = parse(value) if isinstance(value, str) else value  # A table's cell.
    if not isinstance(turns, list):
        raise BadRecord(f"has no list of turns in {shown(column)}. Write them as a JSON list.")
    return turns
