"""Writes a model of any family, or its adapters, as a folder that `transformers` or PEFT opens."""

import contextlib
import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

from flax import nnx

from jaxtrain.config.schema import Config
from jaxtrain.data.tokenizer.qwen2 import splits_as_qwen
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError
from jaxtrain.models.blocks import Block
from jaxtrain.models.lm.encoder_decoder import EncoderDecoder
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.lora import adapted_layers
from jaxtrain.models.weights import (
    merged_weights,
    packed_shapes,
    shapes_in,
    stored_weights,
    token_tables,
)
from jaxtrain.pretrained import hub, own, qwen2, towers
from jaxtrain.pretrained.adapter import Adapter, Factors, write_adapter
from jaxtrain.pretrained.adapter_base import verified_base
from jaxtrain.pretrained.families import SEARCH_KEYS, Architecture
from jaxtrain.pretrained.source import open_source, usual_seq_len
from jaxtrain.pretrained.tokenizer_files import exported_files
from jaxtrain.pretrained.weights import or_zeros, write_model
from jaxtrain.storage.paths import is_remote

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Exporter:
    """A recipe's `export_fn` and `export_adapter_fn`. Each says what opens the folder.

    `template` is the chat template that the model was trained under, if not the tokenizer's.
    """

    config: Config
    architecture: Architecture
    tokenizer: Tokenizer | None
    template: str | None = None

    def whole(self, model: Any, folder: Path, dtype: str) -> str:
        """Writes the model, with adapters merged."""
        architecture, read = self._architecture_of(model), merged_weights(model)
        is_qwen2 = architecture.family is qwen2.FAMILY
        if is_qwen2 and self.tokenizer and not splits_as_qwen(self.tokenizer.to_json()):
            llama = architecture.with_shape(bias=True)  # Unlike Qwen2, it takes any tokenizer.
            architecture, read = llama, or_zeros(read, architecture, shapes_in(llama.bare_model()))
        generation = self._generation(self._origin())
        ids = {} if architecture.vision else {key: generation[key] for key in hub.TOKEN_IDS}
        write_model(folder, architecture, read, dtype, ids | self._own_keys())
        self._write_texts(folder, architecture, {"generation_config.json": generation})
        if architecture.family is own.FAMILY:
            return "transformers has no class for this shape, so only jaxtrain opens it again"
        processor = ", with its processor" if architecture.vision else ""
        return (
            f"transformers opens it as a model of type {architecture.family.model_type}{processor}"
        )

    def adapter(self, model: Any, folder: Path, dtype: str) -> str:
        """Writes the adapters alone, in PEFT's layout."""
        architecture, origin = self._architecture_of(model), self._origin()
        if not adapted_layers(model):
            raise ConfigError(
                f"{self.config.run_dir} is no run with model.lora, so it has no adapter to export. "
                "Leave --adapter out to export the whole model."
            )
        adapter, base = adapter_of(model), verified_base(self.config, origin, architecture, model)
        settings, source = self.config.model, open_source(base.name, revision=base.revision)
        adapter = dataclasses.replace(
            adapter, dropout=settings.lora.dropout if settings.lora else 0
        )
        wrapper = source.files["config.json"].get(towers.WRAPPER, "")
        prefix = dict(architecture.family.wrappers).get(wrapper, "model.")
        write_adapter(folder, adapter, architecture, base, dtype, prefix)
        files = {name: x for name, x in architecture.files.items() if name != "config.json"}
        packing = {"jaxtrain_keep_wide": settings.keep_wide} if packed_shapes(model) else {}
        files[hub.ADAPTER_RECORD] = self._own_keys() | packing
        files["generation_config.json"] = self._generation(origin)
        self._write_texts(folder, architecture, files)
        size = architecture.shape.vocab_size
        resize = f", after resize_token_embeddings({size})" if adapter.new_tokens else ""
        if packing and source.wide_layers is None:
            resize += "; for the run's own values, load that base in 4 bits, as nf4"
        if is_remote(base.name):
            return f"it is an adapter of {base.name}, which PEFT needs a local copy of{resize}"
        return f"PEFT opens it as an adapter of {base.name}{resize}"

    def _architecture_of(self, model: Any) -> Architecture:
        """The folder has a place for a built-in model's weights alone, and none for code."""
        advice = "Give the recipe an export_fn of its own, or get the model with jaxtrain.load."
        has_vision = self.architecture.vision is not None
        language = getattr(model, "language", None) if has_vision else model
        if type(language) is not Transformer and type(language) is not EncoderDecoder:
            kind = type(model if language is None else language).__name__
            raise ConfigError(
                f"The recipe's model is a {kind}, not a jaxtrain.Transformer. {advice}"
            )
        architecture = self.architecture.with_shape(language.config)
        built_in = architecture.bare_model()
        if extra := sorted(shapes_in(model).keys() - shapes_in(built_in).keys()):
            raise ConfigError(f"The export would lose the model's {', '.join(extra[:6])}. {advice}")
        usual = built_in.language if has_vision else built_in
        ours, theirs = map(_parts_of, (language, usual))
        if type(model) is not type(built_in) or ours != theirs:
            raise ConfigError(f"The recipe's model does not compute what its family does. {advice}")
        return architecture

    def _own_keys(self) -> dict[str, Any]:
        config = self.config
        return {"jaxtrain_seq_len": usual_seq_len(config), "jaxtrain_format": config.samples.format}

    def _origin(self) -> dict[str, Any]:
        """What is known of the model that this one began as."""
        stored, name = open_source(self.config.run_dir), self.config.model.pretrained
        if not stored.is_run:
            return stored.as_origin()
        if name is None or stored.stored_origin:
            return stored.stored_origin
        with contextlib.suppress(ConfigError):  # Format 1 keeps no record, but may have its source.
            return open_source(name).as_origin()
        logger.warning("%s is gone, so its generation settings are not exported.", name)
        return {}

    def _generation(self, origin: dict[str, Any]) -> dict[str, Any]:
        """The origin's settings, with the ids that the run ends on."""
        # The ids are written even when null, or `transformers` would assume its own models' ids.
        settings = dict.fromkeys(hub.TOKEN_IDS) | origin.get("generation", {})
        if self.architecture.family.has_encoder:  # So that `transformers` searches as the run did.
            opening, first = (self.architecture.shape.variant or {})["start_ids"]
            settings |= {"decoder_start_token_id": opening, "forced_bos_token_id": first}
            settings |= self.config.samples.model_dump(include=set(SEARCH_KEYS))
        if (tokenizer := self.tokenizer) is None:
            return settings
        stops, start = tokenizer.stop_ids, tokenizer.encode(tokenizer.settings.get("bos_token", ""))
        if settings["bos_token_id"] is None:
            settings["bos_token_id"] = start[0] if start else tokenizer.eot_id
        settings["eos_token_id"] = stops[0] if len(stops) == 1 else stops or None
        return settings

    def _write_texts(self, folder: Path, architecture: Architecture, files: dict[str, Any]) -> None:
        """Writes these JSON files, and the tokenizer."""
        texts = {name: json.dumps(content, indent=2) for name, content in files.items()}
        if self.tokenizer is None:
            logger.warning("There is no tokenizer to export: add the one that made the tokens.")
        else:
            texts |= exported_files(self.tokenizer, architecture.shape.max_len, self.template)
            if architecture.vision and self.tokenizer.template:  # A processor looks for it here.
                texts["chat_template.jinja"] = self.tokenizer.settings["chat_template"]
        for name, text in texts.items():
            hub.write_text(folder / name, text)


def _parts_of(language: Transformer) -> list[Any]:
    blocks = (module for _, module in nnx.iter_modules(language) if isinstance(module, Block))
    return [language.embedding, *(block.parts for block in blocks)]


def adapter_of(model: Any) -> Adapter:
    """Any model's adapters, at one scale, and the trained rows of its new tokens."""
    layers = adapted_layers(model)
    read, merged, tables = stored_weights(model), merged_weights(model), token_tables(model)
    rank = max(layer.lora_b.shape[0] for layer in layers.values())
    scale = max(layer.lora_scale for layer in layers.values())
    factors = {
        path: Factors(read(f"{path}/lora_a"), read(f"{path}/lora_b") * (layer.lora_scale / scale))
        for path, layer in layers.items()
    }
    rows = {path: table.by_token(merged(path))[table.ids] for path, table in tables.items()}
    ids = next((table.ids for table in tables.values()), [])
    return Adapter(rank, round(scale * rank, 12), factors, ids, rows)
