"""The list of families, and a model's `Architecture`: its family and its shape. Imports no JAX."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from jaxtrain.data.preparation.pictured import Tiling
from jaxtrain.errors import ConfigError
from jaxtrain.models.transformer_config import DavitShape, TransformerConfig, VisionShape
from jaxtrain.pretrained import (
    florence2,
    gemma3,
    gemma4,
    gpt2,
    idefics3,
    llama,
    mistral,
    own,
    quantized,
    qwen2,
    qwen3,
    qwen3_5,
    smolvlm,
    towers,
)
from jaxtrain.pretrained.family import (
    IMPLEMENTED,
    Family,
    Files,
    PictureLimits,
    layer_paths,
    usual_layers,
)

FAMILIES = tuple(
    module.FAMILY
    for module in (
        gpt2,
        llama,
        mistral,
        qwen2,
        qwen3,
        qwen3_5,
        gemma3,
        gemma4,
        idefics3,
        smolvlm,
        florence2,
        own,
    )
)
"""A model of no family is exported as the first that can store it. `own` stores any."""

SAMPLING_KEYS = (
    "do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty",
    "no_repeat_ngram_size", "num_beams", "length_penalty", "max_length", "max_new_tokens",
)  # fmt: skip
"""Older models have these in `config.json`."""
SEARCH_KEYS = ("num_beams", "no_repeat_ngram_size", "length_penalty", "early_stopping")
"""Those of a model with an encoder are the defaults of the same keys of `samples`."""
# Keys of a `config.json` that are checked but never written, or that change no output.
_UNDERSTOOD = (
    "model_type", "attention_bias", "mlp_bias", "layer_types", "rope_parameters", "sliding_window",
    "max_window_layers", "dtype", "torch_dtype", "transformers_version", "transformers.js_config",
    "initializer_range", "pretraining_tp", "is_llama_config", "n_ctx", "id2label", "label2id",
    "task_specific_params", "reorder_and_upcast_attn", "quantization_config", "use_cache",
    "original_max_position_embeddings", "output_hidden_states", "output_attentions", "output_past",
    "return_dict", "gradient_checkpointing", "tokenizer_class", "name_or_path", "n_special",
    "predict_special_tokens", "is_decoder", "problem_type", *SAMPLING_KEYS,
)  # fmt: skip
_NOTES = re.compile(r"(_|summary_|jaxtrain_|unsloth).*|.*_(version|token_id|token_index)")
_PARTS = re.compile(r"(text|vision)_config|rope_(parameters|scaling)|(full|sliding)_attention")
_QUOTED = re.compile(r"true|false|null|-?\d+(\.\d*)?(e[-+]?\d+)?", re.IGNORECASE)
_DROPOUTS = ("attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop")


@dataclasses.dataclass(frozen=True)
class Architecture:
    """All that decides a model's parameters, what they compute, and their names in its files.

    Attributes:
        shape: that of the language model.
        origin: the family that the model began as, if any.
        files, vision, tiling: of a model that sees pictures: its own and its processor's JSON
            files, which an export repeats, and what they say.
    """

    shape: TransformerConfig
    origin: Family | None = None
    files: Files = dataclasses.field(default_factory=dict)
    vision: VisionShape | DavitShape | None = None
    tiling: Tiling | None = None

    @classmethod
    def read(cls, files: Files, name: str, limits: PictureLimits | None = None) -> "Architecture":
        """What a model's files describe, with any caps on its pictures. `name` is for errors.

        Raises:
            ConfigError: for another family, or a setting that is not implemented.
        """
        family = family_named(files["config.json"].get("model_type"), name)
        try:
            _refuse_quoted_values(files["config.json"])
            quantized.is_nf4(files["config.json"])
            shape = family.read_config(files["config.json"])
            if (vision := family.vision) is None:
                return cls(shape, family)
            files = vision.capped(files, limits or PictureLimits())
            return cls(shape, family, files, vision.read_shape(files), vision.read_tiling(files))
        except ConfigError as error:
            raise ConfigError(f"{name}: {error}") from None
        except (LookupError, TypeError, AttributeError, ValueError, ArithmeticError) as error:
            raise ConfigError(
                f"{name}: a config has a missing or malformed key ({error})."
            ) from None

    @property
    def family(self) -> Family:
        """The family in which it is built and written."""
        if self.origin and (self.vision or self.origin.can_store(self.shape)):
            return self.origin
        return next(family for family in FAMILIES if family.can_store(self.shape))

    @property
    def prefix(self) -> str:
        """What the paths of the language model's parameters start with."""
        return "language/" if self.vision else ""

    def with_shape(self, shape: TransformerConfig | None = None, **changes: Any) -> "Architecture":
        """The same with another shape, or with some of its fields changed."""
        return dataclasses.replace(self, shape=dataclasses.replace(shape or self.shape, **changes))

    def build(self, key: Any, new_tokens: tuple[int, ...] = ()) -> Any:
        """A new model, which knows that the rows of `new_tokens` are to train under LoRA."""
        from jaxtrain.models.lm.encoder_decoder import EncoderDecoder
        from jaxtrain.models.lm.transformer import Transformer
        from jaxtrain.models.vision import VisionLanguageModel

        shape, family = self.shape, self.family
        if family.has_encoder:
            language: Transformer = EncoderDecoder(shape, key)
        else:
            language = Transformer(shape, key, family.block_parts(shape), family.embedding(shape))
        if new_tokens:
            language.new_tokens = new_tokens
        return VisionLanguageModel(language, self.vision, key) if self.vision else language

    def bare_model(self) -> Any:
        """The model with bare shapes for its parameters. Nothing is allocated."""
        import jax
        from flax import nnx

        return nnx.eval_shape(lambda: self.build(jax.random.key(0)))

    def linear_layers(self) -> list[str]:
        """The paths of the layers that can have an adapter."""
        paths = [self.prefix + path for path in self.family.linear_layers(self.shape)]
        if self.vision is None:
            return paths
        if isinstance(self.vision, DavitShape):
            encoder = [
                f"stages/{number}/{path}"
                for number, stage in enumerate(self.vision.stages)
                for path in layer_paths([("qkv", "out", "up", "down")] * 2 * stage.depth)
            ]
        else:
            encoder = usual_layers(self.vision.blocks)
        return ["connector/projection", *paths, *(f"encoder/{path}" for path in encoder)]

    def config_files(self) -> dict[str, dict[str, Any]]:
        """Its `config.json`, and any files of its processor."""
        files = {name: dict(content) for name, content in self.files.items()}
        config = files.setdefault("config.json", {"model_type": self.family.model_type})
        for key, value in self.family.write_config(self.shape).items():
            config[key] = config[key] | value if isinstance(config.get(key), dict) else value
        return files


