"""From the files of a language model's tasks to a tokenizer and rows.

To add a format, write a class shaped like `TextTask`, and name its suffixes in `task_files.py`.
To add a kind of rows, write a `RowLayout`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxtrain.data.files.paths import name_files
from jaxtrain.data.held_out import Split
from jaxtrain.data.preparation.layout import RowLayout
from jaxtrain.data.preparation.packed import Packed
from jaxtrain.data.preparation.record_task import RecordTask
from jaxtrain.data.preparation.spec import DEFAULT_SEQ_LEN, Part, Parts, Rows, Sizes, TaskSpec
from jaxtrain.data.preparation.task_files import kind_of
from jaxtrain.data.records.readers import RECORD_SUFFIXES
from jaxtrain.data.task_errors import check_tasks, naming, tell_of_no_validation
from jaxtrain.data.text.text_task import TextTask
from jaxtrain.data.text.token_task import TokenTask
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.data.tokenizer.vocabulary import train_tokenizer
from jaxtrain.errors import ConfigError, DataError

PACKED = Packed()

Fit = int | Callable[[Sizes], Rows] | None
_Task = TextTask | TokenTask | RecordTask


@dataclasses.dataclass(frozen=True)
class PreparedTasks:
    """The parts of each task, by its name.

    Attributes:
        sources: Each task's spec, whose name differs from the task's only under `task_field`.
        seq_len: The most targets that a row may have.
        pack: Whether a row may hold several records.
    """

    parts: dict[str, Parts]
    sources: dict[str, str]
    seq_len: int
    vocab_size: int
    pack: bool

    @property
    def held_out(self) -> dict[str, Part]:
        """The validation parts that have something to score."""
        return {name: val for name, (_, val) in self.parts.items() if val and val.targets}

    @property
    def train(self) -> dict[str, Any]:
        """The training rows."""
        return {name: parts.train.rows for name, parts in self.parts.items()}

    @property
    def val(self) -> dict[str, Any]:
        """The rows of `held_out`."""
        return {name: part.rows for name, part in self.held_out.items()}


def make_tokenizer(
    specs: Sequence[TaskSpec],
    *,
    kind: str,
    vocab_size: int,
    val_fraction: float,
    seed: int = 0,
    layout: RowLayout = PACKED,
) -> Tokenizer | None:
    """Trains a tokenizer on the tasks' text, or finds it in the cache. None if there is no text.

    `kind` is "bpe", which never sees held-out text; "char", which covers all text; or "byte".
    `vocab_size` is for BPE alone. The other arguments must be those of `prepare_tasks`.
    """
    check_tasks(specs, val_fraction)
    texts = []
    for spec in specs:
        with naming(spec.name):
            files = layout.find_files(spec, to_evaluate=False)
            task = _open(spec, files.train, files.val, val_fraction, seed, layout)
            # Characters that only the held-out text has could not be encoded otherwise.
            texts += task.texts(with_held_out=kind == "char")
    return train_tokenizer(kind, texts, vocab_size) if texts else None


def prepare_tasks(
    specs: Sequence[TaskSpec],
    tokenizer: Tokenizer | None,
    *,
    seq_len: Fit,
    val_fraction: float,
    seed: int,
    layout: RowLayout = PACKED,
) -> PreparedTasks:
    """Turns each task into memory-mapped rows, doing only the work that the cache lacks.

    Args:
        specs: The tasks.
        tokenizer: May be None if every task is ready-made tokens.
        seq_len: Targets in a row, or what chooses the rows. None means those of the widest padded
            matrix, else 512.
        val_fraction: The share held out of each task that has no validation files.
        seed: Draws the held-out records, under a layout `as_format_2`.
        layout: The kind of rows.

    Raises:
        DataError: A file is missing, empty, binary or too short, or holds an impossible id or
            a bad record.
    """
    if isinstance(seq_len, int) and seq_len < 1:
        raise ConfigError(f"data.seq_len is {seq_len}. It must be at least 1.")
    check_tasks(specs, val_fraction)
    tasks = []
    for spec in specs:
        with naming(spec.name):
            (files := layout.find_files(spec, to_evaluate=False)).announce(spec.name)
            tasks.append(_open(spec, files.train, files.val, val_fraction, seed, layout))
    sizes = []
    for spec, task in zip(specs, tasks, strict=True):
        with naming(spec.name):
            sizes.append(task.sizes(tokenizer))
    rows = _rows(seq_len, sizes, specs)
    parts: dict[str, Parts] = {}
    sources, unvalidated = {}, []
    for spec, task in zip(specs, tasks, strict=True):
        with naming(spec.name):
            for name, (train, val) in task.prepare(tokenizer, rows).items():
                if name in parts:
                    raise ConfigError(f"two tasks have the name {name!r}. Rename one.")
                task.check_trainable(train)
                if not (val and (val.targets or val.is_unanswered)) and (
                    val_fraction or spec.val_path
                ):
                    if val and spec.val_path is not None and not layout.as_format_2:
                        advice = "Raise data.seq_len" if val.records else "Fix val_path"
                        raise DataError(
                            f"{spec.val_path} is too short: it has no token to predict. {advice}."
                        )
                    unvalidated.append(name)
                parts[name], sources[name] = Parts(train, val), spec.name
    tell_of_no_validation(unvalidated)
    largest_id = max(task.largest_id or 0 for task in tasks)
    vocab_size = tokenizer.vocab_size if tokenizer else largest_id + 1
    return PreparedTasks(_alike(parts, layout), sources, rows.seq_len, vocab_size, rows.pack)


def whole_tasks(
    specs: Sequence[TaskSpec],
    tokenizer: Tokenizer | None,
    *,
    seq_len: Fit,
    vocab_size: int,
    layout: RowLayout = PACKED,
) -> PreparedTasks:
    """All of each `path` as both parts, to evaluate a model of `vocab_size`. One target is enough.

    Of a folder with splits, that is the validation split, or else the test split. Records need not
    have the `task_field`.
    """
    parts, sources, tasks = dict[str, Parts](), dict[str, str](), []
    for spec in specs:
        (files := layout.find_files(spec, to_evaluate=True)).announce(spec.name)
        spec = dataclasses.replace(spec, needs_task=False)
        tasks.append((spec, files, _open(spec, files.train, [], 0.0, 0, layout)))
    rows = _rows(seq_len, [task.sizes(tokenizer) for *_, task in tasks], specs)
    for spec, files, task in tasks:
        found = {name: part for name, (part, _) in task.prepare(tokenizer, rows).items()}
        if (task.largest_id or 0) >= vocab_size:
            raise DataError(
                f"{name_files(files.train)} holds the id {task.largest_id}, outside the model's "
                f"vocabulary of {vocab_size}. Give tokens from the tokenizer that the model was "
                "trained with."
            )
        used = {name: part for name, part in found.items() if part.targets or part.is_unanswered}
        if not used:
            if isinstance(task, RecordTask):
                task.check_trainable(next(iter(found.values())))
            raise DataError(f"{name_files(files.train)} is too short: it has no token to predict.")
        parts |= {name: Parts(part, part) for name, part in used.items()}
        sources |= dict.fromkeys(found, spec.name)
    return PreparedTasks(_alike(parts, layout), sources, rows.seq_len, vocab_size, rows.pack)


def _rows(fit: Fit, tasks: Sequence[Sizes], specs: Sequence[TaskSpec]) -> Rows:
    sizes = Sizes.of_all(tasks)
    if callable(fit):
        return fit(sizes)
    return Rows(fit or sizes.natural or DEFAULT_SEQ_LEN, all(spec.pack for spec in specs))


def _open(
    spec: TaskSpec,
    files: Sequence[Any],
    val_files: Sequence[Any],
    val_fraction: float,
    seed: int,
    layout: RowLayout,
) -> _Task:
    split = Split(val_fraction, seed if layout.as_format_2 else None)
    examples = {kind_of(file): file for file in [*files, *val_files] if isinstance(file, Path)}
    suffixes = f"The name of a file of records ends in one of: {' '.join(RECORD_SUFFIXES)}"
    if examples.keys() <= {"records"}:
        return RecordTask(spec, files, val_files, split, layout)
    kind, file = next(item for item in examples.items() if item[0] != "records")
    if not layout.takes_running_text or spec.encode:
        raise DataError(f"{file} is read as {kind}, but this recipe takes records. {suffixes}")
    if len(examples) > 1:
        found = " and ".join(f"{kind} ({file})" for kind, file in examples.items())
        raise DataError(f"one task cannot mix {found}. Choose with a glob, such as folder/*.txt.")
    if spec.fields or (spec.task_field is not None and spec.needs_task):
        raise ConfigError(
            f"fields and task_field are for records, but {name_files(files)} is read as {kind}. "
            f"{suffixes}"
        )
    if kind == "text":
        return TextTask(spec, files, val_files, val_fraction, with_start=not layout.as_format_2)
    return TokenTask(spec, files, val_files, split)


def _alike(tasks: dict[str, Parts], layout: RowLayout) -> dict[str, Parts]:
    """The same tasks, with rows that can share a batch."""
    rows = iter(layout.alike([part.rows for parts in tasks.values() for part in parts if part]))

    def replaced(part: Part) -> Part:
        return dataclasses.replace(part, rows=next(rows))

    return {n: Parts(replaced(train), val and replaced(val)) for n, (train, val) in tasks.items()}
