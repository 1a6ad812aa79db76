"""A chat's turns, from the forms of OpenAI, ShareGPT, LLaMA-Factory, TRL and axolotl."""

import json
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import Any

from jaxtrain.data.records.fields import Column, fields_of, it_has, other_names, shown, text_of
from jaxtrain.data.records.flags import TURN_FLAGS, turn_flag
from jaxtrain.data.records.json_files import decoded
from jaxtrain.data.records.lines import BadRecord
from jaxtrain.data.records.media import PICTURE, is_picture, refuse_media, refuse_media_fields
from jaxtrain.data.records.record import UNSCORED
from jaxtrain.data.records.tools import plain_json, read_calls

Turn = tuple[Any, ...]
"""A turn as a `Record` holds it."""

_CALLS = ("function_call", "tool_call", "tool_calls", "tool_use")
_RESULTS = ("tool", "function", "observation", "ipython", "function_response", "tool_response")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot"), "assistant"),
    **dict.fromkeys(_CALLS, "assistant"),
    **dict.fromkeys(_RESULTS, "tool"),
}
_CONTENT = ("content", "value", "text", "parts")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_PASSED_ON = ("name", "tool_call_id")
_KNOWN = frozenset({"role", "from", *_CONTENT, *_REASONING, *_PASSED_ON, *_CALLS, *TURN_FLAGS})


def is_turns(value: Any) -> bool:
    """Whether `value` is a turn, or a list that starts with one."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and not {"role", "from"}.isdisjoint(fields_of(first, ()))


def is_scored(turn: Turn) -> bool:
    """Whether a turn is trained on."""
    return turn[0] == "assistant" and UNSCORED not in _more(turn)


def as_context(turns: list[Turn]) -> list[Turn]:
    """The same turns, with none scored."""
    return [
        (*turn[:2], _more(turn) | {UNSCORED: True}) if is_scored(turn) else turn for turn in turns
    ]


def _more(turn: Turn) -> dict[str, Any]:
    return turn[2] if len(turn) > 2 else {}


@dataclass
class TurnReader:
    """Reads the turns of one record, and adds the fields that it passes over to `unused`.

    If there is a list of `pictures`, each part that is one goes there, and leaves a `PICTURE`.
    """

    ignore_image: bool
    unused: set[str]
    pictures: list[Mapping[Column, Any]] | None = None

    def turns(self, value: Any, column: Column) -> list[Turn]:
        """A list of turns, or a single one, perhaps as JSON text."""
        value = decoded(value)
        if not isinstance(value, list) and not is_turns(value):
            raise BadRecord(f"has no list of turns in {shown(column)}. Write them as a JSON list.")
        turns: list[Turn] = []
        where = f"{column}.*"
        for item in value if isinstance(value, list) else [value]:
            turn, is_call = self._turn(item, where)
            if is_call and turns and is_scored(turn) and is_scored(turns[-1]):
                # A call with a role of its own goes on from the answer before it.
                before = turns.pop()
                calls = [*_more(before).get("tool_calls", ()), *_more(turn)["tool_calls"]]
                turn = (*before[:2], _more(before) | _more(turn) | {"tool_calls": calls})
            turns.append(turn)
        return turns

    def history(self, value: Any, column: Column) -> list[Turn]:
        """Earlier turns, or pairs of a question and its answer. None of them is scored."""
        value = decoded(value)
        if is_turns(value):
            return as_context(self.turns(value, column))
        if not (isinstance(value, list) and all(type(p) is list and len(p) == 2 for p in value)):
            if value != "":
                self.unused.add(str(column))
            return []
        turns = [
            (role, text_of({column: said}, [column]))
            for pair in value
            for role, said in zip(("user", "assistant"), pair, strict=True)
        ]
        return as_context(turns)

    def _turn(self, value: Any, where: str) -> tuple[Turn, bool]:
        """The turn, and whether its role says that it is a call."""
        if plain := _plain_turn(value):
            return plain, False
        turn = fields_of(value, _KNOWN, "has a turn that is")
        role_key = "role" if "role" in turn else "from"
        if not (name := text_of(turn, [role_key])):
            raise BadRecord(f"has a turn with no role {it_has(turn)}. Add one.")
        if (role := _ROLES.get(kind := name.strip().casefold())) is None:
            raise BadRecord(f"has the role {name!r:.40}. Use system, user, assistant or tool.")
        key = _first(_CONTENT, turn)
        more: dict[str, Any] = {}
        marks = self._attached(turn)
        if is_call := kind in _CALLS:
            text, more["tool_calls"] = "", read_calls(turn.get(key, ""), where, self.unused)
        else:
            text = marks + self._content(turn, key, role, f"{where}.{key}", more)
        read = {role_key, key, *self._other_fields(turn, role, where, more)}
        self._name_others(value, turn, read, where)
        if role == "assistant":
            is_empty = not (text.strip() or more.get("tool_calls") or UNSCORED in more)
        else:
            is_empty = key not in turn
        if is_empty:
            raise BadRecord(f"has a turn of the {role}'s with no content. Fill or remove it.")
        return (role, text, more) if more else (role, text), is_call

    def _attached(self, turn: dict[Column, Any]) -> str:
        """Takes the pictures that a turn has beside its content, and gives their marks."""
        if self.pictures is None:
            return ""
        cells = [turn.pop(key, None) for key in ("image", "images")]
        found = [one for cell in cells if cell for one in (cell if type(cell) is list else [cell])]
        self.pictures += [{"image": one} for one in found]
        return PICTURE * len(found)

    def _other_fields(
        self, turn: Mapping[Column, Any], role: str, where: str, more: dict[str, Any]
    ) -> list[str]:
        """Puts what a turn has besides its role and content into `more`. Returns what it read."""
        refuse_media_fields(turn, self.ignore_image)
        read = [key for key in _PASSED_ON if key in turn]
        more |= {key: text for key in read if (text := text_of(turn, [key]))}
        for flag in sorted(TURN_FLAGS.intersection(turn)):
            is_on = turn_flag(turn, flag)
            # No other role is scored, so a flag that asks for that is named as unused.
            if is_on is False or (is_on and role == "assistant"):
                read.append(flag)
            if is_on is False and role == "assistant":
                more[UNSCORED] = True
        if role != "assistant":
            return read
        if isinstance(turn.get(key := _first(_REASONING, turn)), str):
            read.append(key)
            if reasoning := text_of(turn, [key]):
                _add_reasoning(more, reasoning)
                more[key] = more["reasoning_content"]  # Some templates read one name, some another.
        for key in _CALLS:
            if key in turn:
                read.append(key)
                _add_calls(more, read_calls(turn[key], f"{where}.{key}.*", self.unused))
        return read

    def _content(
        self, turn: Mapping[Column, Any], key: str, role: str, where: str, more: dict[str, Any]
    ) -> str:
        content = turn.get(key)
        if not isinstance(content, (list, dict)):
            return text_of(turn, [key])
        if role == "tool" and not _is_parts(content):
            return json.dumps(plain_json(content, "a tool's result"), ensure_ascii=False)
        parts = content if isinstance(content, list) else [content]
        return "".join(self._part(part, role, f"{where}.*", more) for part in parts)

    def _part(self, value: Any, role: str, where: str, more: dict[str, Any]) -> str:
        """A part's text. Reasoning and calls go into `more`."""
        if isinstance(value, str):
            return text_of({"text": value}, ["text"])
        part = fields_of(value, _KNOWN, "has a part of a turn that is")
        kind = text_of(part, ["type"]).casefold()
        if self.pictures is not None and is_picture(part):
            self.pictures.append(part)
            return PICTURE
        refuse_media_fields(part, self.ignore_image)
        if refuse_media(kind, self.ignore_image) or is_picture(part):
            self.unused.add(f"{where}.image")
            return ""
        if role == "assistant" and kind in _CALLS:
            _add_calls(more, read_calls(part.pop("value", value), where, self.unused))
            if "value" in value:
                self._name_others(value, part, {"type"}, where)
            return ""
        is_reasoning = role == "assistant" and kind in _REASONING
        key = _first(("text", "value", "content", *(_REASONING if is_reasoning else ())), part)
        if key not in part:
            raise BadRecord(
                f"has a part of a turn with no text: {value!r:.80}. Remove it, or write it as "
                '{"type": "text", "text": "..."}.'
            )
        marks = TURN_FLAGS.intersection(part) if role == "assistant" else frozenset()
        flags = [flag for flag in marks if turn_flag(part, flag) is not None]
        if not all(turn_flag(part, flag) for flag in flags):
            raise BadRecord(
                "has a part of an answer that is marked as not scored. A turn is scored whole or "
                "not at all: move the mark to the turn, or remove it."
            )
        read = {key, *flags, "type"} if is_reasoning or "text" in kind else {key, *flags}
        self._name_others(value, part, read, where)
        if is_reasoning:
            _add_reasoning(more, text_of(part, [key]))
            return ""
        return text_of(part, [key])

    def _name_others(
        self, value: Any, fields: Mapping[Column, Any], read: Set[Column], where: str
    ) -> None:
        self.unused.update(f"{where}.{name}" for name in other_names(value, fields, read))


