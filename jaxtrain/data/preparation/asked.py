"""Rows of one prompt each, which the model is to answer, with the records that they come from."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxtrain.data.preparation.examples import Examples, Questions, Tokens, with_records
from jaxtrain.data.preparation.layout import LaidOut, RowLayout, scored_pieces
from jaxtrain.data.preparation.reading import Found
from jaxtrain.data.preparation.spec import Part, Parts, TaskSpec
from jaxtrain.data.records.references import as_json
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.storage.arrays import ArrayWriter
from jaxtrain.storage.cache import CacheEntry


@dataclasses.dataclass(frozen=True)
class PromptRows:
    """A row has a `prompt`, `[seq_len]`, its `prompt_length`, and its `record` as JSON text.

    That has the record's `task`, its `source`, its `prompt` as a text or as messages, its true
    answers as `references`, and all its `fields`.
    """

    questions: Questions
    records: Sequence[str]
    seq_len: int

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> dict[str, Any]:
        record, ids = self.records[index], self.questions.prompt(index).ids
        prompt = np.pad(np.array(ids, np.int32), (0, self.seq_len - len(ids)))
        return {"prompt": prompt, "prompt_length": np.int32(len(ids)), "record": record}


@dataclasses.dataclass(frozen=True)
class Asked(RowLayout):
    """No prompt is cut. Its parts have no rows until `with_prompt_rows`."""

    needs_answers = False

    def reader_options(self, spec: TaskSpec) -> dict[str, bool]:
        return dict.fromkeys(("answer_lists", "optional_answers", "all_columns"), True)

    def lay_out(
        self, examples: Examples, seq_len: int, spec: TaskSpec, writer: ArrayWriter
    ) -> LaidOut:
        lengths = examples.prompt[self.is_question(examples, None, seq_len)]
        others, tokens = len(examples.firsts) - len(lengths), int(lengths.sum())
        return LaidOut(tokens, tokens, 0, {"no prompt": others} if others else {})

    def rows(self, tokens: Tokens, entry: CacheEntry, seq_len: int, spec: TaskSpec) -> None:
        return None

    def alike(self, parts: Sequence[Any]) -> list[Any]:
        return list(parts)

    def describe(self, rows: PromptRows, tokenizer: Tokenizer | None) -> dict[str, Any]:
        first, *rest = rows.questions.prompt(0).ids
        return {"example": scored_pieces(first, rest, [False] * len(rest), tokenizer)}


def with_prompt_rows(tasks: dict[str, Parts]) -> dict[str, Parts]:
    """The tasks with `PromptRows` of one length. A fingerprint then covers every field."""
    sides = [{name: parts[side] for name, parts in tasks.items()} for side in (0, 1)]
    lengths = (p.questions.examples.prompt.max(initial=1) for s in sides for p in s.values() if p)
    seq_len = -(-int(max(lengths)) // 8) * 8

    def filled(parts: dict[str, Part | None]) -> dict[str, Any]:
        questions = {name: part.questions for name, part in parts.items() if part}
        records = {name: list[str]() for name in questions}
        hashes = {name: hashlib.sha256() for name in questions}
        for task, _, where, found in with_records(questions):
            described = _described(found)
            records[task].append(as_json({"task": task, "source": where, **described}))
            hashes[task].update(json.dumps(described["fields"], default=str).encode())
        return {
            name: part
            and dataclasses.replace(
                part,
                rows=PromptRows(part.questions, records[name], seq_len),
                fingerprint=f"{part.fingerprint}-{hashes[name].hexdigest()[:16]}",
            )
            for name, part in parts.items()
        }

    train, val = map(filled, sides)
    return {name: Parts(train[name], val[name]) for name in tasks}


def _described(found: Found) -> dict[str, Any]:
    record = found.as_read
    question, answer = record.last_exchange
    return {
        "prompt": record.messages[:-1] if record.format == "chat" else question,
        "references": [answer] if found.references is None else list(found.references),
        "fields": found.fields,
    }
