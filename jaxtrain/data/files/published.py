"""What a published data set says of itself: the hub's card, and the files of `save_to_disk`."""

import fnmatch
import json
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from jaxtrain.data.files.splits import Splits, split_of
from jaxtrain.data.files.text import read_text
from jaxtrain.errors import DataError

CARD = "README.md"

_NOT_DATA = re.compile(
    r"(?i)(readme|licen[cs]e|citation|changelog)(\.(md|txt|rst|cff|bib))?"
    r"|dataset[_-](infos?|dict|metadata)\.json"
)
_FRONT_MATTER = re.compile(rb"(?s)(?:\xef\xbb\xbf)?\s*---\r?\n(.*?)\n---")
_MAX_CARD_BYTES = 4 << 20


def non_data_files(folder: Path, names: Sequence[str]) -> set[str]:
    """The names of files that describe the data, or that `datasets` keeps for itself."""
    found = {name for name in names if _NOT_DATA.fullmatch(posixpath.basename(name))}
    shards: dict[str, set[str]] = {}
    for name in names:
        parent, base = posixpath.split(name)
        if base == "state.json" and posixpath.join(parent, "dataset_info.json") in found:
            shards[parent] = _saved_shards(folder / name)
    for name in names:
        parent, base = posixpath.split(name)
        if parent in shards and base not in shards[parent]:  # Such as what `map` has cached.
            found.add(name)
    return found


def card_patterns(folder: Path) -> list[tuple[str, str]]:
    """Pairs of a split's name and a pattern of its files, for the card's default config.

    Raises:
        DataError: The card has several configs and no default, or cannot be read.
    """
    if not (card := folder / CARD).is_file():
        return []
    with card.open("rb") as file:
        front = _FRONT_MATTER.match(file.read(_MAX_CARD_BYTES))
    if not front or not re.search(rb"(?m)^configs:", front[1]):
        return []
    try:
        configs = yaml.safe_load(front[1])["configs"]
        patterns = {str(config["config_name"]): _patterns(config) for config in configs}
        defaults = [str(config["config_name"]) for config in configs if config.get("default")]
    except (yaml.YAMLError, KeyError, TypeError, AttributeError, ValueError, RecursionError):
        raise DataError(
            f"the `configs` at the top of {card} cannot be read. Repair them, or add the data's "
            "subfolder or files to the path."
        ) from None
    if len(patterns) < 2:
        return next(iter(patterns.values()), [])
    if (chosen := next(iter(defaults), "default")) not in patterns:
        choices = ", ".join(f"{name} ({pairs[0][1]})" for name, pairs in patterns.items() if pairs)
        raise DataError(
            f"{folder} has {len(patterns)} configs: {choices:.400}. Add the subfolder or the "
            "files of one to the path."
        )
    return patterns[chosen]


def card_splits(folder: Path, names: Sequence[str]) -> Splits | None:
    """The splits that the folder's card lists, if it does."""
    if not (patterns := card_patterns(folder)):
        return None
    split_by_name: dict[str, str | None] = dict.fromkeys(names)
    for split, pattern in patterns:
        for name in fnmatch.filter(names, pattern):
            split_by_name[name] = split_of(split or name) or (None if split else "train")
    if not any(split_by_name.values()):
        return None
    return Splits.create(folder, split_by_name)


def _patterns(config: dict[str, Any]) -> list[tuple[str, str]]:
    """The split is "" where the card leaves it to the files' names."""
    folder = config.get("data_dir") or ""
    entries = config.get("data_files") or ("*" if folder else [])
    pairs = []
    for entry in entries if isinstance(entries, list) else [entries]:
        split, paths = (entry["split"], entry["path"]) if isinstance(entry, dict) else ("", entry)
        for path in paths if isinstance(paths, list) else [paths]:
            pattern = posixpath.normpath(posixpath.join(folder, path))
            pairs.append((str(split), pattern.replace("**/", "*")))  # Here * crosses folders.
    return pairs


def _saved_shards(state: Path) -> set[str]:
    try:
        listed = json.loads("".join(read_text(state, "utf-8")))["_data_files"]
        shards = {str(entry["filename"]) for entry in listed}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise DataError(f"{state} is damaged. Run save_to_disk again.") from None
    for shard in sorted(shards):
        if not (state.parent / shard).is_file() or not (state.parent / shard).stat().st_size:
            raise DataError(f"{state} lists {shard!r:.200}, which is missing. Copy it again.")
    return shards
