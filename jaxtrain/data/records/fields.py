"""A row's fields, by names that ignore case and spaces, and their values as text."""

import datetime
import functools
import json
import numbers
import re
from collections.abc import Container, Mapping, Sequence, Set
from typing import Any

from jaxtrain.data.records.lines import BadRecord

Column = str | int

_LETTER = re.compile(r"[^\W\d_]")
_CODE = re.compile(r"(?=.*[\d/])[!-~]+|\S+\.\w{3,4}|(?i:true|false|null|none|nan)", re.ASCII)
_SURROGATE = re.compile("[\ud800-\udfff]")


def plain_name(name: Any) -> Column:
    """A field's name without its case and stray spaces."""
    return name if isinstance(name, int) else " ".join(name.strip("\ufeff").split()).casefold()


# The same few names come in every record.
_plain_key = functools.lru_cache(maxsize=256)(plain_name)


def shown(column: Column) -> str:
    """A field's name or number, for a message."""
    return f"column {column}" if isinstance(column, int) else repr(column)


def as_setting(column: Column, value: Any = None) -> str:
    """A field as `fields` names it, in YAML. Of a `value` that is a list, its first item."""
    name = f"{column}.0" if type(value) is list else str(column)
    return name if re.fullmatch(r"[\w.]+", name) else json.dumps(name[:80], ensure_ascii=False)


def is_prose(value: Any) -> bool:
    """Whether a cell, or its first item, is words: no number, date, address or file's name."""
    value = value[0] if type(value) is list and value else value
    return isinstance(value, str) and bool(_LETTER.search(value)) and not _CODE.fullmatch(value)


def it_has(row: Mapping[Any, Any]) -> str:
    """The names of a row's fields in brackets, for a message."""
    return f"(it has: {', '.join(map(str, row)) or 'nothing':.200})"


def as_object(value: Any, subject: str = "is") -> dict[Any, Any]:
    """`value` if it is a dict. Raises it if it is a `BadRecord`, and a new one otherwise."""
    if isinstance(value, BadRecord):
        raise value
    if not isinstance(value, dict):
        kind = {list: "a list", type(None): "null"}.get(type(value), "a single value")
        raise BadRecord(f'{subject} {kind}, not an object of fields such as {{"text": "..."}}.')
    return value


def fields_of(value: Any, unique: Container[Column], subject: str = "is") -> dict[Column, Any]:
    """The fields that are not null, by plain name. No two may share a name in `unique`."""
    fields = {}
    for name, cell in as_object(value, subject).items():
        if cell is not None and cell == cell:  # Tables write a missing number as NaN.
            if (plain := _plain_key(name)) in fields and plain in unique:
                raise BadRecord(f"has two fields named {plain!r}. Rename one.")
            fields[plain] = cell
    return fields


def other_names(
    value: Mapping[Any, Any], fields: Mapping[Column, Any], read: Set[Column]
) -> list[str]:
    """The names of those `fields` that are not in `read`, spelled as `value` has them."""
    if not (others := fields.keys() - read):
        return []
    spelled = {_plain_key(name): name for name in value}
    return [shown(name) if isinstance(name, int) else spelled.get(name, name) for name in others]


def text_of(
    row: Mapping[Column, Any], columns: Sequence[Column], may_be_lists: bool = False
) -> str:
    """The columns that are not empty, with a blank line between them.

    With `may_be_lists`, a list of texts, such as a question's passages, is joined likewise.
    """
    texts = []
    for column in columns:
        value = row.get(column, "")
        if isinstance(value, str):
            pass
        elif isinstance(value, bool):
            value = json.dumps(value)
        elif may_be_lists and type(value) is list and all(type(v) is str for v in value):
            value = "\n\n".join(value)
        elif not isinstance(value, numbers.Number | datetime.date):
            inner = next(iter(value), "NAME") if isinstance(value, dict) else 0
            raise BadRecord(
                f"has a {type(value).__name__} as its {shown(column)}. Give text, or set `fields` "
                f"with a path to the text, such as {f'{column}.{inner}'!r:.80}."
            )
        text = str(value)
        if not text.isascii() and _SURROGATE.search(text):
            raise BadRecord(
                f"has half of a surrogate pair in its {shown(column)}, which is not valid "
                "Unicode. Repair the escape."
            )
        texts.append(text.replace("\r\n", "\n"))
    return "\n\n".join(filter(None, texts))
