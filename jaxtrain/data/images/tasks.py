"""From the files of a diffusion model's tasks to rows of pictures or of latents."""

import hashlib
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from jaxtrain.data.files.listing import Listing
from jaxtrain.data.held_out import Split
from jaxtrain.data.images.caption_tables import CaptionReading
from jaxtrain.data.images.latent_files import read_embeddings
from jaxtrain.data.images.latent_store import open_latents
from jaxtrain.data.images.picture_store import open_pictures
from jaxtrain.data.images.rows import LatentRows, PixelRows, Side, spread
from jaxtrain.data.images.spec import ImageRows, ImageSpec, ImageTasks
from jaxtrain.data.images.task_files import kind_of, list_task
from jaxtrain.data.task_errors import check_tasks, naming, tell_of_no_validation
from jaxtrain.errors import ConfigError, DataError, one_line
from jaxtrain.storage.cache import digest

logger = logging.getLogger(__name__)

MAX_CAPTIONS = 100_000
MAX_IMAGE_SIZE = 2048

_T = TypeVar("_T")
_Key = tuple[str, str]  # A task's name, and "path" or "val_path".


def prepare_image_tasks(
    specs: Sequence[ImageSpec],
    *,
    image_size: int,
    channels: int | None,
    val_fraction: float,
    seed: int,
    to_evaluate: bool = False,
    encoded: bool = False,
    as_format_2: bool = False,
) -> ImageTasks:
    """Turns each task into memory-mapped rows, doing only the work that the cache lacks.

    Args:
        specs: The tasks: all of pictures, or all of latents.
        image_size: The side that pictures are resized and cropped to. Latents keep their own.
        channels: 1 or 3; None means 1 if every picture is grey. Latents must have this many.
        val_fraction: The share held out of each task that has no validation files.
        seed: Draws the held-out examples, `as_format_2`.
        to_evaluate: Of a folder with splits, `train` gets the validation or else the test split.
        encoded: The rows are for an encoder, so they must be pictures.
        as_format_2: Reads and splits as the runs of formats 1 and 2 did.

    Raises:
        DataError: A file is missing or damaged, or the tasks' data do not fit together.
        ConfigError: A setting is wrong, or the latents' layout is in doubt.
    """
    check_tasks(specs, val_fraction)
    named = {spec.name: spec for spec in specs}
    if len(named) < len(specs):
        raise ConfigError("Two tasks have the same name. Rename one.")
    listings: dict[_Key, Listing] = {}
    for spec in specs:
        with naming(spec.name):
            found = list_task(spec, to_evaluate)
        listings |= {(spec.name, key): listing for key, listing in found.items()}
    kind = _agreed({key: kind_of(listing) for key, listing in listings.items()}, "data")
    if kind == "pixels":
        whole, tasks = _pixels(named, listings, image_size, channels, as_format_2)
    elif encoded:
        raise ConfigError(
            "The data holds latents and embeddings already, so there is nothing to encode. Leave "
            "diffusion.autoencoder and diffusion.text_encoder out; samples.decoder and "
            "samples.encoder connect such a run to its encoders."
        )
    else:
        whole, tasks = _latents(named, listings, channels)
    split = Split(val_fraction, seed if as_format_2 else None)
    for name in named:
        train, val = whole[name, "path"], whole.get((name, "val_path"))
        if val is None:
            val = replace(train, side=Side(split, held_out=True))
            train = replace(train, side=Side(split, held_out=False))
        tasks.train[name] = train
        tasks.fingerprints[f"data.tasks.{name}.path"] = _fingerprint(train, tasks)
        if len(val):
            tasks.val[name] = val
            tasks.fingerprints[f"data.tasks.{name}.val_path"] = _fingerprint(val, tasks)
        tasks.summary.append(
            f"{one_line(name)}: {len(train):,} training and {len(val):,} validation examples"
        )
    tell_of_no_validation([name for name in named if val_fraction and name not in tasks.val])
    pictures = [rows for rows in tasks.train.values() if isinstance(rows, PixelRows)]
    captions = sorted({text for rows in pictures for text in rows.distinct_captions(MAX_CAPTIONS)})
    return replace(tasks, captions=[captions[i] for i in spread(len(captions), MAX_CAPTIONS)])


def _each(items: Mapping[_Key, Any], function: Callable[[str, Any], _T]) -> dict[_Key, _T]:
    """`function(task, item)` for every item, with the task's name put on its errors."""
    results = {}
    for key, item in items.items():
        with naming(key[0]):
            results[key] = function(key[0], item)
    return results


def _agreed(values: Mapping[_Key, _T], what: str) -> _T:
    """The one value that all tasks have."""
    (first_key, first), *others = values.items()
    for key, value in others:
        if value != first:
            raise DataError(
                f"One model needs one kind of {what}, but tasks.{one_line('.'.join(first_key))} "
                f"has {first} and tasks.{one_line('.'.join(key))} has {value}. "
                "Make them agree, or train on them apart."
            )
    return first


