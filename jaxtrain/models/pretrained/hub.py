"""Finds a model by its Hugging Face hub name, or in a folder of that layout. Imports no JAX."""

import functools
import json
from pathlib import Path
from typing import Any

from jaxtrain.errors import ConfigError

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
INDEX = "model.safetensors.index.json"
_MAX_JSON_BYTES = 64 << 20


def locate(name: str, *, weights: bool) -> Path:
    """The local folder of a model, downloading it first if `name` is no folder.

    Without `weights`, only the config and the tokenizer are fetched.

    Raises:
        ConfigError: there is no such model, or the hub cannot be reached.
    """
    folder = Path(name).expanduser()
    # `runs/typo` has the form of a hub name, but is a local path if `runs` exists.
    has_local_parent = len(folder.parts) > 1 and folder.parent.exists()
    looks_like_path = folder.is_absolute() or name.startswith((".", "~"))
    if folder.exists() or has_local_parent or looks_like_path:
        if not (folder / "config.json").is_file():
            problem = "has no config.json or run.json" if folder.exists() else "does not exist"
            raise ConfigError(
                f"{name} {problem}. Give a run folder, a model's folder or a hub name."
            )
        return folder
    return _download(name, weights)


@functools.cache
def _download(name: str, weights: bool) -> Path:
    import huggingface_hub

    patterns = ["config.json", "generation_config.json", *_TOKENIZER_FILES]
    patterns += ["model*.safetensors", INDEX] if weights else []
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # Which one depends on the library's version and its HTTP client.
        raise ConfigError(f"{name} is no local folder, and {_explain(error)}") from error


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