def _plain_turn(value: Any) -> Turn | None:
    """A turn that is just a usual role and some text. Most are, and this way is quick."""
    if not (isinstance(value, dict) and len(value) == 2):
        return None
    role_key, key = ("role", "content") if "role" in value else ("from", "value")
    name, text = value.get(role_key), value.get(key)
    if isinstance(name, str) and name in _ROLES and name not in _CALLS and isinstance(text, str):
        return (_ROLES[name], text_of(value, [key])) if text.strip() else None
    return None


def _first(keys: tuple[str, ...], fields: Mapping[Column, Any]) -> str:
    """The first of `keys` that is in `fields`, or else the first of all."""
    for key in keys:
        if key in fields:
            return key
    return keys[0]


def _is_parts(content: Any) -> bool:
    """Whether a tool's result is content in parts, and not just data."""
    marks = ("text", "image", "audio", "video")
    return isinstance(content, list) and all(
        isinstance(part, dict)
        and ("text" in part or any(m in str(part.get("type")) for m in marks))
        for part in content
    )


def _add_reasoning(more: dict[str, Any], text: str) -> None:
    if text:
        more["reasoning_content"] = more.get("reasoning_content", "") + text


def _add_calls(more: dict[str, Any], calls: list[dict[str, Any]]) -> None:
    if calls:
        more.setdefault("tool_calls", []).extend(calls)