def _pixels(
    specs: Mapping[str, ImageSpec],
    listings: Mapping[_Key, Listing],
    size: int,
    channels: int | None,
    as_format_2: bool,
) -> tuple[Mapping[_Key, ImageRows], ImageTasks]:
    """All rows of each path, and tasks that have none yet."""
    if not 1 <= size <= MAX_IMAGE_SIZE:
        raise ConfigError(f"data.image_size is {size}. Use 1 to {MAX_IMAGE_SIZE}.")
    if channels not in (None, 1, 3):
        raise ConfigError(f"data.channels is {channels}. Pictures have 1 (grey) or 3 (colour).")
    for name, spec in specs.items():
        for key in ("layout", "latent_scale", "unconditional"):
            if getattr(spec, key) != getattr(ImageSpec, key):
                raise ConfigError(
                    f"tasks.{one_line(name)}.{key} is for latents, not pictures. Remove it."
                )
    how = {
        n: CaptionReading.of(spec.encoding, spec.fields, as_format_2) for n, spec in specs.items()
    }
    stores = _each(listings, lambda name, files: open_pictures(files, how[name], size))
    channels = channels or max(store.pixels.shape[-1] for store in stores.values())
    rows = {key: PixelRows(store, Side(), channels) for key, store in stores.items()}
    summary = f"{'Grey' if channels == 1 else 'Colour'} pictures of {size} x {size}"
    return rows, ImageTasks("pixels", {}, {}, (size, size, channels), {}, [summary])


def _latents(
    specs: Mapping[str, ImageSpec], listings: Mapping[_Key, Listing], channels: int | None
) -> tuple[Mapping[_Key, ImageRows], ImageTasks]:
    """All rows of each path, and tasks that have none yet."""
    for name, spec in specs.items():
        if not 0 < spec.latent_scale < math.inf:
            raise ConfigError(
                f"tasks.{one_line(name)}.latent_scale is {spec.latent_scale}. Use more than 0."
            )
    scale = _agreed({key: float(specs[key[0]].latent_scale) for key in listings}, "latent_scale")
    stores = _each(listings, lambda _, files: open_latents(files))
    saved = _agreed({key: s.latents.shape[1:] for key, s in stores.items()}, "latent shape")
    width = _agreed(
        {key: s.embeddings.values.shape[1] for key, s in stores.items()}, "embedding width"
    )
    layout = _agreed(_each(stores, lambda name, _: _layout(specs[name].layout, saved)), "layout")
    is_first = layout == "channels_first"
    shape = (saved[1], saved[2], saved[0]) if is_first else (saved[0], saved[1], saved[2])
    if channels not in (None, shape[2]):
        raise ConfigError(
            f"data.channels is {channels}, but latents of shape {saved}, {layout}, have "
            f"{shape[2]}. Remove it, or set the tasks' layout."
        )
    if any(spec.layout == "auto" for spec in specs.values()):
        logger.info("Reading latents of shape %s as %s. Set `layout:` if not so.", saved, layout)
    length = max(store.longest for store in stores.values())
    rows = {key: LatentRows(s, Side(), is_first, scale, length) for key, s in stores.items()}
    summary = (
        f"Latents of {shape[0]} x {shape[1]} with {shape[2]} channels, saved {layout}; root mean "
        f"square {next(iter(stores.values())).rms * scale:.3g} after latent_scale {scale:g}; "
        f"text embeddings of {length} x {width}"
    )
    empty, empty_mask = _unconditional(specs, (length, width))
    tasks = ImageTasks("latents", {}, {}, shape, {}, [summary], layout=layout, latent_scale=scale)
    return rows, replace(
        tasks, embedding_shape=(length, width), unconditional=empty, unconditional_mask=empty_mask
    )


def _layout(given: str, shape: Sequence[int]) -> str:
    if given in ("channels_first", "channels_last"):
        return given
    if given != "auto":
        raise ConfigError(f"layout is {given!r}. Use auto, channels_first or channels_last.")
    for layout, (channels, *sides) in (("channels_first", shape), ("channels_last", shape[::-1])):
        if channels < sides[0] == sides[1] or 4 * channels <= min(sides):
            return layout
    raise ConfigError(
        f"latents of shape {tuple(shape)} could have {shape[0]} channels or {shape[2]}. Set "
        "layout to channels_first (as PyTorch has them) or channels_last."
    )


def _unconditional(
    specs: Mapping[str, ImageSpec], shape: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray] | tuple[None, None]:
    def read(_: str, path: str) -> tuple[np.ndarray, np.ndarray]:
        embeddings, mask = read_embeddings(path, shape)
        if len(mask) != 1:
            raise DataError(f"{path} holds {len(mask)} texts. Save the empty prompt's alone.")
        return embeddings[0], mask[0]

    paths = {(n, "unconditional"): s.unconditional for n, s in specs.items() if s.unconditional}
    if not (found := _each(paths, read)):
        return None, None
    _agreed({key: f"the hash {_hash(*pair):.8}" for key, pair in found.items()}, "empty prompt")
    return next(iter(found.values()))


def _hash(*arrays: np.ndarray | None) -> str:
    return hashlib.sha256(b"".join(a.tobytes() for a in arrays if a is not None)).hexdigest()


def _fingerprint(rows: ImageRows, tasks: ImageTasks) -> str:
    settings = tasks.shape, tasks.embedding_shape, tasks.layout, tasks.latent_scale
    arrays = rows.chosen, tasks.unconditional, tasks.unconditional_mask
    return digest([rows.store.fingerprint, settings, _hash(*arrays)])
