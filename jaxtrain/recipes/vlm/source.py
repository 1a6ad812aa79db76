"""What a vision-language model's folder says, and the copy of it that a run keeps. No JAX."""

import dataclasses
import json
from pathlib import Path

from jaxtrain.config.schema import Vlm
from jaxtrain.errors import ConfigError
from jaxtrain.models.pretrained import hub
from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.recipes.vlm import idefics3
from jaxtrain.recipes.vlm.family import Files, Tiling, VisionFamily, VisionShape
from jaxtrain.training.run_folder import is_run

FAMILIES = (idefics3.FAMILY,)

RECORD = "vision.json"
_FILES = ("config.json", "preprocessor_config.json", "processor_config.json")


@dataclasses.dataclass(frozen=True)
class Description:
    """A model's shapes and its processor, as its `files` give them."""

    family: VisionFamily
    files: Files
    language: TransformerConfig
    vision: VisionShape
    tiling: Tiling

    def run_files(self) -> dict[str, str]:
        """What a run keeps, since its source may go."""
        return {RECORD: json.dumps(self.files, indent=2)}


def describe(folder: Path, name: str, caps: Vlm | None = None) -> Description:
    """The model of a folder or a run, under any `caps`. `name` names it in errors."""
    files: Files
    if is_run(folder):
        files = hub.read_json(folder / RECORD)
    else:
        files = {file: hub.read_json(folder / file) for file in _FILES}
    if (folder / hub.ADAPTER_CONFIG).exists():
        raise ConfigError(
            f"{name} is an adapter, and recipe vlm opens only whole models. Give its run, or an "
            "export without --adapter."
        )
    model_type = files.get("config.json", {}).get("model_type")
    family = next((family for family in FAMILIES if family.model_type == model_type), None)
    if family is None:
        found = "is no run of recipe vlm" if is_run(folder) else f"has model_type {model_type!r}"
        known = ", ".join(family.model_type for family in FAMILIES)
        raise ConfigError(f"{name} {found}. The vision-language models that open are: {known}.")
    try:
        files = family.capped(files, *((caps.max_size, caps.max_tiles) if caps else (None, None)))
        return Description(family, files, *family.read_shapes(files), family.read_tiling(files))
    except ConfigError as error:
        raise ConfigError(f"{name}: {error}") from None
    except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
        raise ConfigError(
            f"{name}: its config or its processor's has a missing or malformed key ({error})."
        ) from None
