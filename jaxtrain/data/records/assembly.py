"""Puts a row's fields together as a `Record`, once it is known which field is which part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from jaxtrain.data.records.fields import Column, shown, text_of
from jaxtrain.data.records.json_files import parse
from jaxtrain.data.records.lines import BadRecord
from jaxtrain.data.records.record import Record
from jaxtrain.data.records.tools import read_tools
from jaxtrain.data.records.turns import Turn, TurnReader, as_context, is_scored, is_turns

Shape = Mapping[str, Sequence[Column]]
"""The columns that make up each part of a record."""

Side = Literal["chosen", "rejected"]
"""Which answer of a preference record is read."""

Said = str | list[Turn]
"""A prompt or an answer: plain text, or turns."""

_CUE = "\n\nAssistant: "


@dataclass
class Assembly:
    """One row on its way to a record. `shape` has just the parts and columns that the row has.

    With `optional_answers`, a missing answer is an empty one, and sets `is_unanswered`.
    """

    row: Mapping[Column, Any]
    shape: Shape
    reader: TurnReader
    as_format_2: bool
    optional_answers: bool = False
    is_unanswered: bool = False

    def record(self, side: Side) -> Record | None:
        """The record; None if it is a chat whose answers are all marked as not scored."""
        if "text" in self.shape:
            return Record("text", self._filled(text_of(self.row, self.shape["text"]), "text"))
        if "messages" in self.shape:
            return self._from_messages(side)
        if "chosen" in self.shape:
            return self._from_preference(self._prompt(), side)
        prompt = self._prompt()
        answer = self._said("completion", prompt) if "completion" in self.shape else ""
        if self.optional_answers and isinstance(answer, str) and not answer.strip():
            return self._unanswered(prompt)
        return self._from_pair(prompt, answer, "completion")

    def _unanswered(self, prompt: Said) -> Record:
        if not (turns := _as_turns(prompt, "user")):
            raise BadRecord("has neither a prompt nor an answer. Fill or remove it.")
        self.is_unanswered, opening, tools = True, self._opening(turns), self._tools(turns)
        if isinstance(prompt, str) and not (opening or tools):
            return Record("completion", (prompt, ""))
        return Record("chat", [*opening, *as_context(turns), ("assistant", "")], tools or None)

    def _from_messages(self, side: Side) -> Record | None:
        turns = self._turns("messages")
        is_open = not turns or turns[-1][0] != "assistant"
        if "chosen" in self.shape and is_open:
            return self._from_preference(turns, side)
        if not is_open and self._has_other_answer(turns, side):
            return self._from_preference(turns if self.as_format_2 else turns[:-1], side)
        self._pass_over("chosen", "rejected")
        if is_open and self.optional_answers:
            return self._unanswered(turns)
        return self._chat(self._opening(turns) + turns)

    def _has_other_answer(self, turns: list[Turn], side: Side) -> bool:
        """Whether a whole chat has, beside it, a preferred answer that is not its own."""
        if side not in self.shape or (self.as_format_2 and "chosen" not in self.shape):
            return False
        if is_turns(value := self.row[self.shape[side][0]]):
            return self._turns(side)[-1][:2] != turns[-1][:2]
        if self.as_format_2 or "rejected" not in self.shape or not isinstance(value, str):
            return False
        return text_of(self.row, self.shape[side]) != turns[-1][1]

    def _from_preference(self, prompt: Said, side: Side) -> Record | None:
        other: Side = "rejected" if side == "chosen" else "chosen"
        if side not in self.shape:
            raise BadRecord(f"has no {side!r} answer. Add one, or remove the record.")
        self._pass_over(other)
        answer = self._said(side, prompt)
        if isinstance(answer, str):
            if not prompt and other in self.shape:
                prompt, answer = _split_text(answer, text_of(self.row, self.shape[other]))
        elif any(turn[0] == "user" for turn in answer):  # It repeats the prompt.
            start = 1 + max(n for n, turn in enumerate(answer) if turn[0] == "user")
            given = _as_turns(prompt, "user")
            told = {turn[1] for turn in answer}
            system = [turn for turn in given if turn[0] == "system" and turn[1] not in told]
            if any(turn[1] not in told for turn in given if turn[0] != "system"):
                self._pass_over("messages", "context", "prompt", "input")
            prompt, answer = system + answer[:start], answer[start:]
        return self._from_pair(prompt, answer, side)

    def _from_pair(self, prompt: Said, answer: Said, part: str) -> Record | None:
        if isinstance(answer, str):
            self._filled(answer, part)
        turns = _as_turns(prompt, "user")
        opening = self._opening(turns)
        is_plain = isinstance(prompt, str) and isinstance(answer, str)
        if is_plain and not opening and not self._tools(turns):
            return Record("completion", (prompt, answer))
        answers = _as_turns(answer, "assistant")
        if not any(turn[0] == "assistant" for turn in answers):
            name = shown(self.shape[part][0])
            raise BadRecord(f"has no turn of the assistant's in {name}. Add one, or remove it.")
        return self._chat(opening + as_context(turns) + answers)

    def _chat(self, turns: list[Turn]) -> Record | None:
        end = len(turns)
        while end and not is_scored(turns[end - 1]):
            end -= 1
        if not end:
            if any(turn[0] == "assistant" for turn in turns):
                return None
            raise BadRecord("has no turn of the assistant's, so nothing to learn. Remove it.")
        if end < len(turns):
            self.reader.unused.add("turns after the last scored answer")
        return Record("chat", turns[:end], self._tools(turns) or None)

    def _prompt(self) -> Said:
        prompt = self.shape.get("prompt", ())
        if prompt and _holds_turns(self.row[prompt[0]], "["):
            self._pass_over("context", "input")
            return self._turns("prompt")
        columns = [*self.shape.get("context", ()), *prompt, *self.shape.get("input", ())]
        return text_of(self.row, columns, may_be_lists=True)

    def _said(self, part: str, prompt: Said) -> Said:
        """An answer. After a prompt of plain text, JSON text is an answer like any other."""
        value = self.row[self.shape[part][0]]
        is_text = isinstance(value, str) and isinstance(prompt, str) and prompt
        if not is_text and _holds_turns(value, "[{"):
            return self._turns(part)
        return text_of(self.row, self.shape[part])

    def _turns(self, part: str) -> list[Turn]:
        turns = []
        for column in self.shape[part]:
            turns += self.reader.turns(self.row[column], column)
        return turns

    def _opening(self, turns: list[Turn]) -> list[Turn]:
        """The system prompt and the history, which come before `turns`."""
        opening: list[Turn] = []
        if "system" in self.shape:
            system = text_of(self.row, self.shape["system"])
            if system and turns[:1] != [("system", system)]:
                opening.append(("system", system))
        for column in self.shape.get("history", ()):
            opening += self.reader.history(self.row[column], column)
        return opening

    def _tools(self, turns: list[Turn]) -> list[dict[str, Any]]:
        tools = []
        for column in self.shape.get("tools", ()):
            found = read_tools(self.row[column])
            if found is None or (found and _lists_tools(turns)):
                self.reader.unused.add(str(column))
            else:
                tools += found
        return tools

    def _filled(self, text: str, part: str) -> str:
        if not text.strip():
            name = shown(self.shape[part][0])
            raise BadRecord(f"has an empty {name}, so nothing to learn. Fill or remove it.")
        return text

    def _pass_over(self, *parts: str) -> None:
        for part in parts:
            self.reader.unused.update(map(str, self.shape.get(part, ())))


def _holds_turns(value: Any, brackets: str) -> bool:
    """Whether `value` is turns, or their JSON in a table's cell, opened by one of `brackets`."""
    if isinstance(value, str):
        if not (value[:1] in brackets and ('"content"' in value or '"value"' in value)):
            return False
        value = parse(value)
    return is_turns(value)


def _as_turns(said: Said, role: str) -> list[Turn]:
    if isinstance(said, str):
        return [(role, said)] if said else []
    return said


def _lists_tools(turns: list[Turn]) -> bool:
    """Whether the system prompt already spells out the tools, as in Hermes's files."""
    return bool(turns) and turns[0][0] == "system" and "</tools>" in turns[0][1]


def _split_text(text: str, other: str) -> tuple[str, str]:
    """The prompt that two whole texts share, and the rest of the first."""
    differences = (n for n, (a, b) in enumerate(zip(text, other, strict=False)) if a != b)
    shared = text[: next(differences, min(len(text), len(other)))]
    mark = _CUE if _CUE in shared else " "
    start = shared.rfind(mark) + len(mark) if mark in shared else 0
    return text[:start], text[start:]
