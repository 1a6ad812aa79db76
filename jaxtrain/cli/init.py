"""`jaxtrain init`."""

import argparse
import shlex

from jaxtrain.errors import ConfigError, printable
from jaxtrain.recipes.registry import starter_config
from jaxtrain.storage import as_path, is_remote


def run(arguments: argparse.Namespace) -> None:
    """Writes a recipe's starter config, unless something has that name already."""
    starter = starter_config(arguments.recipe)
    path = as_path(arguments.file).expanduser()
    if is_remote(path):
        raise ConfigError(f"{path} is in a bucket, but init writes a file to edit on a disk.")
    try:
        if not path.parent.exists():
            path.parent.mkdir(parents=True)
        with path.open("xb") as file:
            file.write(starter)
    except FileExistsError:
        raise ConfigError(f"{path} exists already. Give another name: jaxtrain init FILE") from None
    except OSError as error:
        raise ConfigError(f"{path} cannot be written: {error.strerror}.") from None
    print(printable(f"Wrote {path}. Edit it, then run: jaxtrain --config {shlex.quote(str(path))}"))
