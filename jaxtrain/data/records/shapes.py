"""Recognises a row's fields as a text, a prompt and its completion, or a chat."""

import functools
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from jaxtrain.data.records.assembly import Assembly, Shape, Side
from jaxtrain.data.records.fields import (
    Column,
    as_setting,
    fields_of,
    it_has,
    other_names,
    plain_name,
    shown,
    text_of,
)
from jaxtrain.data.records.flags import RECORD_FLAGS, record_flag
from jaxtrain.data.records.lines import BadRecord, NoShape
from jaxtrain.data.records.media import (
    MEDIA_FIELDS,
    refuse_media_fields,
)
from jaxtrain.data.records.nested import outer_names, reach
from jaxtrain.data.records.record import Record, check_size
from jaxtrain.data.records.references import take_references, unread_fields
from jaxtrain.data.records.spellings import respell_turns, with_objects
from jaxtrain.data.records.turns import TurnReader, is_turns
from jaxtrain.data.records.unread import holds_text, refuse_unread, refuse_unseen_pictures
from jaxtrain.errors import ConfigError

FIELDS_ADVICE = (
    "Set `fields` to its own names, such as {prompt: query, completion: replies.0} or {text: body}."
)

_SETTING: Shape = {
    "system": ["system", "system_prompt"],
    "history": ["history"],
    "tools": ["tools", "functions"],
}
_PAIR: Shape = {"chosen": ["chosen"], "rejected": ["rejected"]}
_BESIDE_A_CHAT: Shape = {
    **_PAIR,
    "rejected": ["rejected", "rejected_response", "rejected_messages"],
}
_INSTRUCTION: Shape = {"prompt": ["instruction"], "input": ["input", "context"], **_SETTING}


def _asks(column: str) -> Shape:
    return {"context": ["context"], "prompt": [column], **_SETTING}


# The first that fits wins: Alpaca files often have a `text` as well.
_MAIN_SHAPES: list[Shape] = [
    {"messages": ["messages"], **_SETTING, **_BESIDE_A_CHAT},
    {"messages": ["conversations"], **_SETTING, **_BESIDE_A_CHAT},
    {**_asks("prompt"), "completion": ["completion"]},
    {**_INSTRUCTION, "completion": ["output"]},
    {"prompt": ["prefix"], "completion": ["suffix"]},
    {**_asks("question"), "completion": ["answer"]},
    {"text": ["text"]},
]
_PROMPTS = [_asks("prompt"), _INSTRUCTION, _asks("question"), _asks("query"), _asks("input")]
_SHAPES: list[Shape] = [
    *_MAIN_SHAPES,
    {"messages": ["conversation"], **_SETTING, **_BESIDE_A_CHAT},
    *({**prompt, **_PAIR} for prompt in _PROMPTS),
    {**_SETTING, **_PAIR},
    *({**prompt, "completion": ["response"]} for prompt in _PROMPTS),
    {**_asks("input"), "completion": ["output"]},
    {**_asks("question"), "completion": ["answers.text.0"]},
    {
        "prompt": ["input.messages"],
        "tools": ["input.tools"],
        "chosen": ["preferred_output"],
        "rejected": ["non_preferred_output"],
    },
]
# Runs of format 2 skipped such rows as bad ones, or read them as another shape.
_LATER_SHAPES: list[Shape] = [
    *({**prompt, "chosen": ["response"], "rejected": ["rejected_response"]} for prompt in _PROMPTS),
    {**_asks("question"), "completion": ["answers.0.text"]},
    {"messages": ["texts"], **_SETTING},
    {**_asks("prompt"), "completion": ["answer"]},
    *({**asks, "completion": ["references.0"]} for asks in [*_PROMPTS, {"prompt": ["prefix"]}]),
]
_OPTIONAL = ("context", "input", *_SETTING)
_USUAL_NAMES = {name for shape in _MAIN_SHAPES for names in shape.values() for name in names}
_USUAL_NAMES |= {"id", "task", "label", "category", "source", "target", "response"}
_KNOWN_HEADERS = 256
# What `fields` may name, beside a text alone or the parts of `_SETTING`.
_NAMED_PARTS = [
    *(set(), {"messages"}, {"prompt", "completion"}),
    *({*_PAIR}, {"prompt", *_PAIR}, {"messages", *_PAIR}, {"messages", "rejected"}),
]


