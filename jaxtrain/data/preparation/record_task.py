"""A task made of records, of any layout: split into parts, and laid out as rows."""

import collections
import dataclasses
import hashlib
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxtrain.data.files.paths import name_files
from jaxtrain.data.held_out import Split
from jaxtrain.data.preparation import format_2
from jaxtrain.data.preparation.encoding import Encoded, encode_records
from jaxtrain.data.preparation.examples import Examples, Questions
from jaxtrain.data.preparation.index import FORMATS, Index, no_records, open_index
from jaxtrain.data.preparation.layout import NO_ANSWER_FITS, TOO_LONG, LaidOut, RowLayout
from jaxtrain.data.preparation.reading import read_again
from jaxtrain.data.preparation.spec import Part, Parts, RecordCounts, Rows, Sizes, TaskSpec
from jaxtrain.data.records.notices import Notices, with_counts
from jaxtrain.data.text.record_text import render
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.data.tokenizer.vocabulary import TrainingText
from jaxtrain.errors import ConfigError, DataError, one_line
from jaxtrain.storage.arrays import ArrayWriter, writing_arrays
from jaxtrain.storage.cache import cached, digest

logger = logging.getLogger(__name__)


class RecordTask:
    """The records of one spec: one task, or one for each value of its `task_field`.

    Without `val_files`, some of each task's records are held out.
    """

    largest_id = None

    def __init__(
        self,
        spec: TaskSpec,
        files: Sequence[Any],
        val_files: Sequence[Any],
        split: Split,
        layout: RowLayout,
    ) -> None:
        self._spec, self._layout = spec, layout
        self._split = Split() if val_files else split
        self._encodings: dict[bool, Encoded] = {}
        self._train = open_index(layout.shards(files, spec), spec)
        self._val = open_index(layout.shards(val_files, spec), spec) if val_files else None
        if self._val and (extra := [n for n in self._val.tasks if n not in self._train.tasks]):
            raise DataError(
                f"{name_files(self._val.files)} has the task {extra[0]!r}, which "
                f"{name_files(self._train.files)} lacks. Correct its name, or remove its records."
            )

    def texts(self, with_held_out: bool) -> list[TrainingText]:
        """What a tokenizer learns from."""
        if with_held_out:
            return [_text(index, index.tasks) for index in (self._train, self._val) if index]
        tasks, marks = self._train.tasks, self._train.records.whole()["mark"]
        kept = {name: own[self._split.sides(marks[own])[0]] for name, own in tasks.items()}
        return [_text(self._train, kept)]

    def sizes(self, tokenizer: Tokenizer | None) -> Sizes:
        """Encodes the records, and measures them."""
        train = self._sizes(self._train, tokenizer)
        kept = train._replace(tokens=int(train.tokens * (1 - self._split.fraction)))
        if self._val is None:
            return kept
        return Sizes.of_all([kept, self._sizes(self._val, tokenizer)._replace(tokens=0)])

    def _sizes(self, index: Index, tokenizer: Tokenizer | None) -> Sizes:
        examples = self._encoded(index, tokenizer).examples
        lengths = examples.length.astype(np.int64) - 1
        goes_on = examples.tokens.is_scored(examples.start) & self._layout.takes_running_text
        needs = np.where(goes_on, 0, lengths)

        def where() -> str:
            number = int(examples.record[needs.argmax()])
            return next(itertools.islice(read_again(index.shards), number, None))[0]

        return Sizes(int(needs.max()), where, max(int(lengths.max()), 1), int(lengths.sum()))

    def _encoded(self, index: Index, tokenizer: Tokenizer | None) -> Encoded:
        if tokenizer is None or tokenizer.eot_id is None:
            raise ConfigError(
                f"{name_files(index.files)} holds records, which need a tokenizer with an "
                "end-of-text token, such as <|endoftext|> or </s>."
            )
        if (encoded := self._encodings.get(index is self._val)) is None:
            encoded = encode_records(index, self._layout, tokenizer, self._spec.skip_bad)
            if not len(encoded.examples):
                raise no_records(index.files, encoded.notices)
            self._encodings[index is self._val] = encoded
        return encoded

    def prepare(self, tokenizer: Tokenizer | None, rows: Rows) -> dict[str, Parts]:
        """Each task's parts, by its name."""
        self._spec = dataclasses.replace(self._spec, pack=rows.pack)
        notices, seq_len = Notices(), rows.seq_len
        tasks = self._parts(self._train, tokenizer, seq_len, notices)
        if self._val:
            validation = self._parts(self._val, tokenizer, seq_len, notices)
            for name, (val, _) in validation.items():
                tasks[name] = tasks[name]._replace(val=val)
        first = next(iter(tasks))
        tasks[first] = tasks[first]._replace(train=_with_notices(tasks[first].train, notices))
        return tasks

    def check_trainable(self, train: Part) -> None:
        """Raises a DataError if no record is left."""
        if train.records and not train.targets:
            if train.is_unanswered:
                raise DataError(f"{name_files(self._train.files)} has a task with no answers.")
            left_out, advice = train.records.left_out, "Add records"
            if left_out.keys() & {NO_ANSWER_FITS, TOO_LONG}:
                advice = (
                    "Raise data.seq_len" + ", or lower vlm.max_tiles" * self._layout.shows_pictures
                )
            raise DataError(
                f"{name_files(self._train.files)} has a task of which every record is left out: "
                f"{with_counts(left_out) or 'they are bad'}. {advice}."
            )

    def _parts(
        self, index: Index, tokenizer: Tokenizer | None, seq_len: int, notices: Notices
    ) -> dict[str, Parts]:
        """Tells what reading the index's files met, and adds that to `notices`."""
        spec, layout, tasks = self._spec, self._layout, {}
        encoded = self._encoded(index, tokenizer)
        encoded.notices.announce(index.files)
        notices.add(encoded.notices, 0)
        stored = format_2.task_hashes(index, encoded, layout, seq_len) if layout.as_format_2 else {}
        marks, is_seen = _marks(index, encoded, self._split)
        for value, records in index.tasks.items():
            name, records = value or spec.name, records[encoded.counts[records] > 0]
            (kept, drawn), parts = self._split.sides(marks[records]), []
            if (seen := is_seen[records[drawn]]).any():
                drawn = drawn[~seen]
                logger.info(
                    "tasks.%s: %d held-out record(s) share a picture with a training record, and "
                    "are not scored.",
                    *(one_line(name), seen.sum()),
                )
            for side, chosen in (("train", kept), ("val", drawn))[: 1 + bool(len(drawn))]:
                is_val = side == "val" or index is self._val
                part = self._part(index, encoded, records[chosen], seq_len, is_val)
                _warn_of_losses(part, name, is_val, seq_len)
                if stored:
                    split = None if self._val else (drawn, self._split.seed or 0, side)
                    old = format_2.fingerprint(
                        stored[value], layout, spec.pack, split, not part.targets
                    )
                    part = dataclasses.replace(part, fingerprint=old)
                parts.append(part)
            tasks[name] = Parts(parts[0], parts[1] if len(drawn) else None)
        return tasks

    def _part(
        self, index: Index, encoded: Encoded, records: np.ndarray, seq_len: int, is_val: bool
    ) -> Part:
        spec, layout, examples = self._spec, self._layout, encoded.of(records)
        table = index.records.take(records)

        def lay_out(writer: ArrayWriter) -> dict[str, Any]:
            kept = encoded.of(records[table["answers"] > 0]) if layout.needs_answers else examples
            return {"laid_out": layout.lay_out(kept, seq_len, spec, writer)}

        key = [encoded.key, _hash(records), seq_len, spec.pack]
        entry = cached("record-rows", key, writing_arrays(lay_out))
        laid_out = LaidOut(*entry.metadata["laid_out"])
        rows = layout.rows(examples.tokens, entry, seq_len, spec)
        formats = np.bincount(table["format"], minlength=len(FORMATS)).tolist()
        counts = RecordCounts(
            records=len(records),
            truncated=laid_out.truncated,
            dropped=sum(laid_out.left_out.values()),
            left_out=laid_out.left_out,
            positions=laid_out.positions,
            formats={name: count for name, count in zip(FORMATS, formats, strict=True) if count},
            lengths=_lengths(examples),
        )
        content = [
            table["hash"],
            *([encoded.picture_hashes[records]] if layout.shows_pictures else []),
        ]
        if is_val:  # The same records give the same figures, in any order.
            content = [np.sort(hashes.copy().view("<u8")) for hashes in content]
        own = table[np.searchsorted(records, examples.record)]
        is_asked = layout.is_question(examples, rows, seq_len) & ~own["repeats"]
        asked = Questions(examples[is_asked], tuple(index.shards), own["answers"][is_asked])
        return Part(rows, laid_out.targets, digest([*map(_hash, content)]), counts, asked)


