"""Paths that may be on a disk or in a Google Cloud Storage bucket. Imports no JAX."""

import base64
import os
import re
from pathlib import Path
from typing import cast

from jaxtrain.errors import ConfigError

PathLike = str | os.PathLike[str]

# `pathlib.Path("gs://bucket")` keeps one slash of the two. One letter is a Windows drive.
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://|(gs):/")


def is_remote(path: PathLike) -> bool:
    """Whether `path` is in a bucket."""
    return os.fspath(path).startswith("gs://")


def as_path(path: PathLike) -> Path:
    """A `pathlib.Path`, or for `gs://` a `BucketPath`, which has the same everyday methods.

    Never pass the result to `Path()`, `open()`, `os` or `shutil`, which know no buckets.

    Raises:
        ConfigError: for any other scheme.
    """
    text = os.fspath(path)
    if not (scheme := _SCHEME.match(text)):
        return Path(text)
    if scheme[1] not in (None, "gs"):
        raise ConfigError(
            f"{text:.200} has the scheme {scheme[0]:.40}, which jaxtrain cannot use here. Give a "
            "path on a disk, or gs://BUCKET/FOLDER."
        )
    if not re.match(r"gs://[a-z0-9][a-z0-9._-]*(/|$)", text):
        raise ConfigError(
            f"{text:.200} names no bucket. Write gs://BUCKET/FOLDER, in Python as a string: "
            "pathlib.Path drops one of the two slashes."
        )
    from jaxtrain.storage.buckets import bucket_path  # Its client takes a second to import.

    return cast(Path, bucket_path(text))


def crc32c_of(file: Path) -> str:
    """The checksum of a file on a disk, spelled as a bucket lists its own."""
    import google_crc32c

    checksum = google_crc32c.Checksum()
    with file.open("rb") as stream:
        while block := stream.read(2**20):
            checksum.update(block)
    return base64.b64encode(checksum.digest()).decode()
