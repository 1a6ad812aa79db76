"""Decides whether a command's output, and a finished run, are right."""

import json
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.tensorflow_stub.pywrap_tensorflow import masked_crc32c

Entry = tuple[Any, str, Any]
"""A logged value: its step, its key and the value."""

_MEASURED = ("perf/", "memory/")
_TRACEBACK = re.compile(r"Traceback \(most recent call last\)|Exception ignored|Fatal Python error")


class Failure(Exception):
    """A broken promise: a wrong result, a traceback, lost work, a hang, a wrong ending."""

    def __init__(self, promise: str, detail: str) -> None:
        super().__init__(f"{promise}: {detail}")


@dataclass
class Outcome:
    """All that two runs of one config must have in common."""

    weights: dict[str, Any]
    """For `latest` and `best`, the hash of each array; or the error that refused to load it."""
    logs: dict[str, list[Entry]]
    files: dict[str, bytes]


@dataclass
class Excuses:
    """What the campaign destroyed the only copy of, in files that a message has named."""

    lost: set[tuple[str, Entry]] = field(default_factory=set)
    forged: set[tuple[str, Entry]] = field(default_factory=set)
    checkpoints: set[str] = field(default_factory=set)


def check_output(output: str) -> None:
    if found := _TRACEBACK.search(output):
        first, *rest = output[found.start() :].splitlines()
        cause = next((line for line in rest if not line.startswith(" ")), first)
        raise Failure("traceback", cause[:300])


def check_nothing_lost(step: int, owed: int, what: str) -> None:
    if step < owed:
        raise Failure("lost work", f"{what} is step {step}, but step {owed} was due")


def says(output: str, label: str, names: Collection[str]) -> bool:
    """Whether a warning or error, with its indented lines, has one of `names` as whole words."""
    messages = re.findall(rf"(?m)^{label}: .*(?:\n[ \t].*)*", output)
    return any(re.search(rf"{re.escape(name)}(?!\w)", text) for text in messages for name in names)


def check_outcome(found: Outcome, expected: Outcome, excuses: Excuses) -> None:
    for which, arrays in expected.weights.items():
        ours = found.weights[which]
        if isinstance(ours, str):
            if not says(ours, "error", excuses.checkpoints):
                raise Failure("lost work", f"the {which} checkpoint does not load: {ours}")
        elif ours != arrays:
            names = sorted(name for name in {*ours, *arrays} if ours.get(name) != arrays.get(name))
            raise Failure("wrong result", f"{len(names)} {which} weights differ, first {names[0]}")
    for log, entries in expected.logs.items():
        _check_log(log, found.logs[log], entries, excuses)
    for name in {*found.files, *expected.files}:
        if found.files.get(name) != expected.files.get(name):
            raise Failure("wrong result", f"{name} differs")


def _check_log(log: str, found: list[Entry], expected: list[Entry], excuses: Excuses) -> None:
    for entry in Counter(found) - Counter(expected):
        if (log, entry) not in excuses.forged:
            fault = "twice" if entry in expected else "wrongly"
            raise Failure("wrong result", f"{log} holds {entry!s:.200} {fault}")
    for entry in Counter(expected) - Counter(found):
        if (log, entry) not in excuses.lost:
            raise Failure("wrong result", f"{log} lacks {entry}")
    both = set(found) & set(expected)
    if [entry for entry in found if entry in both] != [e for e in expected if e in both]:
        raise Failure("wrong result", f"{log} is out of order")


def read_logs(files: Mapping[str, bytes]) -> dict[str, list[Entry]]:
    """What a run's files, by their names in its folder, have logged."""
    events = [name for name in sorted(files) if re.match(r"tensorboard/[^/]*tfevents", name)]
    logs = {
        "metrics.jsonl": _json_entries(files.get("metrics.jsonl", b"")),
        "tensorboard": [entry for name in events for entry in _event_entries(files[name])],
    }
    return {
        log: [entry for entry in entries if not entry[1].startswith(_MEASURED)]
        for log, entries in logs.items()
    }


def _json_entries(data: bytes) -> list[Entry]:
    entries: list[Entry] = []
    for line in data.splitlines():
        try:
            values = json.loads(line)
            step = values.pop("step")
            entries += [(step, key, value) for key, value in values.items()]
        except (ValueError, KeyError):
            entries.append((None, "an unreadable line", line))
    return entries


def _event_entries(data: bytes) -> list[Entry]:
    """Every record up to the first damaged one. A viewer stops there too, but hides repeats."""

    def is_whole(start: int, size: int) -> bool:
        end = start + size
        if end + 4 > len(data):
            return False
        return masked_crc32c(data[start:end]) == int.from_bytes(data[end : end + 4], "little")

    entries, place = [], 0
    while is_whole(place, 8):
        size = int.from_bytes(data[place : place + 8], "little")
        if not is_whole(place + 12, size):
            break
        event = Event.FromString(data[place + 12 : place + 12 + size])
        entries += [(event.step, value.tag, value.simple_value) for value in event.summary.value]
        place += size + 16
    return entries