class Reading(NamedTuple):
    """What became of a row.

    Attributes:
        task: "" without `task_field`.
        record: None if the row is marked as not to be trained on.
        read: The columns that it was made of.
        unused: The names of the fields that were passed over.
        left_out: Why there is no record.
        references: Its true answers, if it has none or several.
        columns: The row's fields that were not read.
    """

    task: str
    record: Record | None
    read: frozenset[Column]
    unused: set[str]
    left_out: str = ""
    references: Sequence[str] | None = None
    columns: Mapping[str, Any] = {}


class _Plan(NamedTuple):
    """How to read rows with certain fields: those that `shape` takes, and flags among the rest."""

    shape: Shape
    read: frozenset[Column]
    flags: list[str]


def is_usual_name(cell: str) -> bool:
    """Whether a cell looks like part of a header."""
    return plain_name(cell) in _USUAL_NAMES


@dataclass(frozen=True)
class RecordReader:
    """How to read rows: by one of `shapes`, and with the task's name in `task_field`.

    `named` has the columns that the user chose. A row may lack a `task_field` that is not one.
    `as_format_2` reads as that format's runs did, which passed over what they did not know.
    With `answer_lists`, a completion may be a list of true answers. With `optional_answers`, a
    prompt or a chat may still await its answer, which is then empty. With `all_columns`, every
    field is handed on as it is, so none is unused, and none is taken for a flag.
    """

    shapes: Sequence[Shape]
    task_field: Column | None
    ignore_image: bool
    by_number: bool
    named: tuple[Column, ...] = ()
    as_format_2: bool = False
    answer_lists: bool = False
    optional_answers: bool = False
    all_columns: bool = False

    @classmethod
    def create(
        cls,
        fields: Mapping[str, Any] | None = None,
        task_field: Column | None = None,
        ignore_image: bool = False,
        *,
        needs_task: bool = True,
        **options: bool,
    ) -> Self:
        """`fields` gives each part's column or list of columns. Without it, shapes are detected."""
        given = {
            part: [plain_name(name) for name in (names if isinstance(names, list) else [names])]
            for part, names in (fields or {}).items()
            if names not in (None, [])
        }
        main = given.keys() - _SETTING.keys()
        is_asked = main == {"prompt"} and options.get("optional_answers")
        if set(given) != {"text"} and main not in _NAMED_PARTS and not is_asked:
            raise ConfigError(
                f"fields has {' and '.join(given)}. Give text alone, messages, or prompt and "
                "completion, such as {prompt: question, completion: answer}; for a preference, "
                "give chosen and rejected too, in the place of completion."
            )
        task = None if task_field is None else plain_name(task_field)
        named = [column for columns in given.values() for column in columns]
        if task is not None and needs_task:
            named.append(task)
        elif task in named or any(isinstance(c, int) != isinstance(task, int) for c in named):
            task = None
        numbered = [isinstance(column, int) for column in (named if main else [*named, "a name"])]
        if any(numbered) and not all(numbered):
            raise ConfigError("fields and task_field mix names and column numbers. Use one kind.")
        shapes: list[Shape] = [given]
        if not main:
            known = _SHAPES if options.get("as_format_2") else _SHAPES + _LATER_SHAPES
            shapes = [shape if "text" in shape else {**shape, **given} for shape in known]
        elif "messages" in main:
            usual = {**_SETTING, **({} if {"chosen", "rejected"} & set(named) else _BESIDE_A_CHAT)}
            free = {part: [c for c in usual[part] if c not in named] for part in usual}
            shapes = [free | given]
        return cls(shapes, task, ignore_image, all(numbered), tuple(named), **options)

    def fits(self, names: Iterable[Column]) -> bool:
        """Whether rows with these fields can be read."""
        within = self._within(names)
        return bool(self._match(within) or (not self.by_number and self._unanswered(within)))

    def used(self, names: Sequence[str]) -> list[str]:
        """Those of a row's fields that are read."""
        shape = self._match(self._within(names)) or {}
        read = {self.task_field, *(column for columns in shape.values() for column in columns)}
        return [name for name in names if plain_name(name) in read]

    def describe(self) -> str:
        """The fields that a row needs, for a message."""
        shapes = _MAIN_SHAPES if len(self.shapes) >= len(_SHAPES) else self.shapes
        return " or ".join("+".join(map(str, _needed(shape))) for shape in shapes)

    def read(self, value: Any) -> Reading | None:
        """A row's record, with the chosen answer of a preference. None if its fields are empty.

        Raises:
            BadRecord: The row has no known shape, or a part of it is no text.
        """
        return self._read(value, "chosen")

    def _read(self, value: Any, side: Side, pictures: list[Any] | None = None) -> Reading | None:
        """With a list of `pictures`, the parts of turns that are pictures are added to it."""
        if type(value) is list:
            if self.by_number:
                value = dict(enumerate(value))
            elif is_turns(value):
                value = {"messages": value}
        row = fields_of(value, self._unique)
        if value and self._is_blank(row):
            return None
        if not self._media.isdisjoint(row):
            refuse_media_fields(row, self.ignore_image, self._media)
        if self._nested:
            reach(row, self._nested, keep=self.named)
        shape, read, flags = self._plan(row)
        task = "" if self.task_field is None else text_of(row, [self.task_field]).strip()
        if self.task_field is not None and not task and self.task_field in self.named:
            raise BadRecord(f"has no {shown(self.task_field)} to name its task {it_has(row)}.")
        for flag in () if self.all_columns else flags:
            is_kept = record_flag(row, flag, is_text="text" in shape)
            if is_kept is False:
                mark = f"{flag} is {str(row[flag]).strip().lower()}"
                return Reading(task, None, read, set(), mark)
            if is_kept:
                read |= {flag}
        unused = set(other_names(value, row, read))
        if not self.as_format_2:
            respell_turns(row, shape)
        turns = TurnReader(self.ignore_image, unused, pictures)
        references = take_references(row, shape.get("completion", ()), self.answer_lists)
        assembly = Assembly(row, shape, turns, self.as_format_2, self.optional_answers)
        record = assembly.record(side)
        if record and not self.as_format_2:
            if "objects" in row and (filled := with_objects(record, row["objects"])):
                record, read, unused = filled, read | {"objects"}, unused - {"objects"}
            check_size(record)
            if pictures is None:
                refuse_unseen_pictures(record, row, read, self.ignore_image)
            if len(self.shapes) > 1:
                refuse_unread(record, row, shape, read)
        left_out = "" if record else "no answer is marked as scored"
        references = [] if assembly.is_unanswered else references
        if self.all_columns:
            return Reading(
                task, record, read, set(), left_out, references, unread_fields(value, set())
            )
        columns = unread_fields(value, read) if unused else {}
        return Reading(task, record, read, unused, left_out, references, columns)

    @functools.cached_property
    def _unique(self) -> set[Column]:
        return {*_USUAL_NAMES, *RECORD_FLAGS, *self.named}

    @functools.cached_property
    def _media(self) -> frozenset[str]:
        return MEDIA_FIELDS.difference(self.named)

    @functools.cached_property
    def _nested(self) -> list[str]:
        return _paths(self.named)

    @functools.cached_property
    def _plans(self) -> dict[tuple[Column, ...], _Plan]:
        return {}

    def _is_blank(self, row: Mapping[Column, Any]) -> bool:
        for name, cell in row.items():
            is_nameless = isinstance(name, int) and not self.by_number  # Such as a row's number.
            if not is_nameless and (not isinstance(cell, str) or cell.strip()):
                return False
        return True

    def _within(self, names: Iterable[Column]) -> set[Column]:
        """The columns that a table with these names may have, nested ones included."""
        plain = set(map(plain_name, names))
        return plain.union(path for path in self._nested if plain.intersection(outer_names(path)))

    def _plan(self, row: dict[Column, Any]) -> _Plan:
        if plan := self._plans.get(tuple(row)):
            return plan
        if (shape := self._match(set(row))) is None:
            whole = dict(row)
            reach(row, _paths(c for shape in self.shapes for c in _needed(shape)), keep=())
            if (shape := self._match(set(row)) or self._unanswered(set(row))) is None:
                raise NoShape(self.missing(whole))
        present = {part: [c for c in columns if c in row] for part, columns in shape.items()}
        read = {column for columns in present.values() for column in columns}
        read.update([] if self.task_field is None else [self.task_field])
        flags = sorted(RECORD_FLAGS.intersection(row.keys() - read))
        plan = _Plan({part: cs for part, cs in present.items() if cs}, frozenset(read), flags)
        if len(self._plans) < _KNOWN_HEADERS:
            self._plans[tuple(row)] = plan
        return plan

    def _match(self, names: set[Column]) -> Shape | None:
        # Half of a pair beside a `text` is a mistake, not a text.
        has_half = len(self.shapes) > 1 and _begun(_MAIN_SHAPES[:-1], names)
        # Beside a `prompt`, all other fields may be for a reward, whatever their names.
        has_prompt = self.all_columns and len(self.shapes) > 1 and "prompt" in names
        for shape in self.shapes:
            if has_prompt and "prompt" not in shape.get("prompt", ()):
                continue
            if names.issuperset(_needed(shape)) and not (has_half and "text" in shape):
                return shape
        return None

    def _unanswered(self, names: set[Column]) -> Shape | None:
        """With `optional_answers`, the first shape that fits but for its completion."""
        for shape in self.shapes if self.optional_answers else ():
            asks = {part: columns for part, columns in shape.items() if part != "completion"}
            if "prompt" in asks and names.issuperset(_needed(asks)):
                return asks
        return None

    def missing(self, row: Mapping[Column, Any]) -> str:
        """What a row that fits no shape lacks, for a message."""
        shape = self.shapes[0] if len(self.shapes) == 1 else _begun(_MAIN_SHAPES, row)
        if shape is None:
            return f"has none of {self.describe()} {it_has(row)}. {_advice(row)}"
        absent = next(column for column in _needed(shape) if column not in row)
        advice = "Repair it, or correct `fields`." if len(self.shapes) == 1 else _advice(row)
        return f"has no {shown(absent)} {it_has(row)}. {advice}"


def _advice(row: Mapping[Column, Any]) -> str:
    """With the row's own names, if just two of its fields are text."""
    texts = [as_setting(name, cell) for name, cell in row.items() if holds_text(name, cell)]
    if len(texts) != 2:
        return FIELDS_ADVICE
    return f"Set `fields` to its own names, such as {{prompt: {texts[0]}, completion: {texts[1]}}}."


def _needed(shape: Shape) -> list[Column]:
    optional = (*_OPTIONAL, *_PAIR) if "messages" in shape else _OPTIONAL
    return [name for part, names in shape.items() if part not in optional for name in names]


def _begun(shapes: Sequence[Shape], names: Container[Column]) -> Shape | None:
    """The first shape that needs one of `names`."""
    return next((s for s in shapes if any(column in names for column in _needed(s))), None)


def _paths(columns: Iterable[Column]) -> list[str]:
    return [column for column in columns if isinstance(column, str) and "." in column]
