"""From the files of preference tasks to rows of pairs, with a count of those that are left out."""

import collections
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jaxtrain.data.cache import digest
from jaxtrain.data.files.paths import name_files
from jaxtrain.data.held_out import draw_held_out
from jaxtrain.data.records.notices import with_counts
from jaxtrain.data.records.readers import RECORD_SUFFIXES
from jaxtrain.data.task_errors import check_tasks, naming
from jaxtrain.data.text.pair_rows import PairRows, Widths
from jaxtrain.data.text.pair_tokens import FAULTS, PairSet, open_pairs
from jaxtrain.data.text.record_sets import check_validation_tasks
from jaxtrain.data.text.spec import TaskSpec
from jaxtrain.data.text.task_files import evaluation_files, kind_of, training_files
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError, DataError, one_line

logger = logging.getLogger(__name__)

_TOO_LONG = "too long"


@dataclass(frozen=True)
class PairPart:
    """The training or the validation part of a task.

    Attributes:
        left_out: The number of pairs that are not among the rows, by reason.
        longest: The tokens of the longest side, kept or not.
        formats: How many of the rows are a "chat", and how many a "completion".
    """

    rows: PairRows
    fingerprint: str
    left_out: dict[str, int]
    longest: int
    formats: collections.Counter[str]


@dataclass(frozen=True)
class PairTask:
    """`source` names the spec, which differs from the task's name only under `task_field`."""

    source: str
    train: PairPart
    val: PairPart | None


def pair_tasks(
    specs: Sequence[TaskSpec],
    tokenizer: Tokenizer | None,
    *,
    seq_len: int,
    val_fraction: float,
    seed: int,
) -> dict[str, PairTask]:
    """The tasks by name. Rows are padded to the longest pair whose sides fit `seq_len` targets.

    The pairs that are held out are the records that `prepare_tasks` would hold out.
    """
    check_tasks(specs, val_fraction)
    tasks: dict[str, PairTask] = {}
    for spec in specs:
        with naming(spec.name):
            for name, (train, val) in _split(spec, tokenizer, val_fraction, seed).items():
                if name in tasks:
                    raise ConfigError(f"two tasks have the name {name!r}. Rename one.")
                tasks[name] = PairTask(
                    spec.name,
                    _required(_part(train, seq_len, name, "training"), name, seq_len),
                    _part(val, seq_len, name, "validation") if val else None,
                )
    parts = [part for task in tasks.values() for part in (task.train, task.val) if part]
    widths = Widths.fitting(np.concatenate([part.rows.pairs for part in parts]))

    def padded(part: PairPart) -> PairPart:
        return replace(part, rows=replace(part.rows, widths=widths))

    for name, task in tasks.items():
        if val_fraction and not (task.val and len(task.val.rows)):
            logger.warning("tasks.%s has no pair to validate on.", one_line(name))
    return {
        name: PairTask(task.source, padded(task.train), padded(task.val) if task.val else None)
        for name, task in tasks.items()
    }


def whole_pair_task(spec: TaskSpec, tokenizer: Tokenizer | None, seq_len: int) -> PairPart:
    """All of `spec.path`, to evaluate on. Of a folder with splits, that is the held-out one."""
    files = evaluation_files(spec.path)
    files.announce(spec.name)
    (pairs,) = _open(files.val, replace(spec, task_field=None), tokenizer).values()
    return _required(_part(pairs, seq_len, spec.name, "validation"), spec.name, seq_len)


def _open(files: Sequence[Path], spec: TaskSpec, tokenizer: Tokenizer | None) -> dict[str, PairSet]:
    if others := [file for file in files if kind_of(file) != "records"]:
        raise DataError(
            f"{name_files(others)} cannot hold pairs of a chosen and a rejected answer. The name "
            f"of a file of records ends in one of: {' '.join(RECORD_SUFFIXES)}"
        )
    if tokenizer is None or tokenizer.eot_id is None:
        raise ConfigError(
            "Pairs need a tokenizer with an end-of-text token, such as <|endoftext|> or </s>."
        )
    return open_pairs(files, spec, tokenizer)


def _split(
    spec: TaskSpec, tokenizer: Tokenizer | None, val_fraction: float, seed: int
) -> dict[str, tuple[PairSet, PairSet | None]]:
    """The training and validation pairs of each of a spec's tasks."""
    files = training_files(spec.path, spec.val_path)
    files.announce(spec.name)
    training = _open(files.train, spec, tokenizer)
    validation = _open(files.val, spec, tokenizer) if files.val else {}
    check_validation_tasks(validation, training, files.val, files.train)
    if validation:
        return {name or spec.name: (one, validation.get(name)) for name, one in training.items()}
    tasks = {}
    for name, one in training.items():
        kept, drawn = draw_held_out(len(one.pairs), val_fraction, seed)
        train, val = (
            PairSet(one.folder, one.pairs[chosen], digest([one.sha256, drawn.tolist(), what]))
            for chosen, what in ((kept, "train"), (drawn, "val"))
        )
        tasks[name or spec.name] = train, val if len(drawn) else None
    return tasks


def _part(found: PairSet, seq_len: int, name: str, what: str) -> PairPart:
    """No pair is cut: the likelihood of half an answer says little of the whole."""
    faults, targets = found.pairs["fault"], found.pairs["lengths"].max(1)
    counts = {why: int((faults == number).sum()) for number, why in enumerate(FAULTS) if why}
    counts[_TOO_LONG] = int(((faults == 0) & (targets > seq_len)).sum())
    left_out = {why: count for why, count in counts.items() if count}
    longest, is_kept = int(targets.max()), (faults == 0) & (targets <= seq_len)
    if left_out:
        lengths = f" The longest needs data.seq_len={longest}; it is {seq_len}."
        logger.warning(
            "tasks.%s: of %d %s pairs, %d are left out: %s.%s",
            *(one_line(name), len(faults), what, sum(left_out.values()), with_counts(left_out)),
            lengths if _TOO_LONG in left_out else "",
        )
    rows = PairRows(found.folder, found.pairs[is_kept], Widths.fitting(found.pairs[is_kept]))
    chats = int(np.count_nonzero(rows.pairs["chat"]))
    formats = collections.Counter(chat=chats, completion=len(rows) - chats)
    return PairPart(rows, found.sha256, left_out, longest, formats)


def _required(part: PairPart, name: str, seq_len: int) -> PairPart:
    if not len(part.rows):
        advice = f"Raise data.seq_len from {seq_len}" if _TOO_LONG in part.left_out else "Add pairs"
        raise DataError(
            f"every pair of {name!r} is left out: {with_counts(part.left_out)}. {advice}."
        )
    return part
