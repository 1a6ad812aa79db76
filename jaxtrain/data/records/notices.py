"""What was guessed, passed over or left out in reading some files of records."""

import collections
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from jaxtrain.data.files.encoding import announce_guess
from jaxtrain.data.files.paths import name_files

logger = logging.getLogger(__name__)

MAX_NAMES = 100
OTHERS = "(other fields)"
_NAME_CHARS = 100
_SHOWN_BAD, _SHOWN_REMARKS = 3, 20


@dataclass
class Notices:
    """It is kept in the cache, to be told at every start. Files go by their numbers.

    Attributes:
        guessed: For each guessed codec, the first file that has it.
        unused: For each field that is not read, the number of records that have it. Past
            `MAX_NAMES` names, the rest are counted together as `OTHERS`.
        left_out: The number of records that are marked as not to be trained on, by the mark.
        absent: The names in `fields` that no record has.
        no_prompt: The number of records with an empty prompt.
        skipped: The number of bad records.
        reasons: The file and the problem of the first few of those.
        remarks: The file and the text of the first few other warnings.
        template: In how many records the chat template does something, such as leave out `tools`.
    """

    guessed: dict[str, int] = field(default_factory=dict)
    unused: dict[str, int] = field(default_factory=dict)
    left_out: dict[str, int] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)
    no_prompt: int = 0
    skipped: int = 0
    reasons: list[tuple[int, str]] = field(default_factory=list)
    remarks: list[tuple[int, str]] = field(default_factory=list)
    template: dict[str, int] = field(default_factory=dict)

    def skip(self, file: int, problem: str) -> None:
        """Counts a bad record."""
        self.skipped += 1
        if len(self.reasons) < _SHOWN_BAD:
            self.reasons.append((file, problem))

    def remark(self, file: int, text: str) -> None:
        """Notes a warning about a file."""
        self.remarks.append((file, text))

    def add(self, other: "Notices", first_file: int) -> None:
        """Takes in the notices of later files, whose numbers start at `first_file` here."""
        for codec, file in other.guessed.items():
            self.guessed.setdefault(codec, first_file + file)
        for name, count in other.unused.items():
            name = name if name in self.unused or len(self.unused) < MAX_NAMES else OTHERS
            self.unused[name] = self.unused.get(name, 0) + count
        for ours, theirs in ((self.left_out, other.left_out), (self.template, other.template)):
            ours |= collections.Counter(ours) + collections.Counter(theirs)
        self.no_prompt += other.no_prompt
        self.skipped += other.skipped
        self.reasons += [(first_file + file, why) for file, why in other.reasons]
        self.remarks += [(first_file + file, text) for file, text in other.remarks]
        del self.reasons[_SHOWN_BAD:], self.remarks[_SHOWN_REMARKS:]

    def count_unused(self, names: Iterable[str]) -> None:
        """Counts one record's unused fields."""
        has_others = False
        for name in sorted({name[:_NAME_CHARS] for name in names}):
            if name in self.unused or len(self.unused) < MAX_NAMES:
                self.unused[name] = self.unused.get(name, 0) + 1
            else:
                has_others = True
        if has_others:
            self.unused[OTHERS] = self.unused.get(OTHERS, 0) + 1

    def announce(self, files: Sequence[Path]) -> None:
        """Tells the user."""
        names = name_files(files)
        for codec, file in self.guessed.items():
            announce_guess(files[file], codec)
        for file, text in self.remarks:
            logger.warning("%s: %s", files[file], text)
        for note, count in self.template.items():
            logger.warning("In %d record(s) of %s, the chat template %s.", count, names, note)
        if self.unused:
            logger.warning(
                "Unused fields of %s, with the number of records that have each: %s. `fields` "
                "chooses what a record's text, prompt, completion and system prompt are made of.%s",
                *(names, with_counts(self.unused)),
                " To split the records by it, set `task_field: task`." * ("task" in self.unused),
            )
        if self.left_out:
            logger.warning(
                "Left out %d record(s) of %s that are marked as not to be trained on: %s",
                *(sum(self.left_out.values()), names, with_counts(self.left_out)),
            )
        for name in self.absent:
            logger.warning("`fields` names %r, but no record of %s has it", name, names)
        if self.no_prompt:
            logger.warning("%d record(s) of %s have an empty prompt", self.no_prompt, names)
        if self.skipped:
            shown = "".join(f"\n  {files[file]} {why}" for file, why in self.reasons)
            logger.warning("Skipped %d bad record(s):%s", self.skipped, shown)


def with_counts(counts: Mapping[str, int]) -> str:
    """Names and their counts on one line, such as "'id' (1,200), 'source' (7)"."""
    return ", ".join(f"{name!r} ({count:,})" for name, count in counts.items())
