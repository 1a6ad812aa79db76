"""`jaxtrain init`."""

import argparse
import importlib.resources
import shlex
from pathlib import Path

from jaxtrain.errors import ConfigError, printable


def run(arguments: argparse.Namespace) -> None:
    """Writes the starter config, unless something has that name already."""
    starter = (importlib.resources.files("jaxtrain.cli") / "starter.yaml").read_bytes()
    path = Path(arguments.file).expanduser()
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
