"""Writes a stored model into a new folder, for `jaxtrain export`."""

import tempfile
from pathlib import Path

from jaxtrain.config.schema import Config
from jaxtrain.core.sharding import make_mesh
from jaxtrain.errors import ConfigError
from jaxtrain.recipes.building import make_recipe
from jaxtrain.recipes.loading import open_state
from jaxtrain.recipes.recipe import require


def export(
    config: Config,
    checkpoint: int | str,
    out: Path,
    *,
    ema: bool,
    dtype: str,
    adapter: bool = False,
) -> str:
    """Fills the new folder `out`, all at once or not at all. Says what opens it."""
    config, recipe = make_recipe(config.with_purpose("load"))
    if adapter:
        export_fn = require(config, recipe, "export_adapter_fn", "export adapters")
    else:
        export_fn = require(config, recipe, "export_fn", "export")
    if ema and config.train.ema_decay is None:
        raise ConfigError(f"{config.run_dir} has no averaged weights. Leave --ema out.")
    # Old shards would be read along with the new.
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(
            f"--out {out} exists and is not an empty folder. Choose another, or remove it."
        )
    state = open_state(config, recipe, checkpoint, make_mesh(1, -1))
    out = out.resolve()
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".exporting-") as scratch:
            (folder := Path(scratch, "model")).mkdir()
            opener = export_fn(state.ema_model if ema else state.model, folder, dtype)
            _give_usual_modes(folder)
            folder.replace(out)
    except OSError as error:
        raise ConfigError(f"--out {out} cannot be written: {error}") from None
    return opener


def _give_usual_modes(folder: Path) -> None:
    """safetensors writes files that only their owner may read. A new folder shows the umask."""
    mode = folder.stat().st_mode & 0o666
    for file in folder.rglob("*.safetensors"):
        file.chmod(mode)