def _marks(index: Index, encoded: Encoded, split: Split) -> tuple[np.ndarray, np.ndarray]:
    """Each record's mark, which is that of its first picture if it has one.

    Also whether any of its pictures is in a record that is trained on.
    """
    marks = index.records.whole()["mark"].copy()
    is_seen = np.zeros(len(marks), bool)
    if encoded.picture_marks is not None and split.seed is None:
        counts = encoded.picture_marks.spans(np.arange(len(marks)))[1].astype(np.int64)
        pictures, owners = (
            encoded.picture_marks.values.whole(),
            np.arange(len(marks)).repeat(counts),
        )
        marks[counts > 0] = pictures[(counts.cumsum() - counts)[counts > 0]]
        trained = pictures[np.isin(owners, split.sides(marks)[0])]
        is_seen[owners[np.isin(pictures, trained)]] = True
    return marks, is_seen


def _hash(array: np.ndarray) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()


def _text(index: Index, tasks: dict[str, np.ndarray]) -> TrainingText:
    """The text of these records of each task, in one pass over the files."""
    task_of, sizes, hashes = np.full(len(index.records), -1, np.int16), [], []
    for task, records in enumerate(tasks.values()):
        task_of[records], table = task, index.records.take(records)
        sizes.append(float(table["size"].sum()))
        hashes.append(_hash(table["hash"]))

    def chunks() -> Iterator[tuple[int, str]]:
        for task, (_, found) in zip(task_of.tolist(), read_again(index.shards), strict=True):
            for side in found.record.sides if task >= 0 else ():
                yield from ((task, piece.text) for piece in render(side) if piece.text)

    return TrainingText(digest(hashes), sizes, chunks)