def family_named(model_type: object, name: str) -> Family:
    """The family of a `model_type`. `name` names the model in errors."""
    for family in FAMILIES:
        if family.model_type == model_type:
            return family
    if "moe" in str(model_type) or model_type == "mixtral":
        raise ConfigError(
            f"{name} has model_type {model_type!r}, a mixture of experts, which jaxtrain does not "
            "implement. Choose a dense model."
        )
    known = ", ".join(family.model_type for family in FAMILIES if family is not own.FAMILY)
    raise ConfigError(f"{name} has model_type {model_type!r}. jaxtrain opens: {known}.")


def without_towers(config: dict[str, Any]) -> dict[str, Any]:
    """A `config.json`, or that of its language model if jaxtrain opens no more of it than that."""
    for family in FAMILIES:
        if any(config.get("model_type") == wrapper for wrapper, _ in family.wrappers):
            return towers.text_config(config, family.model_type)
    return config


def _refuse_quoted_values(source: Mapping[str, Any], prefix: str = "") -> None:
    """A "false" in quotes would count as true, and a number would fail far from here."""
    for key, value in source.items():
        if isinstance(value, dict) and _PARTS.fullmatch(key):
            _refuse_quoted_values(value, f"{prefix}{key}.")
        elif isinstance(value, str) and _QUOTED.fullmatch(value) and not _NOTES.fullmatch(key):
            raise ConfigError(
                f'config.json has {prefix}{key} as the text "{value:.30}". Remove the quotes.'
            )


def check_known_settings(source: Mapping[str, Any], name: str) -> None:
    """Refuses the settings of a text model's `config.json` that are on, and that nothing reads."""
    family = family_named(source.get("model_type"), name)
    known = {*family.write_config(family.read_config(source)), *family.known_keys}
    known |= {*IMPLEMENTED, *_UNDERSTOOD, *_DROPOUTS}
    if unknown := [
        k for k, x in source.items() if x and k not in known and not _NOTES.fullmatch(k)
    ]:
        listed = ", ".join(f"{key} to {source[key]!r:.30}" for key in unknown)
        raise ConfigError(
            f"{name}: config.json sets {listed:.400}, which jaxtrain does not compute. If that "
            "changes nothing in the model, remove it from a local copy of the file."
        )


def unused_dropouts(source: Mapping[str, Any]) -> dict[str, Any]:
    """The rates of dropout in a `config.json`. A run has its own `model.dropout`."""
    parts = {**source, **(source.get("text_config") or {}), **(source.get("vision_config") or {})}
    rates = *_DROPOUTS, "dropout", "activation_dropout", "drop_path_rate"
    return {key: value for key, value in parts.items() if value and key in rates}
