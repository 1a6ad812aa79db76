"""The `config.json` of an exported diffusion model. Imports no JAX."""

import json
from pathlib import Path
from typing import Any

from jaxtrain.config.keys import has_mark
from jaxtrain.config.marks import Mark
from jaxtrain.config.schema import Config, Model
from jaxtrain.config.sources import resolve
from jaxtrain.errors import ConfigError
from jaxtrain.pretrained import hub, own
from jaxtrain.training.run_folder import is_run

SIZES_FILE = "diffusion.json"
"""Where a run keeps what an export has under `sizes`."""

_MODEL_TYPE, _FORMAT = "jaxtrain_diffusion", 1
_SHAPE = {
    key
    for key in Model.model_fields
    if key not in own.RUN_SETTINGS and not has_mark(("model", key), Mark.NOT_INHERITED)
}
# None of these names code to import, since an export may come from anybody.
_KEYS: dict[str, Any] = {
    "model": _SHAPE,
    "diffusion": True,
    "data": {"image_size", "channels", "seq_len"},
    "samples": {"guidance_scale", "steps"},
}


def is_export(folder: Path) -> bool:
    """Whether `export` wrote the folder, for a diffusion model."""
    if is_run(folder):
        return False
    return hub.read_json(folder / "config.json").get("model_type") == _MODEL_TYPE


def described(config: Config) -> dict[str, Any]:
    """The keys that an export keeps."""
    return config.model_dump(mode="json", include=_KEYS)


def write_config(folder: Path, config: Config, sizes: dict[str, Any], inside: list[str]) -> None:
    """`sizes` are the fields of the run's `DataSizes`. The encoders `inside` are in subfolders."""
    keys = described(config.changed(diffusion=dict.fromkeys(inside)))
    content = {"model_type": _MODEL_TYPE, "format": _FORMAT, "config": keys, "encoders": inside}
    hub.write_text(folder / "config.json", json.dumps(content | {"sizes": sizes}, indent=2))


def exported_config(folder: Path, name: str) -> Config:
    """The config that opens an export, which the user calls `name`."""
    file = folder / "config.json"
    content = hub.read_json(file)
    if content.get("format") != _FORMAT or not isinstance(content.get("config"), dict):
        raise ConfigError(
            f"{file} is damaged, or is from a later jaxtrain. Upgrade, or export the run again."
        )
    try:
        stored = resolve(content["config"])
    except ConfigError as error:
        raise ConfigError(f"{file}: {error}") from None
    keys = described(stored)
    keys["samples"]["prompts"] = stored.samples.prompts  # Those of format 2 have them.
    for key in ("autoencoder", "text_encoder"):
        if key in content.get("encoders", ()):
            keys["diffusion"][key] = f"{name.rstrip('/')}/{key}"
    return resolve({"recipe": "diffusion", **keys})
