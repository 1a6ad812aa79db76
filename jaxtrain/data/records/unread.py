"""Refuses a record in which a default would stand in for something that its row holds."""

import functools
import re
from collections.abc import Mapping, Set
from typing import Any

from jaxtrain.data.records.fields import Column, as_setting, is_prose, shown
from jaxtrain.data.records.lines import Misread
from jaxtrain.data.records.media import PICTURE_TAG, holds_picture, refuse_media
from jaxtrain.data.records.record import Record

# A field whose name ends in one of these words says where a record is from, and is no part of it.
_ABOUT_A_RECORD = frozenset(
    """added author authors created crawl dataset date doi domain dump ext file filename filepath
    format hash id identifier ids idx index key lang language license licence link meta metadata
    model name origin path publisher repo score set sha split source subset task time timestamp
    title type uid updated uri url uuid year""".split()  # noqa: SIM905
)
_ANSWERS = frozenset({"label", "labels", "class", "category", "target", "intent", "sentiment"})
_BEFORE_A_QUESTION = ("passage", "paragraph", "article", "story")
_PARTS_OF_A_QUESTION = (*_BEFORE_A_QUESTION, "choices", "options")


@functools.lru_cache(maxsize=256)
def _is_about_a_record(name: Column) -> bool:
    words = re.findall(r"[^\W\d_]+", str(name))
    return not words or (words[-1] in _ABOUT_A_RECORD and _ANSWERS.isdisjoint(words))


def holds_text(name: Column, value: Any) -> bool:
    """Whether a field may be a prompt, an answer or a caption."""
    return not _is_about_a_record(name) and is_prose(value)


def refuse_unseen_pictures(
    record: Record, row: Mapping[Column, Any], read: Set[Column], ignore_image: bool
) -> None:
    """For a model that sees none: raises `Misread` for one in a tag, or in an unread field."""
    has_tag = record.format != "text" and any(map(PICTURE_TAG.search, record.texts))
    if has_tag or any(holds_picture(row[name], by_name=False) for name in row.keys() - read):
        refuse_media("image", ignore_image)


def refuse_unread(
    record: Record, row: Mapping[Column, Any], shape: Mapping[str, Any], read: Set[Column]
) -> None:
    """Raises `Misread` if a record of a detected `shape` lacks a part that the row may hold."""
    if len(read) >= len(row):
        return
    unread = {name: value for name, value in row.items() if name not in read}
    if "prompt" in shape and "chosen" not in shape:
        for name in _PARTS_OF_A_QUESTION:
            if is_prose(unread.get(name)):
                asked = shape["prompt"][0]
                answer = "".join(
                    f", completion: {as_setting(c)}" for c in shape.get("completion", ())
                )
                whole = ", ".join([name, asked] if name in _BEFORE_A_QUESTION else [asked, name])
                raise Misread(
                    f"has {name!r}, which its prompt would lack. Set `fields: {{prompt: [{whole}]"
                    f"{answer}}}`, or `fields: {{prompt: {asked}{answer}}}` to leave it out."
                )
    texts = record.texts
    for column, value in unread.items():
        if value and any(f"<{column}>" in text and f"</{column}>" not in text for text in texts):
            raise Misread(
                f"has the placeholder <{column}>, and a field of that name that would not be read. "
                "Write its value into the text, or set `fields` to train on the text as it is."
            )
    if _has_prompt(record, shape):
        return
    for column, value in unread.items():
        is_class = column in _ANSWERS and value != "" and not isinstance(value, dict)
        # Beside an empty prompt, even a title may be the question.
        is_sentence = "text" not in shape and is_prose(value) and str(value).count(" ") > 1
        if is_class or ((is_sentence or holds_text(column, value)) and not _repeats(record, value)):
            raise Misread(
                f"has {shown(column)}, which would not be read. {_ways(column, value, shape)}"
            )


def _has_prompt(record: Record, shape: Mapping[str, Any]) -> bool:
    if record.format == "chat":
        return "messages" in shape or any(t[0] == "user" and t[1].strip() for t in record.content)
    return record.format == "completion" and "prompt" in shape and bool(record.content[0].strip())


def _repeats(record: Record, value: Any) -> bool:
    """Whether the record has that text anyway."""
    return isinstance(value, str) and " " in value and value in "".join(record.last_exchange)


def _ways(name: Column, value: Any, shape: Mapping[str, Any]) -> str:
    other = as_setting(name, value)
    if "text" in shape:
        text = as_setting(shape["text"][0])
        return (
            f"To learn it from {text}, set `fields: {{prompt: {text}, completion: {other}}}`, or "
            f"the other way round. To learn {text} alone, set `fields: {{text: {text}}}`."
        )
    parts = [part for part in ("completion", "chosen", "rejected") if part in shape]
    answers = ", ".join(f"{part}: {as_setting(shape[part][0])}" for part in parts)
    return f"The prompt would be empty. Set `fields: {{prompt: {other}, {answers}}}`."
