"""Fetching a data set that is named `hf://datasets/OWNER/NAME[@REVISION][/PATH]`."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from jaxtrain.data.files.published import CARD, card_patterns
from jaxtrain.errors import DataError

_NAME = re.compile(
    r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/convert/[^/]+|refs/pr/\d+|[^/]+))?(?:/(.*))?"
)


def local_path(path: str | os.PathLike[str]) -> str:
    """Where a hub data set's files are, downloaded if need be. Any other path stays as it is."""
    if not (path := os.fspath(path)).startswith("hf://"):
        return path
    if not (match := _NAME.fullmatch(path)) or ".." in path.split("/"):
        raise DataError(f"{path:.200} is no data set's name. Write hf://datasets/OWNER/NAME.")
    name, revision, inside = match[1], match[2] and unquote(match[2]), (match[3] or "").strip("/")
    if inside:
        return str(_download(name, revision, [inside.replace("**/", "*"), f"{inside}/*"]) / inside)
    # The card comes first, so that only one config is fetched.
    patterns = [pattern for _, pattern in card_patterns(_download(name, revision, [CARD, ".git*"]))]
    return str(_download(name, revision, patterns or None))


def _download(name: str, revision: str | None, patterns: list[str] | None) -> Path:
    import huggingface_hub

    try:
        return Path(
            huggingface_hub.snapshot_download(
                name, repo_type="dataset", revision=revision, allow_patterns=patterns
            )
        )
    except Exception as error:  # Which one depends on the library's version and its HTTP client.
        reason = " ".join(str(error).split())
        raise DataError(
            f"the data set {name:.200} cannot be fetched from the Hugging Face hub. Check the "
            f"spelling and the network; a gated or private one needs HF_TOKEN. ({reason:.200})"
        ) from error
