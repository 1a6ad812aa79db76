"""Which files a language model's task trains, validates and is evaluated on."""

import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxtrain.data.files.paths import find_files, format_suffix, name_files, unpacked_name
from jaxtrain.data.files.published import card_splits, non_data_files
from jaxtrain.data.files.remote import local_paths
from jaxtrain.data.files.splits import Splits, Use, find_splits, held_out_warning
from jaxtrain.data.records.readers import RECORD_SUFFIXES
from jaxtrain.errors import DataError, one_line

logger = logging.getLogger(__name__)

# A file with any other suffix is text.
_KINDS = {
    **dict.fromkeys((".bin", ".npy", ".pt", ".pth"), "tokens"),
    **dict.fromkeys(RECORD_SUFFIXES, "records"),
}


@dataclass
class TaskFiles:
    """A task's files, and what to tell the user about how they were chosen.

    A file is a `Path`. A folder of captioned pictures is one too, as its `Listing`.
    """

    train: list[Any] = field(default_factory=list)
    val: list[Any] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def announce(self, task: str) -> None:
        """Logs each notice once."""
        for notice in dict.fromkeys(self.notices):
            logger.warning("tasks.%s: %s", one_line(task), notice)


def kind_of(file: Path) -> str:
    """How a file is read: as "text", "tokens" or "records"."""
    return _KINDS.get(format_suffix(file), "text")


def task_files(
    path: str | Sequence[str], val_path: str | Sequence[str] | None, to_evaluate: bool
) -> TaskFiles:
    """The `training_files`; or with `to_evaluate`, the `evaluation_files` in their place."""
    if not to_evaluate:
        return training_files(path, val_path)
    found = evaluation_files(path)
    return TaskFiles(found.val, [], found.notices)


def training_files(path: str | Sequence[str], val_path: str | Sequence[str] | None) -> TaskFiles:
    """The files to train and to validate on. A folder's splits are honoured."""
    train_paths, val_paths = _as_list(path), [] if val_path is None else _as_list(val_path)
    both = _places([*train_paths, *val_paths])
    places, val_places = both[: len(train_paths)], both[len(train_paths) :]
    chosen = evaluation_files(val_places, "validating on") if val_places else TaskFiles()
    # The validation file often lies in the training folder.
    held_out = {file.resolve() for file in chosen.val}
    for place in places:
        files, splits = _look(place, chosen.notices, without=held_out)
        if splits:
            train, val, notice = splits.choose("training on", validate=val_path is None)
            chosen.notices.append(notice)
            files = [splits.folder / name for name in train]
            chosen.val += [splits.folder / name for name in val]
        elif len(files) > 1:
            common = os.path.commonpath(files)
            names = [_name_from(common, file) for file in files]
            if warning := held_out_warning(place, names):
                chosen.notices.append(warning)
        chosen.train += files
    if not chosen.train:
        chosen.notices.append("val_path holds the training data; nothing is held out")
        chosen.train = evaluation_files(places).val
    if len(places) > 1:  # A file that is named twice counts once.
        chosen.train, chosen.val = _once(chosen.train), _once(chosen.val)
    return chosen


def evaluation_files(path: str | Sequence[str], use: Use = "evaluating on") -> TaskFiles:
    """As `val`, all files; of a folder with splits, the validation split, or else the test."""
    chosen = TaskFiles()
    for place in _places(path):
        files, splits = _look(place, chosen.notices)
        if splits:
            names, _, notice = splits.choose(use)
            chosen.notices.append(notice)
            files = [splits.folder / name for name in names]
        chosen.val += files
    return TaskFiles([], _once(chosen.val), chosen.notices)


def _as_list(path: str | Sequence[str]) -> list[str]:
    return [path] if isinstance(path, str | os.PathLike) else list(path) or [""]


def _places(path: str | Sequence[str]) -> list[str]:
    return [os.path.expanduser(one) for one in local_paths(_as_list(path))]


def _name_from(folder: str, file: Path) -> str:
    """As `Path.relative_to`, which is slow for a folder of very many files."""
    return str(file).removeprefix(os.path.join(folder, "")).replace(os.sep, "/")


def _once(files: Sequence[Path]) -> list[Path]:
    first: dict[Path, Path] = {}
    for file in files:
        first.setdefault(file.resolve(), file)
    return list(first.values())


def _look(
    place: str, notices: list[str], without: Collection[Path] = ()
) -> tuple[list[Path], Splits | None]:
    """The data files at one place, and their splits if it is a folder that has some."""
    files = find_files(place, notices)
    if without:
        files = [file for file in files if file.resolve() not in without]
    if not (files and (folder := Path(place)).is_dir()):
        return files, None
    named = {_name_from(str(folder), file): file for file in files}
    non_data = non_data_files(folder, list(named))
    data = {name: file for name, file in named.items() if name not in non_data}
    splits = card_splits(folder, list(data)) or find_splits(folder, {n: n for n in data})
    is_prose = not any(unpacked_name(name.lower()).endswith(tuple(_KINDS)) for name in named)
    if is_prose and not splits:  # Among texts, a README is one more text.
        return files, None
    if not data:
        raise DataError(f"{folder} holds no data files, only {name_files(files)}.")
    if non_data:
        listed = name_files([Path(name) for name in sorted(non_data)])
        notices.append(
            f"Passing over {len(non_data)} file(s) of {folder} that are no data: {listed}"
        )
    return list(data.values()), splits
