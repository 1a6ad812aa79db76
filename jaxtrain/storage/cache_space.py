"""The cache's size limit: which entries live processes use, and evicting the others.

Each process lists its entries in a file under `users/`, whose lock it holds while it lives. An
entry is listed before it is opened, under the same lock that eviction holds.
"""

import atexit
import contextlib
import dataclasses
import logging
import os
import re
import shutil
import uuid
from pathlib import Path

from jaxtrain.errors import ConfigError
from jaxtrain.storage.locks import locked

logger = logging.getLogger(__name__)

MANIFEST = "manifest.json"
ITEM_SUFFIX = ".item"
_DEFAULT_LIMIT = "50GB"
_ENTRY = re.compile(r"[0-9a-f]{32}(\.partial|\.replaced)?")


@dataclasses.dataclass
class _User:
    """This process, in one cache. `added` is in bytes since it last weighed the cache, if ever."""

    file: Path
    held: contextlib.ExitStack
    entries: set[Path] = dataclasses.field(default_factory=set)
    added: int | None = None
    has_warned: bool = False


_users: dict[tuple[int, Path], _User] = {}


def size_limit() -> int:
    """`$JAXTRAIN_CACHE_LIMIT` in bytes."""
    from pydantic import ByteSize, TypeAdapter  # Slow to import, and a warm start needs no limit.

    text = os.environ.get("JAXTRAIN_CACHE_LIMIT") or _DEFAULT_LIMIT
    # Pydantic alone would read "1,5GB" as one byte.
    if re.fullmatch(r"[0-9]+(\.[0-9]+)? ?([KMGTP]i?B|B)?", text, re.IGNORECASE):
        return int(TypeAdapter(ByteSize).validate_python(text))
    raise ConfigError(f"JAXTRAIN_CACHE_LIMIT is {text!r:.60}. Give a size, such as 200GB or 2TB.")


def make_folder(folder: Path) -> None:
    """Makes a folder of the cache, which only those can enter who may write to the cache itself."""
    folder.parent.parent.mkdir(parents=True, exist_ok=True)
    folder.parent.mkdir(0o700, exist_ok=True)
    shared = folder.parent.stat().st_mode
    mode = 0o700 | (0o070 if shared & 0o2020 else 0) | (0o007 if shared & 0o002 else 0)
    folder.mkdir(mode, exist_ok=True)
    if (found := folder.stat().st_mode) & 0o777 & ~mode:
        with contextlib.suppress(OSError):  # It is another user's, or the disk has no modes.
            folder.chmod(found & (0o7000 | mode))


def use(root: Path, folder: Path) -> None:
    """Keeps the entry `folder`, built or not, from eviction for as long as this process lives."""
    user = _users.get((os.getpid(), root))
    if not (user and folder in user.entries and user.file.exists()):
        make_folder(root / "users")
        with locked(root / "users.lock", wait=True):
            user = _this_process(root)
            with user.file.open("a", encoding="utf-8") as file:
                file.write(f"{folder.name}\n")
            user.entries.add(folder)
    with contextlib.suppress(FileNotFoundError):
        os.utime(folder)


def make_room(root: Path, added: int, limit: int) -> None:
    """After `added` bytes were built, evicts the least recently used entries down to `limit`.

    Compiled programs go first: data takes far longer to prepare, and its files may be gone.
    """
    user = _users[os.getpid(), root]
    if user.added is not None and user.added + added < limit // 100:
        user.added += added  # Weighing after each of a thousand small entries would be quadratic.
        return
    user.added = 0
    entries = _entries(root)
    total = sum(size for _, size, _ in entries)
    if total <= limit:
        return
    with locked(root / "users.lock", wait=True):
        in_use = _in_use(root)
        for _, size, path in sorted(entries, key=lambda e: (e[2].parent.name != "compiled", e)):
            if total > limit and path.stem not in in_use:
                _remove(path)
                _remove_lock(path.with_suffix(".lock"))
                total -= size
    if total > limit and not user.has_warned:
        user.has_warned = True
        logger.warning(
            "The cache in %s holds %s bytes that live runs use, over its limit of %s. Raise "
            "JAXTRAIN_CACHE_LIMIT, or this data may have to be prepared again for a later run.",
            *(root, f"{total:,}", f"{limit:,}"),
        )


def _this_process(root: Path) -> _User:
    user = _users.get((os.getpid(), root))
    if user is None or not user.file.exists():  # The whole cache may have been deleted.
        if user:
            user.held.close()
        user = _User(root / "users" / f"{uuid.uuid4().hex}.txt", contextlib.ExitStack())
        user.file.touch()
        user.held.enter_context(locked(user.file.with_suffix(".lock")))
        _users[os.getpid(), root] = user
    return user


@atexit.register
def _leave() -> None:
    for (pid, _), user in _users.items():
        if pid == os.getpid():
            user.held.close()
            _forget(user.file)


def _in_use(root: Path) -> set[str]:
    """The names of the entries that live processes use. The lists of dead ones are removed."""
    names: set[str] = set()
    for file in root.glob("users/" + "[0-9a-f]" * 32 + ".txt"):
        try:
            with locked(file.with_suffix(".lock")):
                pass
        except OSError:  # It is held, or is another user's and may be.
            with contextlib.suppress(FileNotFoundError):
                names.update(file.read_text("utf-8", "replace").split())
        else:
            _forget(file)
    return names


def _entries(root: Path) -> list[tuple[float, int, Path]]:
    """Each entry's last use, size and path. What else lies in the folder is not the cache's."""
    paths = [
        path
        for path in root.glob("*/*")
        if _ENTRY.fullmatch(path.name) and (path.suffix or os.path.exists(path / MANIFEST))
    ]
    paths += root.glob("*/" + "[0-9a-f]" * 32 + ITEM_SUFFIX)
    paths += root.glob("compiled/*-cache")  # As JAX itself stores programs.
    entries = []
    for path in paths:
        with contextlib.suppress(OSError):  # Another process is building or evicting it.
            files = list(path.rglob("*")) if path.is_dir() else [path]
            entries.append((path.stat().st_mtime, sum(f.stat().st_size for f in files), path))
    return entries


def _forget(user_file: Path) -> None:
    _remove(user_file)
    _remove_lock(user_file.with_suffix(".lock"))


def _remove_lock(lock: Path) -> None:
    _remove(lock)
    _remove(lock.with_name(f"{lock.name}.lease"))


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        if not path.is_dir():
            return path.unlink()
        # Under this name, what a kill leaves of it is still found and counted.
        if (path / MANIFEST).exists() and not path.suffix:
            shutil.rmtree(path.with_suffix(".replaced"), ignore_errors=True)
            path = path.rename(path.with_suffix(".replaced"))
        shutil.rmtree(path)
