"""What SOURCE names on the command line."""

from pathlib import Path

from jaxtrain.config.schema import Config
from jaxtrain.config.sources import read_stored
from jaxtrain.models import hub
from jaxtrain.training.run_folder import is_run


def open_source(source: str) -> Config:
    """The config of a run folder, a model's folder or a hub name. Its `run_dir` is the folder."""
    if is_run(folder := Path(source).expanduser()):
        return read_stored(folder)
    hub.locate(source, weights=False)  # A wrong name is reported without waiting for JAX.
    from jaxtrain.recipes.pretrained import source_config  # Slow, and a run does without.

    return source_config(source)
