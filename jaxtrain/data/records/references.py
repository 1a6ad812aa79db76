"""The true answers of a row that has several, and the fields that a row has beside its record."""

import json
import re
from collections.abc import Mapping, Sequence, Set
from typing import Any

from jaxtrain.data.records.fields import Column, plain_name, shown, text_of

_ANSWER_LISTS = re.compile(r"(references|answers)(\.text)?(\.\d+(\.text)?)?")


def take_references(
    row: dict[Column, Any], completion: Sequence[Column], any_list: bool
) -> list[str] | None:
    """All true answers, or None if the completion is the only one.

    They are the row's `references` or `answers`, if the completion is among those. With `any_list`
    the completion may itself be a list, whose first item then takes its place in `row`.
    """
    if len(completion) != 1:
        return None
    answer = row[completion[0]]
    if any_list and (texts := _texts(answer)) is not None:
        row[completion[0]] = texts[0] if texts else ""
        return texts
    listed = []
    for name, cell in row.items():
        if isinstance(name, str) and _ANSWER_LISTS.fullmatch(name):
            cell = cell.get("text") if isinstance(cell, dict) else cell
            listed += _texts(cell if type(cell) is list else [cell]) or []
    return listed if len(listed) > 1 and answer in listed else None


def _texts(cell: Any) -> list[str] | None:
    if type(cell) is not list or not all(isinstance(item, str | int | float) for item in cell):
        return None
    return [text for item in cell if (text := text_of({0: item}, [0])).strip()]


def unread_fields(value: Mapping[Any, Any], read: Set[Column]) -> dict[str, Any]:
    """The fields of a row that its record was not made of, under their own names."""
    return {
        shown(name) if isinstance(name, int) else name: cell
        for name, cell in value.items()
        if plain_name(name) not in read
    }


def as_json(value: Any) -> str:
    """Records' fields as JSON, in which a date or the like is its text, and bytes are null."""

    def plain(cell: Any) -> str | None:
        return None if isinstance(cell, bytes) else str(cell)

    return json.dumps(value, ensure_ascii=False, default=plain)
