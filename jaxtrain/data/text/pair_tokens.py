"""Preference pairs, tokenized once into the cache."""

import array
import collections
import hashlib
import itertools
import json
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.cache import cached
from jaxtrain.data.files.content import file_digest
from jaxtrain.data.files.paths import format_suffix, name_files
from jaxtrain.data.files.versions import watch
from jaxtrain.data.records.notices import Notices
from jaxtrain.data.records.pairs import Pair, PairLayout
from jaxtrain.data.records.shapes import Layout
from jaxtrain.data.text.pair_rows import PAIR
from jaxtrain.data.text.passages import encode_passages
from jaxtrain.data.text.record_sets import READING, check_task_count, no_records, read_records
from jaxtrain.data.text.record_text import render_record
from jaxtrain.data.text.spec import TaskSpec
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import DataError

logger = logging.getLogger(__name__)

FAULTS = ("", "equal answers", "the chat template splits an answer's turns")
"""Why a pair cannot be learned from, whatever a row's length is; or "" if it can."""


@dataclass(frozen=True)
class PairSet:
    """A task's pairs, in the files' order, and a hash of their text.

    Attributes:
        pairs: An array of `PAIR`, whose "fault" is an index of `FAULTS`.
    """

    folder: Path
    pairs: np.ndarray
    sha256: str


def open_pairs(files: Sequence[Path], spec: TaskSpec, tokenizer: Tokenizer) -> dict[str, PairSet]:
    """The pairs by the value of `task_field`; without one, under "". Tells what was passed over."""
    layout = PairLayout.of(Layout.create(spec.fields, spec.task_field, spec.ignore_image))
    unchanged = watch(files)
    contents = [[format_suffix(file), file_digest(file)] for file in files]
    key = [READING, contents, spec.encoding, repr(layout), spec.skip_bad, tokenizer.fingerprint]
    entry = cached("pairs", key, lambda to: _build(to, files, spec, layout, tokenizer), unchanged)
    Notices(**entry.metadata["notices"]).announce(files)
    for note, count in entry.metadata["notes"].items():
        logger.warning("In %d pair(s) of %s, the chat template %s.", count, name_files(files), note)
    return {
        name: PairSet(entry.folder, np.load(entry.folder / f"{number}.npy"), sha256)
        for number, (name, sha256) in enumerate(entry.metadata["hashes"].items())
    }


def _build(
    folder: Path, files: Sequence[Path], spec: TaskSpec, layout: PairLayout, tokenizer: Tokenizer
) -> dict[str, Any]:
    logger.info("Tokenizing the pairs of %s", name_files(files))
    notices, notes, done = Notices(), collections.Counter[str](), 0
    indexes: dict[str, array.array[int]] = {}
    hashes = {}
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "scored.bin").open("wb") as scored:
        for file, place, task, pair in read_records(files, spec, layout, layout.read_pair, notices):
            if task not in indexes:
                check_task_count(len(indexes) + 1, f"{files[file]} {place}", spec)
                indexes[task], hashes[task] = array.array("q"), hashlib.sha256()
            try:
                ids, flags, fault, remarks = _encode(pair, tokenizer)
            except DataError as error:
                raise DataError(f"cannot tokenize {files[file]} {place}. {error}") from None
            notes.update(remarks)
            tokens.write(np.array(ids[0] + ids[1], "<i4").tobytes())
            scored.write(np.array(flags[0] + flags[1], "?").tobytes())
            indexes[task].extend((done, done + len(ids[0]), *_sizes(ids, flags)))
            indexes[task].extend((FAULTS.index(fault), pair.chosen.format == "chat"))
            hashes[task].update(json.dumps([side.stored for side in pair]).encode())
            done += len(ids[0]) + len(ids[1])
    if not indexes:
        raise no_records(files, notices)
    for number, index in enumerate(indexes.values()):
        np.save(folder / f"{number}.npy", np.frombuffer(index, PAIR))
    return {
        "notices": asdict(notices),
        "notes": dict(notes),
        "hashes": {task: sha256.hexdigest() for task, sha256 in hashes.items()},
    }


def _sizes(ids: list[list[int]], flags: list[list[bool]]) -> list[int]:
    """The "lengths", "scored" and "shared" of a `PAIR`."""
    chosen, rejected = (side[:-1] for side in ids)
    shortest = min(len(chosen), len(rejected))
    shared = next((n for n in range(shortest) if chosen[n] != rejected[n]), shortest)
    return [len(chosen), len(rejected), *(sum(side[1:]) for side in flags), shared]


def _encode(
    pair: Pair, tokenizer: Tokenizer
) -> tuple[list[list[int]], list[list[bool]], str, list[str]]:
    """Each side's ids and whether each is scored; the pair's fault; and its template's notes."""
    ids, flags = [], []
    rendered = [render_record(record, tokenizer) for record in pair]
    for side in rendered:
        passage = side.passages[0]
        encoded = encode_passages(tokenizer, [passage])
        ids.append(list(itertools.chain.from_iterable(encoded)))
        flags.append(
            [p.scored for p, run in zip(passage.pieces, encoded, strict=True) for _ in run]
        )
    fault = ""
    if any(len(side.passages) > 1 for side in rendered):
        fault = "the chat template splits an answer's turns"
    elif ids[0] == ids[1]:
        fault = "equal answers"
    return ids, flags, fault, sorted({note for side in rendered for note in side.notes})
