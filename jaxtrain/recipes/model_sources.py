"""Finds the folder of a model, and of an adapter's base: on a disk, in a bucket or on the hub."""

import fnmatch
import posixpath
from pathlib import Path
from typing import Any

from jaxtrain.data.files.objects import fetch, local_copy, missing_object, objects_at
from jaxtrain.errors import ConfigError, DataError, did_you_mean
from jaxtrain.models.pretrained import adapter, hub, hub_config
from jaxtrain.models.pretrained.model_folder import TOKEN_IDS, base_source, is_adapter_folder
from jaxtrain.storage import as_path, is_remote
from jaxtrain.training.run_folder import is_run

# Older models have these in `config.json`.
_SAMPLING = (
    "do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty",
    "no_repeat_ngram_size", "num_beams", "length_penalty", "max_length", "max_new_tokens",
)  # fmt: skip


def locate(name: str, *, weights: bool, revision: str | None = None) -> Path:
    """The local folder of a model or an adapter. One in a bucket always comes with its weights."""
    folder = as_path(name)
    if is_remote(folder):
        return _fetched(name)
    if not folder.exists() and not folder.is_absolute() and len(folder.parts) > 1:
        _refuse_among_runs(folder)
    return hub.locate(name, weights=weights, revision=revision)


def _refuse_among_runs(folder: Path) -> None:
    """`runs/typo` has the form of a hub name, but is none if `runs/` holds runs."""
    runs = [file.parent for file in Path(folder.parts[0]).glob("*/run.json") if is_run(file.parent)]
    if runs:
        raise ConfigError(f"{folder} does not exist.{did_you_mean(str(folder), map(str, runs))}")


def _fetched(url: str) -> Path:
    try:
        listed = objects_at(url, recursive=False)
    except DataError as error:
        raise ConfigError(str(error)) from None
    if not (listed or objects_at(url)):
        raise ConfigError(missing_object(url))
    folder = url.removeprefix("gs://").rstrip("/")
    named = {posixpath.relpath(one.name, folder): one for one in listed}
    if named.keys().isdisjoint(hub.CONFIGS):
        raise ConfigError(
            f"{url} has no config.json or run.json. Give a run folder, or the folder of a model or "
            "an adapter."
        )
    wanted = [named[name] for pattern in hub.ALL_FILES for name in fnmatch.filter(named, pattern)]
    return local_copy(fetch(wanted), url)


def base_folder(folder: Path, *, weights: bool) -> Path:
    """The folder of an adapter's base, downloaded if need be. A model's folder is its own."""
    if not is_adapter_folder(folder):
        return folder
    adapter.unused_options(folder)  # Refuses before a download, not after it.
    name, revision = base_source(folder)
    try:
        base = locate(name, weights=weights, revision=revision)
        if not (base / "config.json").is_file():
            raise ConfigError(f"{name} is an adapter too.")
    except ConfigError as error:
        raise ConfigError(
            f"The adapter {folder} needs its base: {error} If the base has moved, set "
            f"base_model_name_or_path in {hub.ADAPTER_CONFIG}."
        ) from None
    return base


def generation_settings(folder: Path) -> dict[str, Any]:
    """How a model or an adapter asks to be sampled, and its special ids."""
    base = base_folder(folder, weights=False)
    config = hub.read_json(base / "config.json")
    own = hub.read_json(folder / "generation_config.json")
    own = own or hub.read_json(base / "generation_config.json")
    settings = {key: config.get(key) for key in (TOKEN_IDS if own else TOKEN_IDS + _SAMPLING)}
    settings = {key: x for key, x in [*settings.items(), *own.items()] if x is not None}
    # With the first, `transformers` would take the file for a mere copy of `config.json`.
    for key in ("_from_model_config", "transformers_version"):
        settings.pop(key, None)
    return settings


def unused_settings(folder: Path) -> dict[str, Any]:
    """The settings of a model or an adapter that jaxtrain neither follows nor refuses."""
    source = hub.read_json(base_folder(folder, weights=False) / "config.json")
    unused = hub_config.unread_settings(source) | generation_settings(folder)
    unused = {key: x for key, x in unused.items() if key not in (*TOKEN_IDS, "use_cache")}
    return unused | adapter.unused_options(folder)
