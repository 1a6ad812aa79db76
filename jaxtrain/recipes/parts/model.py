"""The model that a config describes: its architecture, first weights and files in a run."""

import dataclasses
import json

from jaxtrain.config.schema import Config
from jaxtrain.core.sharding import make_mesh
from jaxtrain.core.state import TrainState
from jaxtrain.data.tokenizer.new_tokens import new_ids
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.models.weights import merged_weights
from jaxtrain.pretrained.families import Architecture
from jaxtrain.pretrained.family import PictureLimits
from jaxtrain.pretrained.filling import fill, fill_from_folder
from jaxtrain.pretrained.source import ORIGIN, VISION, ModelSource, open_source
from jaxtrain.recipes.loading import run_state
from jaxtrain.recipes.origins import has_own_weights


def with_vision(config: Config, source: ModelSource | None) -> Architecture | None:
    """The source's architecture if it sees pictures, under the config's keys for its encoder."""
    if source is None or not source.has_vision:
        return None
    # The size that a run or an export of ours has stored is no more than an earlier limit.
    may_grow = source.is_ours and not has_own_weights(config)
    limits = PictureLimits(config.vlm.max_size, config.vlm.max_tiles, may_grow)
    found = Architecture.read(source.files, source.name, limits)
    if not (found.vision and config.vlm.train_encoder):
        return found
    how = config.model.model_dump(include={"attention", "remat", "scan_layers"})
    blocks = dataclasses.replace(found.vision.blocks, **how)
    return dataclasses.replace(found, vision=dataclasses.replace(found.vision, blocks=blocks))


def architecture_of(config: Config, source: ModelSource | None) -> Architecture:
    """For a config whose sizes have been worked out, and the source of its weights."""
    names = {field.name for field in dataclasses.fields(TransformerConfig)}
    shape = TransformerConfig(**config.model.model_dump(include=names))
    if seeing := with_vision(config, source):
        return seeing.with_shape(shape)
    return Architecture(shape, source.family if source else None)


def new_tokens(
    config: Config, source: ModelSource | None, tokenizer: Tokenizer | None
) -> tuple[int, ...]:
    """The ids of `tokenizer.add`, after those that an adapter which goes on training has added."""
    earlier = []
    if source and config.model.lora:
        origin = source.stored_origin if has_own_weights(config) else source.as_origin()
        earlier = origin.get("new_tokens", [])
    return tuple(dict.fromkeys([*earlier, *new_ids(tokenizer, config.tokenizer.add)]))


def model_files(
    config: Config, source: ModelSource | None, architecture: Architecture
) -> dict[str, str]:
    """What a run keeps of its source, since that may go."""
    files = {VISION: json.dumps(architecture.files, indent=2)} if architecture.vision else {}
    if source and not has_own_weights(config):
        files[ORIGIN] = json.dumps(source.as_origin(), indent=2)
    elif source and source.stored_origin:
        files[ORIGIN] = (source.folder / ORIGIN).read_text("utf-8")
    return files


def with_pretrained(state: TrainState, name: str) -> TrainState:
    """`state` with the weights of a run, a model's folder, a hub name or a PEFT adapter."""
    source = open_source(name, weights=True)
    if not source.is_run:
        return fill_from_folder(state, source)
    return fill(state, source, merged_weights(run_state(source, make_mesh(1, -1)).model))
