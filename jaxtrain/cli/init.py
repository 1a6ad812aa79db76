"""`jaxtrain init`."""

import argparse
import importlib.resources
import shlex

from jaxtrain.errors import ConfigError, printable
from jaxtrain.storage.paths import as_path, is_remote


def run(arguments: argparse.Namespace) -> None:
    """Writes a recipe's starter config, unless something has that name already."""
    folders = importlib.resources.files("jaxtrain.recipes").iterdir()
    starters = {f.name: f / "starter.yaml" for f in folders if (f / "starter.yaml").is_file()}
    if arguments.starter not in starters:
        choices = ", ".join(sorted(starters))
        raise ConfigError(f"--recipe is {arguments.starter!r}. Use one of: {choices}.")
    path = as_path(arguments.file).expanduser()
    if is_remote(path):
        raise ConfigError(f"{path} is in a bucket, but init writes a file to edit on a disk.")
    try:
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
        with path.open("xb") as file:
            file.write(starters[arguments.starter].read_bytes())
    except FileExistsError:
        raise ConfigError(f"{path} exists already. Give another name: jaxtrain init FILE") from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}.") from None
    print(printable(f"Wrote {path}. Edit it, then run: jaxtrain --config {shlex.quote(str(path))}"))
