"""What was guessed, passed over or left out in reading some files of records."""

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
    """

    guessed: dict[str, int] = field(default_factory=dict)
    unused: dict[str, int] = field(default_factory=dict)
    left_out: dict[str, int] = field(default_factory=dict)
    absent: list[str] = field(default_factory=list)
    no_prompt: int = 0
    skipped: int = 0
    reasons: list[tuple[int, str]] = field(default_factory=list)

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
        if self.unused:
            logger.warning(
                "Unused fields of %s, with the number of records that have each: %s. `fields` "
                "chooses what a record's text, prompt, completion and system prompt are made of.",
                *(names, with_counts(self.unused)),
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
