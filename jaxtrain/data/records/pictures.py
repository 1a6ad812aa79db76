"""Reads a row as a chat and its pictures, whose places in the text are marked."""

import base64
import binascii
import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from jaxtrain.data.images.task_tags import asked_for
from jaxtrain.data.records.fields import as_setting, plain_name
from jaxtrain.data.records.json_files import decoded
from jaxtrain.data.records.lines import BadRecord, Misread
from jaxtrain.data.records.media import PICTURE, PICTURE_TAG, holds_picture
from jaxtrain.data.records.record import Record, as_two_turns
from jaxtrain.data.records.shapes import Reading, RecordReader
from jaxtrain.data.records.unread import holds_text

MAX_PICTURES = 1000

# The first group that a row has is read.
_PICTURE_FIELDS = (("image", "images"), ("image_path",), ("file_name",))
_NUMBERED_FIELD = re.compile(r"(?:image|img)[ _]?(\d{1,4})")
_NUMBERED_MARK = re.compile(r"<\|?(?:image|img)[ _]?(\d{1,4})\|?>")
_MARKS = re.compile(f"{PICTURE_TAG.pattern}|{_NUMBERED_MARK.pattern}|{PICTURE}")
_SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path", "value")


def captioned(picture: str | bytes, caption: str, prompt: str) -> Record:
    """The chat that asks for a caption."""
    return _placed(Record("text", caption), [picture], prompt)


@dataclasses.dataclass(frozen=True)
class PictureReader(RecordReader):
    """Reads records that may have `pictures`. A text beside a picture answers `caption_prompt`."""

    image_field: str | None = None
    caption_prompt: str = ""

    def read(self, value: Any) -> Reading | None:
        given: list[str | bytes] = []
        numbered: dict[int, str | bytes] = {}
        if isinstance(value, dict):
            value = dict(value)
            given = self._take_pictures(value)
            if not self.as_format_2:
                numbered = dict(enumerate(given, 1)) or self._take_numbered(value)
                given = list(numbered.values())
        parts: list[Mapping[str, Any]] = []
        if given and self.optional_answers and not self.named and not self._has_text(value):
            value["prompt"] = self.caption_prompt
        if given and not self.as_format_2 and _finds_nothing(value):
            found = dataclasses.replace(self, optional_answers=True)._read(value, "chosen", parts)
            found = found and found._replace(references=None)
        else:
            found = self._read(value, "chosen", parts)
        if found is None:
            if given:
                raise BadRecord("has a picture but no text. Fill or remove it.")
            return None
        if found.record is None:
            return found
        record, pictures = found.record, _in_order(parts, given)
        if not (self.as_format_2 or parts):
            record, pictures = _with_named_pictures(record, numbered)
        if not (self.as_format_2 or self.image_field) and isinstance(value, dict):
            _refuse_other_pictures(value, found, has_some=bool(pictures))
        record = record if parts else _without_breaks(record)
        return found._replace(record=_placed(record, pictures, self.caption_prompt))

    def _has_text(self, row: Mapping[Any, Any]) -> bool:
        return self.fits(row) or any(holds_text(plain_name(name), row[name]) for name in row)

    def _take_numbered(self, row: dict[Any, Any]) -> dict[int, str | bytes]:
        """The pictures of fields such as `image_1`, by their numbers."""
        matches = (_NUMBERED_FIELD.fullmatch(str(plain_name(name))) for name in row)
        cells = {int(m[1]): self._take(row, (m[0],)) for m in list(filter(None, matches))}
        sources = ((number, _source(cell[0])) for number, cell in sorted(cells.items()) if cell)
        return {number: source for number, source in sources if source}

    def _take(self, row: dict[Any, Any], names: tuple[Any, ...]) -> list[Any]:
        """Removes these fields, unless `fields` names them, and gives those that are filled."""
        free = set(names).difference(self.named)
        cells = [row.pop(name) for name in list(row) if plain_name(name) in free]
        return [cell for cell in cells if cell not in (None, "", []) and cell == cell]

    def _take_pictures(self, row: dict[Any, Any]) -> list[str | bytes]:
        for names in [(plain_name(self.image_field),)] if self.image_field else _PICTURE_FIELDS:
            if cells := self._take(row, names):
                if len(cells) > 1:
                    raise BadRecord("has pictures in two fields. Keep one.")
                is_json = isinstance(cells[0], str) and cells[0].startswith(('["', "[]"))
                cell = decoded(cells[0]) if is_json else cells[0]
                sources = [_source(one) for one in (cell if isinstance(cell, list) else [cell])]
                if None in sources:
                    raise BadRecord("has a picture with neither a path nor bytes. Add one.")
                return list(filter(None, sources))
        return []


def _finds_nothing(row: Mapping[Any, Any]) -> bool:
    """Whether it asks for boxes, and its true answer is that there are none."""
    return row.get("suffix") == "" and asked_for(str(row.get("prefix"))).score == "map"


