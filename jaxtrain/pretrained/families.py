"""The list of families, and a model's `Architecture`: its family and its shape. Imports no JAX."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxtrain.data.preparation.pictured import Tiling
from jaxtrain.errors import ConfigError
from jaxtrain.models.transformer_config import TransformerConfig, VisionShape
from jaxtrain.pretrained import gpt2, idefics3, llama, own, qwen2, qwen3
from jaxtrain.pretrained.family import IMPLEMENTED, Family, Files, PictureLimits

FAMILIES = (gpt2.FAMILY, llama.FAMILY, qwen2.FAMILY, qwen3.FAMILY, idefics3.FAMILY, own.FAMILY)
"""A model that began as none of them is written in the first that can store it. The last can."""

_BLOCK_LAYERS = ("q", "k", "v", "out", "gate", "up", "down")
# Keys of a `config.json` that are checked but never written, or that change no output.
_UNDERSTOOD = (
    "model_type", "attention_bias", "mlp_bias", "layer_types", "rope_parameters", "sliding_window",
    "max_window_layers", "dtype", "torch_dtype", "transformers_version", "transformers.js_config",
    "initializer_range", "pretraining_tp", "is_llama_config", "n_ctx", "id2label", "label2id",
    "task_specific_params", "reorder_and_upcast_attn",
)  # fmt: skip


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
    vision: VisionShape | None = None
    tiling: Tiling | None = None

    @classmethod
    def read(cls, files: Files, name: str, limits: PictureLimits | None = None) -> "Architecture":
        """What a model's files describe, with any caps on its pictures. `name` is for errors.

        Raises:
            ConfigError: for another family, or a setting that is not implemented.
        """
        family = family_named(files["config.json"].get("model_type"), name)
        try:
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
        from jaxtrain.models.lm.transformer import Transformer
        from jaxtrain.models.vision import VisionLanguageModel

        language = Transformer(self.shape, key, self.family.block_parts(self.shape))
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
        stacks, others = {f"{self.prefix}blocks": self.shape}, []
        if self.vision:
            stacks["encoder/blocks"], others = self.vision.blocks, ["connector/projection"]
        return others + [
            f"{stack}/{number}/{name}"
            for stack, shape in stacks.items()
            for number in range(shape.num_layers)
            for name in _BLOCK_LAYERS
            if name != "gate" or shape.activation == "swiglu"
        ]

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
    known = ", ".join(family.model_type for family in FAMILIES if family is not own.FAMILY)
    raise ConfigError(f"{name} has model_type {model_type!r}. jaxtrain opens: {known}.")


def unread_settings(source: Mapping[str, Any]) -> dict[str, Any]:
    """The settings of a text model's `config.json` that are on and that no shape holds."""
    family = family_named(source.get("model_type"), "The model")
    read = {*family.write_config(family.read_config(source)), *IMPLEMENTED, *_UNDERSTOOD}
    return {
        key: value
        for key, value in source.items()
        if value
        and (key not in read or key.endswith("_pdrop"))
        and not key.startswith(("_", "summary_", "jaxtrain_"))
    }
