"""Which files a diffusion model's task trains, validates and is evaluated on."""

import logging
import os
import posixpath
from collections.abc import Sequence
from dataclasses import replace

from jaxtrain.data.files.arrays import ARRAY_SUFFIXES
from jaxtrain.data.files.listing import Listing, existing, folder_beside, list_files
from jaxtrain.data.files.published import card_splits, non_data_files
from jaxtrain.data.files.remote import local_paths
from jaxtrain.data.files.splits import Splits, Use, find_splits, held_out_warning, split_of
from jaxtrain.data.images.captions import split_tables
from jaxtrain.data.images.embedded import tables_of_pictures
from jaxtrain.data.images.latent_files import names_a_role, whole_arrays
from jaxtrain.data.images.spec import ImageSpec
from jaxtrain.data.records.media import PICTURE_SUFFIXES
from jaxtrain.data.records.readers import RECORD_SUFFIXES
from jaxtrain.errors import ConfigError, DataError, one_line
from jaxtrain.storage.cache import digest
from jaxtrain.storage.paths import as_path, is_remote

logger = logging.getLogger(__name__)


def list_task(spec: ImageSpec, to_evaluate: bool) -> dict[str, Listing]:
    """The task's files under "path", and its validation files, if any, under "val_path"."""
    given = {"path": spec.path, "val_path": spec.val_path, "empty": spec.unconditional}
    named = {key: _one(path) for key, path in given.items() if path is not None}
    # A metadata file names pictures that lie beside it.
    tables = [path for path in named.values() if path.lower().endswith(RECORD_SUFFIXES)]
    folders = [str(folder_beside(as_path(table))) for table in tables if is_remote(table)]
    paths = dict(zip(named, map(existing, local_paths([*named.values()], folders)), strict=True))
    if "val_path" in paths and paths["val_path"].samefile(paths["path"]):
        logger.warning("tasks.%s: val_path is path; nothing is held out", one_line(spec.name))
    listings = {}
    for key in ("path", "val_path"):
        if (path := paths.get(key)) is None:
            continue
        # The validation data and the empty prompt often lie in the training folder.
        others = [other for other in paths.values() if not other.samefile(path)]
        whole = list_files(path, without=others, siblings=path.suffix.lower() in RECORD_SUFFIXES)
        examples = _examples(whole)
        splits = _splits(whole, examples)
        is_trained_on = key == "path" and not to_evaluate
        if splits is None:
            listings[key] = whole
            notice = held_out_warning(path, list(examples.values())) if is_trained_on else None
        else:
            other: Use = "evaluating on" if to_evaluate else "validating on"
            use = "training on" if is_trained_on else other
            used, val, notice = splits.choose(use, validate="val_path" not in paths)
            listings[key] = _part(whole, examples, used)
            if val:
                listings["val_path"] = _part(whole, examples, val)
        if notice:
            logger.warning("tasks.%s: %s", one_line(spec.name), notice)
    return listings


def kind_of(listing: Listing) -> str:
    """Whether the files hold "pixels" or "latents"."""
    if listing.path != listing.root:
        if (suffix := listing.path.suffix.lower()) not in (*ARRAY_SUFFIXES, *RECORD_SUFFIXES):
            raise DataError(
                f"{listing.path} is no data for a diffusion model. Give a folder of pictures, "
                f"their metadata file, or latents ({', '.join(ARRAY_SUFFIXES)})."
            )
        return "latents" if suffix in ARRAY_SUFFIXES else "pixels"
    if not (arrays := listing.ending_in(ARRAY_SUFFIXES)):
        return "pixels"
    pictures = listing.ending_in(PICTURE_SUFFIXES)
    stems = {_stem(name) for name in pictures}
    own = [name for name in arrays if not _is_cache(name, stems)]
    return "latents" if whole_arrays(listing) or len(own) > len(pictures) else "pixels"


def _one(given: str | Sequence[str]) -> str:
    paths = [given] if isinstance(given, str | os.PathLike) else given
    if len(paths) != 1 or (set(str(paths[0])) & set("*?") and not os.path.exists(paths[0])):
        raise ConfigError(f"{given!r:.200} is not one folder or file. Make a task of each.")
    return os.fspath(paths[0])


def _stem(name: str) -> str:
    return name.rpartition("/")[2].rpartition(".")[0]


def _is_cache(name: str, picture_stems: set[str]) -> bool:
    """Whether another trainer has left this array for a picture: `cat_0512x0512_sdxl.npz`."""
    stem = _stem(name)
    starts = (stem[:end] for end, letter in enumerate(stem) if letter in "_.")
    return not picture_stems.isdisjoint(starts) and not names_a_role(name)


def _examples(listing: Listing) -> dict[str, str]:
    """The files of a folder that hold examples, each with what may tell its split."""
    if listing.path != listing.root:
        return {}
    if kind_of(listing) == "latents":
        return {name: name for name in listing.ending_in(ARRAY_SUFFIXES)}
    if tables := tables_of_pictures(listing):
        return {name: name for name in tables}
    captions = {name: name for name in split_tables(listing)}
    if find_splits(listing.root, captions):
        return captions
    # A picture's own name is too often its subject: train.jpg.
    return {name: name.rpartition("/")[0] for name in listing.ending_in(PICTURE_SUFFIXES)}


def _splits(listing: Listing, examples: dict[str, str]) -> Splits | None:
    if not examples:
        return None
    return card_splits(listing.root, list(examples)) or find_splits(listing.root, examples)


def _part(whole: Listing, examples: dict[str, str], chosen: list[str]) -> Listing:
    """The listing of the `chosen` examples, with the files that may hold their captions."""
    stamp = digest([whole.stamp, chosen])
    if kind_of(whole) == "latents":  # Whole arrays are found at the top of a listing.
        folder = posixpath.commonpath([posixpath.dirname(name) for name in chosen])
        names = [name.removeprefix(f"{folder}/") for name in chosen]
        versions = {name: whole.versions[old] for name, old in zip(names, chosen, strict=True)}
        return Listing(whole.root / folder, whole.root / folder, names, stamp, versions)
    if tables_of_pictures(whole):
        return replace(whole, names=chosen, stamp=stamp)
    if chosen[0].lower().endswith(RECORD_SUFFIXES):  # It is read as if it were named outright.
        if len(chosen) > 1:
            raise DataError(f"{whole.root} has both {chosen[0]} and {chosen[1]}. Set path to one.")
        return replace(whole, path=whole.root / chosen[0], stamp=stamp)
    kept, split = set(chosen), split_of(examples[chosen[0]])
    non_data = non_data_files(whole.root, [name for name in whole.names if name not in examples])

    def belongs(name: str) -> bool:
        if name in examples:
            return name in kept
        own = split_of(posixpath.dirname(name))
        if own is None and name.lower().endswith(RECORD_SUFFIXES):
            own = split_of(name)
        return own in (None, split) and name not in non_data

    names = [name for name in whole.names if belongs(name)]
    return replace(whole, names=names, stamp=stamp, other_splits=frozenset(examples.keys() - kept))
