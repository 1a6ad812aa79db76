"""Writes a language model as a folder that `transformers` opens."""

import json
import logging
from pathlib import Path
from typing import Any

from flax import nnx

from jaxtrain.config.schema import Config
from jaxtrain.core.model_def import named_leaves
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.pretrained.hub_config import OWN_FAMILY
from jaxtrain.models.pretrained.hub_weights import write_folder
from jaxtrain.models.weights import parameter_shapes, weights_of

logger = logging.getLogger(__name__)


def export_model(
    config: Config, tokenizer: Tokenizer | None, model: Any, folder: Path, dtype: str
) -> str:
    """An `export_fn`, once the first two are bound. Adapters are merged into the weights."""
    _require_built_in(model)
    ids = _special_ids(tokenizer)
    own = {"jaxtrain_seq_len": config.data.seq_len, "jaxtrain_format": config.samples.format}
    family = write_folder(folder, weights_of(model), dtype, {**ids, **own})
    files = {"generation_config.json": json.dumps(ids, indent=2)}
    if tokenizer:
        files |= _tokenizer_files(tokenizer, model.config.max_len)
    else:
        logger.warning("There is no tokenizer to export: add the one that made the tokens.")
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    if family == OWN_FAMILY:
        return "transformers has no class for this shape, so only jaxtrain opens it again"
    return f"transformers opens it as a {family} model"


def export_adapter(
    config: Config, tokenizer: Tokenizer | None, model: Any, folder: Path, dtype: str
) -> str:
    """An `export_adapter_fn`, once the first two are bound."""
    raise ConfigError("Adapters are exported merged into the weights. Leave --adapter out.")


def _require_built_in(model: Any) -> None:
    """The folder has a place for the built-in model's weights alone, and none for code."""
    advice = "Give the recipe an export_fn of its own, or get the model with jaxtrain.load."
    if type(model) is not Transformer:
        raise ConfigError(
            f"The recipe's model is a {type(model).__name__}, not a jaxtrain.Transformer. {advice}"
        )
    own = named_leaves(nnx.to_pure_dict(nnx.state(model, nnx.Not(nnx.LoRAParam))))
    if extra := sorted(own.keys() - parameter_shapes(model.config).keys()):
        raise ConfigError(f"The export would lose the model's {', '.join(extra[:6])}. {advice}")


def _special_ids(tokenizer: Tokenizer | None) -> dict[str, int | list[int] | None]:
    # Written even when null, or `transformers` would assume its own models' ids.
    if tokenizer is None:
        return dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    stops, start = tokenizer.stop_ids, tokenizer.encode(tokenizer.settings.get("bos_token", ""))
    return {
        "bos_token_id": start[0] if start else tokenizer.eot_id,
        "eos_token_id": stops if len(stops) > 1 else tokenizer.eot_id,
        "pad_token_id": None,
    }


def _tokenizer_files(tokenizer: Tokenizer, max_len: int) -> dict[str, str]:
    end = None if tokenizer.eot_id is None else tokenizer.decode([tokenizer.eot_id])
    settings = {
        # The generic class takes tokenizer.json as it is; a model's own class may rebuild it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": max_len,
        "clean_up_tokenization_spaces": False,
        "eos_token": end,
        "pad_token": end,
        **tokenizer.settings,
    }
    return {**tokenizer.files(), "tokenizer_config.json": json.dumps(settings, indent=2)}
