"""What SOURCE names on the command line."""

from pathlib import Path

from jaxtrain.config.schema import Config
from jaxtrain.config.sources import read_stored
from jaxtrain.errors import ConfigError
from jaxtrain.training.run_folder import is_run


def open_source(source: str) -> Config:
    """The stored config of a run folder."""
    folder = Path(source).expanduser()
    if not is_run(folder):
        problem = "is not a run folder" if folder.exists() else "does not exist"
        raise ConfigError(f"{source} {problem}. Give the run_dir of a training run.")
    return read_stored(folder)
