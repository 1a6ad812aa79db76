"""Reads a row as a preference: two records that share their prompt."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxtrain.data.records.fields import Column, it_has
from jaxtrain.data.records.lines import BadRecord
from jaxtrain.data.records.record import UNSCORED, Record
from jaxtrain.data.records.shapes import Reading, RecordReader
from jaxtrain.data.records.turns import Turn, as_context
from jaxtrain.errors import ConfigError

_ADVICE = "Set `fields` to its own names, such as {prompt: query, chosen: good, rejected: bad}."


class PairReader(RecordReader):
    """Reads records that have a `rejected` side. What follows the shared start is scored."""

    @classmethod
    def of(cls, reader: RecordReader) -> "PairReader":
        """The shapes of `reader` that have two answers."""
        shapes = [shape for shape in reader.shapes if "rejected" in shape]
        if not shapes:
            raise ConfigError(f"fields names no chosen and rejected answer. {_ADVICE}")
        return cls(shapes, *(getattr(reader, f.name) for f in dataclasses.fields(reader)[1:]))

    def describe(self) -> str:
        return super().describe() if len(self.shapes) == 1 else "chosen+rejected"

    def missing(self, row: Mapping[Column, Any]) -> str:
        return f"is no pair: it lacks {self.describe()} {it_has(row)}. {_ADVICE}"

    def read(self, value: Any) -> Reading | None:
        chosen, rejected = self._read(value, "chosen"), self._read(value, "rejected")
        if chosen is None or rejected is None:
            return None
        if chosen.record is None or rejected.record is None:
            why = chosen.left_out or rejected.left_out
            return Reading(chosen.task, None, chosen.read, set(), why)
        has_own_answer = not self.as_format_2 and self._has("messages", chosen)
        for side in ("chosen", "rejected")[has_own_answer:]:
            if not self._has(side, chosen):
                raise BadRecord(f"has no {side!r} answer. Add one, or remove the record.")
        better, worse = _paired(chosen.record, rejected.record)
        unused = chosen.unused & rejected.unused
        if better != worse:  # A side that repeats `messages` was read from there.
            unused -= {"chosen", "rejected"}
        return chosen._replace(record=better._replace(rejected=worse), unused=unused)

    def _has(self, part: str, reading: Reading) -> bool:
        return not reading.read.isdisjoint(c for shape in self.shapes for c in shape.get(part, ()))


def _paired(chosen: Record, rejected: Record) -> tuple[Record, Record]:
    if chosen.format != rejected.format:
        raise BadRecord("has one answer as text and the other as turns. Give both in one form.")
    if chosen.format != "chat":
        return chosen, rejected
    ours, theirs = chosen.messages, rejected.messages
    last = min(len(ours), len(theirs)) - 1
    start = next((turn for turn in range(last) if ours[turn] != theirs[turn]), last)
    if {ours[start]["role"], theirs[start]["role"]} != {"assistant"}:
        raise BadRecord(
            f"has two chats that part at turn {start + 1}, which is no answer in both, so they "
            "have no prompt in common. Repair or remove the record."
        )
    return _scored_from(start, chosen), _scored_from(start, rejected)


def _scored_from(start: int, chat: Record) -> Record:
    turns = list(chat.content)
    return chat._replace(content=as_context(turns[:start]) + list(map(_scored, turns[start:])))


def _scored(turn: Turn) -> Turn:
    more = {key: x for extras in turn[2:] for key, x in extras.items() if key != UNSCORED}
    return (*turn[:2], more) if more else turn[:2]
