"""Starts a language model from `model.pretrained`."""

import json

from jaxtrain.config.schema import Config
from jaxtrain.core.sharding import make_mesh
from jaxtrain.core.state import TrainState
from jaxtrain.models.pretrained import hub, hub_weights
from jaxtrain.models.weights import fill_state, merged_weights
from jaxtrain.recipes.loading import run_state
from jaxtrain.recipes.origins import folder_of, pretrained_folder
from jaxtrain.training.run_folder import is_run


def with_pretrained(state: TrainState, source: str) -> TrainState:
    folder = folder_of(source, weights=True)
    if is_run(folder):
        return fill_state(state, merged_weights(run_state(folder, make_mesh(1, -1)).model))
    return fill_state(state, hub_weights.read_folder(folder).read)


def source_files(config: Config) -> dict[str, str]:
    """What a new run keeps of its source for an export, since the source may go."""
    folder = pretrained_folder(config)
    settings = hub.read_json(folder / "generation_config.json") if folder else {}
    return {"generation_config.json": json.dumps(settings, indent=2)} if settings else {}
