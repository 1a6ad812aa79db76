"""Telling a data set's train, validation and test files by their names."""

import collections
import functools
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from jaxtrain.data.files.paths import name_files, unpacked_name
from jaxtrain.errors import DataError

Use = Literal["training on", "validating on", "evaluating on"]

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_ANY_SPLIT = re.compile("|".join(_SPLIT_OF_WORD), re.IGNORECASE)
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SHARD_NUMBER = re.compile(r"-\d{5}-of-\d{5}.*")


@dataclass(frozen=True)
class Splits:
    """The names of a folder's files, by split. `other` belong to none."""

    folder: Path
    train: list[str]
    validation: list[str]
    test: list[str]
    other: list[str]

    @classmethod
    def create(cls, folder: Path, split_by_name: Mapping[str, str | None]) -> "Splits":
        """Groups the names, keeping their order."""
        splits = ("train", "validation", "test", None)
        return cls(folder, *([n for n, s in split_by_name.items() if s == one] for one in splits))

    def choose(self, use: Use, validate: bool = False) -> tuple[list[str], list[str], str]:
        """The names for that use; with `validate`, those to validate on too; and a notice of it.

        Any use but training takes the validation split, else the test split, else all there is.
        """
        if use == "training on":
            used, val = self._for_training(), self.validation if validate else []
        else:
            used, val = self.validation or self.test or self.train or self.other, []
        return used, val, self._describe({use: used} | ({"validating on": val} if val else {}))

    def _for_training(self) -> list[str]:
        train = self.train or self.other
        if not train:
            raise DataError(
                f"{self.folder} has no train split, only {self._list(self.validation + self.test)}"
                ". To train on one of these, set path to it."
            )
        # The hub names a shard after its split, and keeps each config's shards in a folder.
        shards = [name for name in train if _SHARD_NUMBER.search(name)]
        if len(sets := sorted({_SHARD_NUMBER.sub("-*", name) for name in shards})) > 1:
            raise DataError(
                f"{self.folder} holds {len(sets)} training sets: {', '.join(sets):.300}. Add the "
                "subfolder or the pattern of one to the path."
            )
        return train

    def _describe(self, uses: Mapping[str, Sequence[str]]) -> str:
        """Says what each part is used for, such as "training on", and which are left out."""
        said = [f"{use} {self._list(names)}" for use, names in uses.items() if names]
        for split in ("train", "validation", "test", "other"):
            if (names := getattr(self, split)) and names not in uses.values():
                what = "what belongs to no split" if split == "other" else f"the {split} split"
                said.append(f"leaving out {what}, {self._list(names)}")
        return f"{self.folder} has splits: {'; '.join(said)}."

    def _list(self, names: Sequence[str]) -> str:
        return f"{len(names):,} file(s) ({name_files([Path(name) for name in names], 2)})"


def split_of(name: str) -> str | None:
    """The split that a relative path names: `val2017/a`, `data/x_train.csv`."""
    return _marker(name)[0]


def split_part(name: str) -> str | None:
    """The folder or file in a relative path that tells its split."""
    return _marker(name)[2]


def find_splits(folder: Path, paths: Mapping[str, str]) -> Splits | None:
    """The folder's splits, or None if it is one collection.

    A story called `night_train.txt` or a class called `train` makes no split. It takes two splits
    that either cover all files, or are named alike and cover half of them, by count or by size.

    Args:
        folder: Where the files are.
        paths: For each file's name, the part of it to judge by: all of it, or its folder.
    """
    markers = {name: _marker(path) for name, path in paths.items()}
    splits_named_like = collections.defaultdict(set)
    for split, other_words, _ in set(markers.values()):
        if split:
            splits_named_like[other_words].add(split)
    marked = [name for name, marker in markers.items() if marker[0]]
    if len(marked) == len(paths):
        has_splits = len({marker[0] for marker in markers.values()}) > 1
    else:
        are_alike = any(len(splits) > 1 for splits in splits_named_like.values())
        has_splits = are_alike and _are_most(folder, marked, list(paths))
    if not has_splits:
        return None
    return Splits.create(folder, {name: marker[0] for name, marker in markers.items()})


def held_out_warning(place: object, paths: Sequence[str]) -> str | None:
    """A warning if some of `paths`, which are read as one, are plainly named as held out."""
    markers = [_marker(path) for path in paths]
    held_out = [
        Path(path)
        for path, (split, other_words, _) in zip(paths, markers, strict=True)
        if split in ("validation", "test") and not other_words
    ]
    if not 0 < len(held_out) < len(paths):
        return None
    return (
        f"{place} is trained on as a whole, with {len(held_out):,} file(s) named as held out "
        f"({name_files(held_out, 2)}). To keep them out, set path to the training files alone."
    )


def _are_most(folder: Path, some: Sequence[str], names: Sequence[str]) -> bool:
    def size(names: Sequence[str]) -> int:
        return sum((folder / name).stat().st_size for name in names)

    return 2 * len(some) >= len(names) or 2 * size(some) >= size(names)


@functools.lru_cache(maxsize=4096)
def _marker(path: str) -> tuple[str | None, tuple[str, ...], str | None]:
    """The split, the other words beside its name, and the part of the path that has them.

    The topmost part that is only a split's name wins, and then the topmost that contains one.
    """
    found = []
    for part in filter(_ANY_SPLIT.search, path.split("/")):
        stem = _SHARD_NUMBER.sub("", posixpath.splitext(unpacked_name(part))[0])
        words = [word.lower() for word in _WORD.findall(stem)]
        if part.lower().endswith(tuple(f".{word}" for word in _SPLIT_OF_WORD)):  # corpus.train
            words.append(part.lower().rpartition(".")[2])
        words = [word.removesuffix("set").removesuffix("data") for word in words]
        if len(splits := {_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD}) == 1:
            others = tuple(word for word in words if word and word not in _SPLIT_OF_WORD)
            found.append((splits.pop(), others, part))
    return min(found, key=lambda marker: bool(marker[1])) if found else (None, (), None)
