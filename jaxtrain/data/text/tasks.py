"""From the files of a language model's tasks to a tokenizer and rows.

To add a format, write a class shaped like `TextTask`, and name its suffixes in `task_files.py`.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from jaxtrain.data.files.paths import name_files
from jaxtrain.data.records.readers import RECORD_SUFFIXES
from jaxtrain.data.task_errors import check_tasks, naming
from jaxtrain.data.text.record_task import RecordTask, open_record_tasks
from jaxtrain.data.text.spec import DEFAULT_SEQ_LEN, Part, RecordCounts, Rows, TaskSpec
from jaxtrain.data.text.task_files import evaluation_files, kind_of, training_files
from jaxtrain.data.text.text_task import TextTask
from jaxtrain.data.text.token_task import TokenTask
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.data.tokenizer.vocabulary import train_tokenizer
from jaxtrain.errors import ConfigError, DataError, one_line

logger = logging.getLogger(__name__)

_Task = TextTask | TokenTask | RecordTask


@dataclass(frozen=True)
class TaskInfo:
    """The sizes and fingerprints of a prepared task.

    The fingerprints hash the content and the split, whatever the files' names, encodings and line
    ends. The token counts are of scored targets. Absent validation data gives None and 0.
    `source` names the spec, which differs from the task's name only under `task_field`. `skipped`
    counts the bad records in that spec's files, for the first of its tasks.
    """

    fingerprint: str
    val_fingerprint: str | None
    train_tokens: int
    val_tokens: int
    source: str
    records: RecordCounts | None
    val_records: RecordCounts | None
    skipped: int


@dataclass(frozen=True)
class PreparedTasks:
    """Rows by task name. `val` leaves out the tasks that have no validation data."""

    train: dict[str, Rows]
    val: dict[str, Rows]
    seq_len: int
    vocab_size: int
    info: dict[str, TaskInfo]


def make_tokenizer(
    specs: Sequence[TaskSpec], *, kind: str, vocab_size: int, val_fraction: float, seed: int = 0
) -> Tokenizer | None:
    """Trains a tokenizer on the tasks' text, or finds it in the cache. None if there is no text.

    `kind` is "bpe", which never sees held-out text; "char", which covers all text; or "byte".
    `vocab_size` is for BPE alone. `val_fraction` and `seed` must be those of `prepare_tasks`.
    """
    opened = _open_tasks(specs, val_fraction, seed, announce=False).values()
    texts = [task.texts for _, task in opened if task.texts]
    if not texts:
        return None
    if kind == "char":  # It could not encode a character that only held-out text has.
        corpora = [corpus for pair in texts for corpus in pair]
    else:
        corpora = [train for train, _ in texts]
    return train_tokenizer(kind, corpora, vocab_size)


def prepare_tasks(
    specs: Sequence[TaskSpec],
    tokenizer: Tokenizer | None,
    *,
    seq_len: int | None,
    val_fraction: float,
    seed: int,
) -> PreparedTasks:
    """Turns each task into memory-mapped rows, doing only the work that the cache lacks.

    Args:
        specs: The tasks.
        tokenizer: May be None if every task is ready-made tokens.
        seq_len: Targets in a row. None means those of the widest padded matrix, else 512.
        val_fraction: The share held out of each task that has no validation files.
        seed: Draws the held-out records, and rows of a matrix.

    Raises:
        DataError: A file is missing, empty, binary or too short, or holds an impossible id or
            a bad record.
    """
    if seq_len is not None and seq_len < 1:
        raise ConfigError(f"data.seq_len is {seq_len}. It must be at least 1.")
    opened = _open_tasks(specs, val_fraction, seed)
    tasks = [task for _, task in opened.values()]
    if seq_len is None:
        seq_len = max(task.natural_seq_len or 0 for task in tasks) or DEFAULT_SEQ_LEN
    largest_id = max(task.largest_id or 0 for task in tasks)
    vocab_size = tokenizer.vocab_size if tokenizer else largest_id + 1
    # The rows of a batch need the same keys, but attention is quicker without segments.
    segmented = any(isinstance(task, RecordTask) and task.pack for task in tasks)
    prepared = PreparedTasks({}, {}, seq_len, vocab_size, {})
    for name, (spec, task) in opened.items():
        with naming(spec.name):
            train, found = task.prepare(tokenizer, seq_len, seed)
            task.check_trainable(train)
            val = _usable(found, name, spec, is_expected=bool(val_fraction or spec.val_path))
        prepared.train[name] = replace(train.rows, segmented=segmented)
        if val:
            prepared.val[name] = replace(val.rows, segmented=segmented)
        prepared.info[name] = TaskInfo(
            fingerprint=train.fingerprint,
            val_fingerprint=val.fingerprint if val else None,
            train_tokens=train.targets,
            val_tokens=val.targets if val else 0,
            source=spec.name,
            records=train.records,
            val_records=found.records if found else None,
            skipped=task.skipped if isinstance(task, RecordTask) else 0,
        )
    return prepared


def whole_task(
    spec: TaskSpec, tokenizer: Tokenizer | None, *, seq_len: int, vocab_size: int
) -> Rows:
    """All of `spec.path` as rows to evaluate a model of `vocab_size` on. One target is enough.

    Of a folder with splits, that is the validation split, or else the test split.
    """
    found = evaluation_files(spec.path)
    found.announce(spec.name)
    files = found.val
    (task,) = _open(replace(spec, task_field=None), files, [], 0.0, 0).values()
    part, _ = task.prepare(tokenizer, seq_len, 0)
    if (task.largest_id or 0) >= vocab_size:
        raise DataError(
            f"{name_files(files)} holds the id {task.largest_id}, outside the model's vocabulary "
            f"of {vocab_size}. Give tokens from the tokenizer that the model was trained with."
        )
    if not part.targets:
        raise DataError(f"{name_files(files)} is too short: it has no token to predict.")
    return part.rows


def _open_tasks(
    specs: Sequence[TaskSpec], val_fraction: float, seed: int, announce: bool = True
) -> dict[str, tuple[TaskSpec, _Task]]:
    check_tasks(specs, val_fraction)
    tasks: dict[str, tuple[TaskSpec, _Task]] = {}
    for spec in specs:
        with naming(spec.name):
            files = training_files(spec.path, spec.val_path)
            if announce:
                files.announce(spec.name)
            for name, task in _open(spec, files.train, files.val, val_fraction, seed).items():
                if name in tasks:
                    raise ConfigError(f"two tasks have the name {name!r}. Rename one.")
                tasks[name] = spec, task
    return tasks


def _open(
    spec: TaskSpec, files: Sequence[Path], val_files: Sequence[Path], val_fraction: float, seed: int
) -> Mapping[str, _Task]:
    examples = {kind_of(file): file for file in [*files, *val_files]}
    if len(examples) > 1:
        found = " and ".join(f"{kind} ({file})" for kind, file in examples.items())
        raise DataError(f"one task cannot mix {found}. Choose with a glob, such as folder/*.txt.")
    (kind,) = examples
    if kind == "records":
        return open_record_tasks(spec, files, val_files, val_fraction, seed)
    if spec.fields or spec.task_field is not None:
        raise ConfigError(
            f"fields and task_field are for records, but {name_files(files)} is read as {kind}. "
            f"The name of a file of records ends in one of: {' '.join(RECORD_SUFFIXES)}"
        )
    reader = TextTask if kind == "text" else TokenTask
    return {spec.name: reader(spec, files, val_files, val_fraction)}


def _usable(val: Part | None, name: str, spec: TaskSpec, is_expected: bool) -> Part | None:
    if val and val.targets:
        return val
    if val and spec.val_path is not None:
        advice = "Raise data.seq_len" if val.records else "Fix val_path"
        raise DataError(f"{spec.val_path} is too short: it has no token to predict. {advice}.")
    if is_expected:
        advice = "Add to val_path" if spec.val_path else "Raise data.val_fraction"
        logger.warning("tasks.%s is too small to validate on. %s.", one_line(name), advice)
    return None
