"""Turns the paths that a user gives, of a bucket or the hub too, into paths on this machine."""

import os
from collections.abc import Sequence

from jaxtrain.data.files import hub
from jaxtrain.storage.objects import fetch, find_objects, local_copy, objects_at
from jaxtrain.storage.paths import PathLike, as_path, is_remote


def local_paths(paths: Sequence[PathLike], also: Sequence[str] = ()) -> list[str]:
    """Where each file, folder or glob is on this machine, fetched if need be.

    Those in buckets are fetched into one folder, so that a file that lies in another of the
    `paths` does so here too.

    Args:
        paths: On a disk, `gs://...` or `hf://datasets/...`. Any other scheme is refused.
        also: Files or folders in a bucket that are fetched with them, if they exist.
    """
    given = [hub.local_path(path) for path in paths]
    for path in given:
        as_path(path)
    if not (urls := list(filter(is_remote, given))):
        return given
    objects = [one for url in urls for one in find_objects(url)]
    root = fetch([*objects, *(one for url in also for one in objects_at(url))])
    return [os.fspath(local_copy(root, path)) if is_remote(path) else path for path in given]