def _lengths(examples: Examples) -> dict[str, int]:
    """The spread of the records' lengths. That of several examples is their longest."""
    lengths = np.maximum.reduceat(examples.length, examples.firsts) if len(examples) else [0]
    spread = np.quantile(lengths, [0, 0.5, 0.95, 1], method="inverted_cdf").tolist()
    return dict(zip(("min", "median", "p95", "max"), map(int, spread), strict=True))


def _warn_of_losses(part: Part, name: str, is_held_out: bool, seq_len: int) -> None:
    if not ((counts := part.records) and (counts.truncated or counts.dropped)):
        return
    reasons = f": {with_counts(counts.left_out)}" if counts.dropped else ""
    need = f" The longest needs data.seq_len={counts.lengths['max'] - 1}; it is {seq_len}."
    logger.warning(
        "tasks.%s: of %d %s records, %d are truncated, and %d dropped%s.%s",
        *(one_line(name), counts.records, "validation" if is_held_out else "training"),
        *(counts.truncated, counts.dropped, reasons, need * (counts.lengths["max"] - 1 > seq_len)),
    )


def _with_notices(part: Part, notices: Notices) -> Part:
    assert part.records is not None
    left_out = collections.Counter(notices.left_out) + collections.Counter(part.records.left_out)
    counts = dataclasses.replace(
        part.records, unused=notices.unused, left_out=dict(left_out), skipped=notices.skipped
    )
    return dataclasses.replace(part, records=counts)
