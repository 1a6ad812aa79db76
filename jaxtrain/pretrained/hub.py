"""The files of the Hugging Face layout, and finding them on a disk, a bucket or the hub."""

import fnmatch
import functools
import json
import posixpath
from pathlib import Path
from typing import Any, NamedTuple

from jaxtrain.errors import ConfigError, DataError, did_you_mean, naming_file
from jaxtrain.storage.objects import fetch, local_copy, missing_object, objects_at
from jaxtrain.storage.paths import as_path, is_remote
from jaxtrain.training.run_folder import is_run

INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_RECORD = "jaxtrain.json"
"""Beside an adapter, the keys of ours that a model has in `config.json`."""
SMALL_FILES = (
    "config.json", "generation_config.json", ADAPTER_CONFIG, ADAPTER_WEIGHTS, "tokenizer.json",
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
    ADAPTER_RECORD, "preprocessor_config.json", "processor_config.json", "chat_template.json",
)  # fmt: skip
ALL_FILES = (*SMALL_FILES, "model*.safetensors", INDEX)
"""Patterns for what is read of a folder."""
CONFIGS = ("config.json", ADAPTER_CONFIG)
"""A folder opens only if it has one of these."""
HEAD = "lm_head.weight"
TOKEN_IDS: tuple[str, ...] = ("bos_token_id", "eos_token_id", "pad_token_id")
_SIGNS = [
    f"{'*/' * depth}{name}"
    for depth in range(3)
    for name in (*CONFIGS, "model_index.json", "run.json")
]
_MAX_JSON_BYTES = 64 << 20


class Source(NamedTuple):
    """A folder, or a hub name with perhaps a branch or a commit."""

    name: str
    revision: str | None = None


def locate(name: str, files: tuple[str, ...], revision: str | None = None) -> Path:
    """The local folder that `name` stands for, which need not exist.

    Of a bucket or of the hub, the files that match these patterns are fetched. A hub name may go on
    with a subfolder, as in `owner/repo/final`.

    Raises:
        ConfigError: the bucket or the hub has nothing of that name, or cannot be reached.
    """
    if is_remote(as_path(name)):
        return _fetch(name, files)
    if _is_local(name):
        return Path(name).expanduser()
    # `models/typo` has the form of a hub name, but is none if `models/` holds models or runs.
    owner = Path(Path(name).parts[0])
    signs = (file for pattern in _SIGNS for file in owner.glob(pattern))
    if near := [str(f.parent) for f in signs if f.name != "run.json" or is_run(f.parent)]:
        raise ConfigError(
            f"{Path(name)} does not exist.{did_you_mean(str(Path(name)), near)} As {owner}/ holds "
            "models, the hub is not asked for it."
        )
    return _download(name, files, revision)


def _fetch(url: str, files: tuple[str, ...]) -> Path:
    try:
        listed = objects_at(url, recursive=False)
    except DataError as error:
        raise ConfigError(str(error)) from None
    if not (listed or objects_at(url)):
        raise ConfigError(missing_object(url))
    named = {posixpath.relpath(one.name, url.removeprefix("gs://")): one for one in listed}
    wanted = [named[name] for pattern in files for name in fnmatch.filter(named, pattern)]
    return local_copy(fetch(wanted), url) if wanted else as_path(url)


def _is_local(name: str) -> bool:
    """Whether `name` means a folder, which may not exist, and not something on the hub."""
    folder = Path(name).expanduser()
    # A local `owner/` says nothing about `owner/repo`, but a local `owner/repo/` is meant.
    is_in_local_repo = len(folder.parts) > 2 and Path(*folder.parts[:2]).exists()
    looks_like_path = folder.is_absolute() or name.startswith((".", "~"))
    return folder.exists() or is_in_local_repo or looks_like_path


@functools.cache
def _download(name: str, files: tuple[str, ...], revision: str | None = None) -> Path:
    """The local folder of `OWNER/REPO[/SUBFOLDER]`, with its files that match these patterns."""
    import huggingface_hub

    parts = name.rstrip("/").split("/")
    repo, subfolder = "/".join(parts[:2]), parts[2:]
    patterns = ["/".join([*subfolder, file]) for file in files]
    try:
        root = huggingface_hub.snapshot_download(repo, revision=revision, allow_patterns=patterns)
    except Exception as error:  # Which one depends on the library's version and its HTTP client.
        raise ConfigError(f"{name} does not exist as a folder, and {_explain(error)}") from error
    return Path(root, *subfolder)


def _explain(error: Exception) -> str:
    response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    status = getattr(response, "status_code", None)
    if status in (401, 403, 404) or type(error).__name__ == "HFValidationError":
        return (
            "the Hugging Face hub has no model of that name for you. Check the spelling; a gated "
            "or private model needs HF_TOKEN."
        )
    reason = " ".join(str(error).split())[:200]
    return f"it cannot be downloaded from the Hugging Face hub. Check the network. ({reason})"


def write_text(file: Path, text: str) -> None:
    """Writes one of a model's files. An OSError names it, which a full disk's would not."""
    with naming_file(file):
        file.write_text(text, encoding="utf-8")


def read_json(file: Path) -> dict[str, Any]:
    """The object in one of a model's JSON files; empty if the file is absent."""
    if not file.is_file():
        return {}
    try:
        if file.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError("it is over 64 MB")
        if not isinstance(content := json.loads(file.read_bytes()), dict):
            raise ValueError("it holds no object")
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"{file} cannot be read as JSON: {error}.") from None
    return content
