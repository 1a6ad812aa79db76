"""Writes a stored model into a new folder or a GGUF file, for `jaxtrain export`."""

import contextlib
import errno
import functools
import os
import shutil
import tempfile
from pathlib import Path

from jaxtrain.config.schema import Config
from jaxtrain.core.sharding import make_mesh
from jaxtrain.errors import ConfigError, StorageError
from jaxtrain.pretrained.gguf_file import require_gguf, write_gguf
from jaxtrain.pretrained.hub import CONFIGS
from jaxtrain.recipes.building import make_recipe
from jaxtrain.recipes.loading import open_state
from jaxtrain.recipes.recipe import require
from jaxtrain.storage.objects import objects_at
from jaxtrain.storage.paths import is_remote


def export(
    config: Config,
    checkpoint: int | str,
    out: Path,
    *,
    ema: bool | None,
    dtype: str | None = None,
    adapter: bool = False,
) -> str:
    """Fills the new folder `out`, which opens only once it is whole. Says what opens it.

    If its name ends in `.gguf`, `out` is a new file, made from that folder.
    """
    if is_gguf := out.suffix.lower() == ".gguf":
        _check_gguf(out, adapter)
    elif dtype == "q8_0":
        raise ConfigError("--dtype q8_0 is for GGUF. Give --out a name that ends in .gguf.")
    dtype = dtype or ("float16" if is_gguf else "float32")
    config, recipe = make_recipe(config.with_purpose("load"))
    if adapter:
        export_fn = require(config, recipe, "export_adapter_fn", "export adapters")
    else:
        export_fn = require(config, recipe, "export_fn", "export")
    if ema and config.train.ema_decay is None:
        raise ConfigError(f"{config.run_dir} has no averaged weights. Leave --ema out.")
    if not is_gguf and _is_taken(out):  # Old shards would be read along with the new.
        raise ConfigError(
            f"--out {out} exists and is not an empty folder. Choose another, or remove it."
        )
    ema = recipe.exports_average if ema is None else ema
    state = open_state(config, recipe, checkpoint, make_mesh(1, -1))
    out = out.resolve()
    staging = Path(tempfile.gettempdir()) if is_remote(out) else out.parent
    try:
        staging.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=staging, prefix=".exporting-") as scratch:
            (folder := Path(scratch, "model")).mkdir()
            model = state.ema_model if ema else state.model
            opener = export_fn(model, folder, "float16" if dtype == "q8_0" else dtype)
            if is_gguf:
                opener = write_gguf(folder, file := Path(scratch, out.name), dtype)
                _place(file, out)
            elif is_remote(out):
                _upload(folder, out)
            else:
                _give_usual_modes(folder)
                _move(folder, out)
    except OSError as error:
        name = f" {Path(error.filename).name}:" if error.filename else ""
        advice = f" It is written to {staging} first; TMPDIR moves that." if is_remote(out) else ""
        raise ConfigError(
            f"--out {out} cannot be written:{name} {error.strerror or error}.{advice}"
        ) from None
    return opener


def _check_gguf(out: Path, adapter: bool) -> None:
    if adapter:
        raise ConfigError("A GGUF file holds the whole model. Leave --adapter out.")
    if _exists(out):
        raise ConfigError(f"--out {out} exists. Choose another name, or remove it.")
    require_gguf()


def _place(file: Path, out: Path) -> None:
    """Gives a whole file its name, unless another has taken that meanwhile."""
    if not is_remote(out):
        with contextlib.suppress(OSError):  # Some file systems have no hard links.
            os.link(file, out)
            return
    if _exists(out):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
    if is_remote(out):
        _put(file, str(out))
    else:
        file.rename(out)


def _move(folder: Path, out: Path) -> None:
    """A folder that exists stays the one that it is: it may be the working folder, or a mount."""
    if not out.exists():
        folder.replace(out)
        return
    for path in sorted(folder.iterdir(), key=lambda path: path.name in CONFIGS):
        shutil.move(path, out / path.name)


def _exists(out: Path) -> bool:
    return bool(objects_at(str(out))) if is_remote(out) else os.path.lexists(out)


def _is_taken(out: Path) -> bool:
    if is_remote(out):
        return bool(objects_at(str(out)))
    return out.exists() and (not out.is_dir() or any(out.iterdir()))


def _upload(folder: Path, out: Path) -> None:
    """Uploads an export. The config goes last, so that an unfinished one does not open."""
    files = [file for file in folder.rglob("*") if file.is_file()]
    for file in sorted(files, key=lambda file: (file.name in CONFIGS, file)):
        try:
            _put(file, f"{out}/{file.relative_to(folder).as_posix()}")
        except (StorageError, FileNotFoundError) as error:
            raise StorageError(
                f"The export is unfinished: remove {out} before the next try. {error}"
            ) from error


def _put(file: Path, url: str) -> None:
    from jaxtrain.storage.buckets import client, with_retries

    with_retries(url, functools.partial(client().put_file, str(file), url, consistency="md5"))


def _give_usual_modes(folder: Path) -> None:
    """Gives the weights' files the umask's permissions, as safetensors makes them private."""
    mode = folder.stat().st_mode & 0o666
    for file in folder.rglob("*.safetensors"):
        file.chmod(mode)