def _with_named_pictures(
    record: Record, numbered: Mapping[int, str | bytes]
) -> tuple[Record, list[str | bytes]]:
    """The record with a plain mark for each `<img>NAME</img>` and `<image 2>`, and its pictures."""
    texts = record.texts
    is_answer = [n == len(texts) - 1 for n in range(len(texts))]
    if record.format == "chat":
        is_answer = [turn[0] == "assistant" for turn in record.content]
    asked = (text for text, skip in zip(texts, is_answer, strict=True) if not skip)
    marks = [mark for text in asked for mark in _MARKS.finditer(text)]
    plain = sum(mark[0] == PICTURE for mark in marks)
    if plain == len(marks) or plain == len(numbered) > 0:  # Any others only speak of a picture.
        return record, list(numbered.values())
    numbers = {int(mark[2]) for mark in marks if mark[2]}
    if numbers != set(numbered) or plain:
        listed = ", ".join(dict.fromkeys(mark[0] for mark in marks))
        raise BadRecord(
            f"has the placeholders {listed:.200}, but its fields hold the picture(s) "
            f"{list(numbered)}. Mark each picture, and all in one way."
        )
    pairs = zip(texts, is_answer, strict=True)
    marked = record.with_texts(text if skip else _MARKS.sub(PICTURE, text) for text, skip in pairs)
    return marked, [mark[1] or numbered[int(mark[2])] for mark in marks]


def _refuse_other_pictures(row: Mapping[Any, Any], found: Reading, has_some: bool) -> None:
    """Beside a picture, another file's name may well be that of its original."""
    for name, cell in row.items():
        if plain_name(name) not in found.read and holds_picture(cell, by_name=not has_some):
            raise Misread(
                f"has a picture in {name!r:.80}, which would not be shown. Set `image_field: "
                f"{as_setting(name)}`, or name the field whose pictures are meant."
            )


def _source(value: Any) -> str | bytes | None:
    """A picture's name or content, however it is wrapped."""
    while isinstance(value, Mapping):
        value = next((value[key] for key in _SOURCE_KEYS if value.get(key)), None)
    if not isinstance(value, str | bytes | None):
        raise BadRecord(f"has {value!r:.60} as a picture. Give a file's name, or its bytes.")
    if not isinstance(value, str):
        return value or None
    if not value.startswith("data:"):
        return value.removeprefix("file://") or None
    try:
        return base64.b64decode(value.partition(";base64,")[2], validate=True) or None
    except (binascii.Error, ValueError):
        raise BadRecord("has a picture as a data URL that is not valid base64.") from None


def _in_order(parts: list[Mapping[str, Any]], given: list[str | bytes]) -> list[str | bytes]:
    """The picture of each part: its own, the one that its `index` names, or the next `given`."""
    if not parts:
        return given
    pictures, used = [], set[int]()
    for part in parts:
        if (source := _source(part)) is None:
            index = str(part.get("index", len(used)))
            if not (index.isdecimal() and int(index) < len(given)):
                raise _mismatch(len(parts), len(given))
            source = given[int(index)]
            used.add(int(index))
        pictures.append(source)
    if len(used) < len(given):
        raise _mismatch(len(used), len(given))
    return pictures


def without_break(text: str) -> str:
    """LLaVA puts a line break between a turn's text and a mark that starts or ends the turn."""
    if text.startswith(f"{PICTURE}\n"):
        return text.replace("\n", "", 1)
    if text.endswith(f"\n{PICTURE}"):
        return text.removesuffix(f"\n{PICTURE}") + PICTURE
    return text


def _without_breaks(record: Record) -> Record:
    if record.format == "completion":
        return record._replace(content=(without_break(record.content[0]), record.content[1]))
    if record.format == "chat":
        turns = [(role, without_break(text), *more) for role, text, *more in record.content]
        return record._replace(content=turns)
    return record


def _placed(record: Record, pictures: list[str | bytes], caption_prompt: str) -> Record:
    """The record as a chat. If it marks no place, the pictures open the first question."""
    if len(pictures) > MAX_PICTURES:
        raise BadRecord(f"has {len(pictures):,} pictures; the limit is {MAX_PICTURES:,}.")
    if record.format == "text":
        if not pictures and PICTURE not in record.content:
            return record
        record = Record("completion", (caption_prompt, record.content))
    if record.format == "completion":
        record = as_two_turns(record)
    turns = list(record.content)
    if any(PICTURE in text for role, text, *_ in turns if role == "assistant"):
        raise BadRecord(f"has a picture, or {PICTURE}, in an answer. Move it to a question.")
    marks = sum(text.count(PICTURE) for _, text, *_ in turns)
    questions = [number for number, turn in enumerate(turns) if turn[0] == "user"]
    if pictures and questions and not marks:
        role, text, *more = turns[questions[0]]
        turns[questions[0]] = (role, PICTURE * len(pictures) + text, *more)
    elif marks != len(pictures):
        raise _mismatch(marks, len(pictures))
    return record._replace(content=turns, pictures=pictures)


def _mismatch(places: int, pictures: int) -> BadRecord:
    return BadRecord(
        f"has {pictures} picture(s), but {places} placeholder(s) for them. Give each picture one "
        f"{PICTURE} or one part of type image; `image_field` names the field that holds them."
    )
