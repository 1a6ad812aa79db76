"""Rewrites the ways in which some tools spell a record, into the way that the readers know."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from jaxtrain.data.records.fields import Column, fields_of, text_of
from jaxtrain.data.records.json_files import parse, with_numbers
from jaxtrain.data.records.lines import BadRecord
from jaxtrain.data.records.record import Record
from jaxtrain.data.records.turns import is_turns

_WITH_TURNS = ("messages", "history", "prompt", "completion", "chosen", "rejected")
_EXCHANGES = (
    *(("user", "assistant"), ("human", "assistant"), ("input", "output")),
    *(("question", "answer"), ("prompt", "response")),
)
_LIST_OF_TURNS = re.compile(r"""\[\s*\{.*?['"](role|from|user|human)['"]\s*:""", re.DOTALL)
_OBJECTS = {"<ref-object>": "ref", "<bbox>": "bbox"}


def respell_turns(row: dict[Column, Any], shape: Mapping[str, Sequence[Column]]) -> None:
    """Makes lists of turns of a table's cells that spell them, and of whole exchanges."""
    for part in _WITH_TURNS:
        for column in shape.get(part, ()):
            value = row[column]
            if isinstance(value, str):
                if not (value.startswith("[") and _LIST_OF_TURNS.match(value)):
                    continue
                value = _literal(value)
            if part in ("messages", "history") and type(value) is list and not is_turns(value):
                value = [turn for item in value for turn in _as_turns(item)]
            if type(value) is list and is_turns(value) and _has_content(value[0]):
                row[column] = value


def _literal(text: str) -> Any:
    """As JSON, or as pandas writes a list, or an array, which has no commas. Nothing is run."""
    if not isinstance(value := parse(text), BadRecord):
        return value
    try:
        return ast.literal_eval(text.replace("}\n {", "}, {"))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        if re.match(r"\[\{'(role|from|content|value)': ", text):
            raise BadRecord(
                "has turns that are neither JSON nor a whole Python list. Save the file as JSONL."
            ) from None
        return text


def _has_content(turn: Any) -> bool:
    return not {"content", "value", "text", "parts"}.isdisjoint(fields_of(turn, ()))


def _as_turns(item: Any) -> Iterator[Any]:
    """The turns of an exchange, such as `{"user": ..., "assistant": ...}`."""
    fields = fields_of(item, ()) if isinstance(item, dict) else {}
    for asked, answered in _EXCHANGES:
        if asked in fields and answered in fields:
            if system := fields.pop("system", None):
                yield {"role": "system", "content": system}
            yield {"role": "user", "content": fields.pop(asked)}
            answer = fields.pop(answered)
            yield {**fields, "role": "assistant", "content": answer}
            return
    yield item


def inner_rows(value: Any) -> list[dict[str, Any]]:
    """The objects in a row's one list of them, each with the row's other fields."""
    fields = value if isinstance(value, dict) else {}
    lists = [
        name
        for name, cell in fields.items()
        if type(cell) is list and cell and all(isinstance(one, dict) for one in cell)
    ]
    if len(lists) != 1 or is_turns(fields[lists[0]]):
        return []
    outer = {name: cell for name, cell in fields.items() if name != lists[0]}
    return [outer | inner for inner in fields[lists[0]]]


def with_objects(record: Record, objects: Any) -> Record | None:
    """The record with ms-swift's `<ref-object>` and `<bbox>` filled in; None if it has none."""
    objects = parse(objects) if isinstance(objects, str) else objects
    if not isinstance(objects, dict):
        return None
    filled = record
    for mark, key in _OBJECTS.items():
        if count := sum(text.count(mark) for text in record.texts):
            if not isinstance(values := objects.get(key), list) or len(values) != count:
                raise BadRecord(f"has {count} of {mark}, so objects.{key} must list as many.")
            filled = _with_each(filled, mark, map(_spelled, values))
    return None if filled is record else filled


def _with_each(record: Record, mark: str, values: Iterator[str]) -> Record:
    return record.with_texts(re.sub(mark, lambda _: next(values), text) for text in record.texts)


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return json.dumps(with_numbers(value), default=str)
    return text_of({"objects": value}, ["objects"])
