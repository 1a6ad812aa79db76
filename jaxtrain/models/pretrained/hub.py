"""Finds a model by its Hugging Face hub name, or in a folder of that layout. Imports no JAX."""

import functools
import json
from pathlib import Path
from typing import Any, NamedTuple

from jaxtrain.errors import ConfigError, naming_file

INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_RECORD = "jaxtrain.json"
"""Beside an adapter, the keys of ours that a model has in `config.json`."""
_SMALL_FILES = (
    "config.json", "generation_config.json", ADAPTER_CONFIG, ADAPTER_WEIGHTS, "tokenizer.json",
    "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
    ADAPTER_RECORD, "preprocessor_config.json", "processor_config.json", "chat_template.json",
)  # fmt: skip
ALL_FILES = (*_SMALL_FILES, "model*.safetensors", INDEX)
"""Patterns for what is read of a folder."""
CONFIGS = ("config.json", ADAPTER_CONFIG)
"""A folder opens only if it has one of these."""
_MAX_JSON_BYTES = 64 << 20


class Source(NamedTuple):
    """A folder, or a hub name with perhaps a branch or a commit."""

    name: str
    revision: str | None = None


def locate(name: str, *, weights: bool, revision: str | None = None) -> Path:
    """The local folder of a model or an adapter, downloading it first if `name` is no folder.

    A hub name may go on with a subfolder, as in `owner/repo/final`. Without `weights`, only the
    configs, the tokenizer and an adapter are fetched.

    Raises:
        ConfigError: there is no such model, or the hub cannot be reached.
    """
    folder = Path(name).expanduser()
    if is_local(name):
        problem = "has no config.json or run.json" if folder.exists() else "does not exist"
    else:
        folder = download(name, ALL_FILES if weights else _SMALL_FILES, revision)
        problem = "has no config.json on the hub (for a subfolder, write OWNER/REPO/SUBFOLDER)"
    if not any((folder / file).is_file() for file in CONFIGS):
        raise ConfigError(
            f"{name} {problem}. Give a run folder, the folder of a model or an adapter, or a hub "
            "name."
        )
    return folder


def is_local(name: str) -> bool:
    """Whether `name` means a folder, which may not exist, and not something on the hub."""
    folder = Path(name).expanduser()
    # A local `owner/` says nothing about `owner/repo`, but a local `owner/repo/` is meant.
    is_in_local_repo = len(folder.parts) > 2 and Path(*folder.parts[:2]).exists()
    looks_like_path = folder.is_absolute() or name.startswith((".", "~"))
    return folder.exists() or is_in_local_repo or looks_like_path


@functools.cache
def download(name: str, files: tuple[str, ...], revision: str | None = None) -> Path:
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
