"""A task made of records: texts, prompts with their completions, or chats."""

import collections
import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from jaxtrain.data.files.paths import name_files
from jaxtrain.data.text.record_sets import (
    RecordFiles,
    RecordSet,
    check_validation_tasks,
    open_records,
)
from jaxtrain.data.text.record_tokens import record_part
from jaxtrain.data.text.spec import Part, TaskSpec
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError, DataError, one_line

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class RecordTask:
    """Records to train on and to validate on. It announces what `sources` left out."""

    natural_seq_len = None
    largest_id = None

    name: str
    files: Sequence[Path]
    train: RecordSet
    val: RecordSet | None
    pack: bool
    sources: Sequence[RecordFiles]

    @property
    def texts(self) -> tuple[list[RecordSet], list[RecordSet]]:
        """What a tokenizer may learn from, and what is held out."""
        return [self.train], [self.val] if self.val else []

    @property
    def skipped(self) -> int:
        """The number of bad records that were left out."""
        return sum(source.notices.skipped for source in self.sources)

    def prepare(
        self, tokenizer: Tokenizer | None, seq_len: int, seed: int
    ) -> tuple[Part, Part | None]:
        """The training part, and the validation part if there is one."""
        if tokenizer is None or tokenizer.eot_id is None:
            raise ConfigError(
                f"{name_files(self.files)} holds records, which need a tokenizer with an "
                "end-of-text token, such as <|endoftext|> or </s>."
            )
        for source in self.sources:
            source.announce()

        def part(records: RecordSet, what: str) -> Part:
            made = record_part(records, tokenizer, seq_len, self.pack)
            if (counts := made.records) and (counts.truncated or counts.dropped):
                logger.warning(
                    "tasks.%s: of %d %s records, %d are truncated, and %d dropped because the "
                    "prompt fills the row. The longest has %d tokens; data.seq_len is %d.",
                    *(one_line(self.name), counts.records, what, counts.truncated, counts.dropped),
                    *(counts.lengths["max"], seq_len),
                )
            return made

        parts = part(self.train, "training"), part(self.val, "validation") if self.val else None
        notes: collections.Counter[str] = collections.Counter()
        for made in parts:
            notes.update(made.records.template_notes if made and made.records else {})
        for note, count in notes.items():
            logger.warning(
                "tasks.%s: in %d record(s), the chat template %s.", one_line(self.name), count, note
            )
        train, val = parts
        return self._with_notices(train), val

    def _with_notices(self, part: Part) -> Part:
        unused, left_out = collections.Counter[str](), collections.Counter[str]()
        for source in self.sources:
            unused.update(source.notices.unused)
            left_out.update(source.notices.left_out)
        counts = part.records and dataclasses.replace(
            part.records, unused=dict(unused), left_out=dict(left_out)
        )
        return dataclasses.replace(part, records=counts)

    def check_trainable(self, train: Part) -> None:
        """Raises a DataError if every record was dropped."""
        if not train.targets:
            raise DataError(
                f"{name_files(self.files)} has nothing to train on: every prompt fills a "
                f"whole row of {train.rows.seq_len} tokens. Raise data.seq_len."
            )


def open_record_tasks(
    spec: TaskSpec, files: Sequence[Path], val_files: Sequence[Path], val_fraction: float, seed: int
) -> dict[str, RecordTask]:
    """One task, or one for each value of `spec.task_field`, named by that value."""
    training = open_records(files, spec)
    validation = open_records(val_files, spec) if val_files else None
    if validation:
        check_validation_tasks(validation.tasks, training.tasks, val_files, files)
    tasks: dict[str, RecordTask] = {}
    unannounced = [training, validation] if validation else [training]
    for value, records in training.tasks.items():
        name = value or spec.name
        if validation:
            train, val = records, validation.tasks.get(value)
        else:
            train, val = records.split(val_fraction, seed)
        tasks[name] = RecordTask(name, files, train, val or None, spec.pack, unannounced)
        unannounced = []  # Notices about the files are shown once, with their first task.
    return tasks
