"""What a family of pretrained models must say about itself, and helpers for saying it. No JAX."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxtrain.data.preparation.pictured import Tiling
from jaxtrain.errors import ConfigError
from jaxtrain.models.transformer_config import DavitShape, TransformerConfig, VisionShape

Files = Mapping[str, Mapping[str, Any]]
"""The JSON files that describe a model and its processor, by name."""
PREPROCESSOR, PROCESSOR = "preprocessor_config.json", "processor_config.json"


class Tensor(NamedTuple):
    """A stored tensor: our parameters `parts` joined along the last axis, then maybe transposed."""

    parts: list[str]
    transposed: bool


@dataclasses.dataclass(frozen=True)
class PictureLimits:
    """A picture's longest side and its most tiles. With `may_grow`, a stored size is no cap."""

    size: int | None = None
    tiles: int | None = None
    may_grow: bool = False


@dataclasses.dataclass(frozen=True)
class Vision:
    """What a family whose models see pictures has beside its language model.

    Attributes:
        read_shape, read_tiling: those of its encoder and of its processor. Each raises a
            ConfigError for a setting that is not implemented.
        capped: the files of a processor that keeps to these limits.
    """

    read_shape: Callable[[Files], VisionShape | DavitShape]
    read_tiling: Callable[[Files], Tiling]
    capped: Callable[[Files, PictureLimits], Files]


def picture_settings(files: Files, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the image processor. `transformers` 5 stores them inside the processor's."""
    stored = files[PROCESSOR].get("image_processor") or files[PREPROCESSOR]
    if not stored:
        raise ConfigError(f"it has no {PREPROCESSOR}. Save its processor into the same folder.")
    for key in ("do_resize", "do_rescale", "do_normalize"):
        if not stored.get(key, True):
            raise ConfigError(f"its processor turns {key} off, which jaxtrain does not implement.")
    return {**defaults, **stored}


def with_picture_settings(files: Files, settings: Mapping[str, Any]) -> Files:
    """The files with other `picture_settings`."""
    processor = {key: x for key, x in files[PROCESSOR].items() if key != "image_processor"}
    return {**files, PREPROCESSOR: settings, PROCESSOR: processor}


def pixel_statistics(settings: Mapping[str, Any]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each channel's mean and deviation, for pixels that run from 0 to 255."""
    mean, std = (
        tuple((np.broadcast_to(settings[key], 3) / settings["rescale_factor"]).tolist())
        for key in ("image_mean", "image_std")
    )
    return mean, std


def layer_paths(names_by_block: Iterable[Iterable[str]]) -> list[str]:
    """Paths such as `blocks/0/q`, from the names of each block's layers."""
    return [f"blocks/{n}/{name}" for n, names in enumerate(names_by_block) for name in names]


def usual_layers(shape: TransformerConfig) -> list[str]:
    """The linear layers of a shape's own blocks."""
    names = ["q", "k", "v", "out", *["gate"] * shape.is_gated, "up", "down"]
    return layer_paths([names] * shape.num_layers)


@dataclasses.dataclass(frozen=True)
class Family:
    """How the models of one `model_type` are built and stored. A shape is a language model's.

    Attributes:
        model_type: its name in `config.json`.
        can_store: whether the family has a model that computes what a shape does.
        read_config: the shape that a `config.json` describes. It raises a ConfigError for a
            setting that is not implemented.
        write_config: a shape's `config.json`, apart from `model_type`. With `vision`, it is the
            keys that replace those of the model's own file.
        tensors: the stored tensors by name, for our parameters' paths.
        optional_prefix: the start of tensors' names that some checkpoints leave out.
        ignored_suffixes: the ends of the names of stored tensors that are no parameters.
        stored_shape: the shape whose parameters are written; those that a model lacks are zero.
        block_parts: the `BlockParts` of each layer, where they are not the shape's own.
        embedding: likewise, the `Embedding`.
        linear_layers: the paths of a language model's layers that can have an adapter.
        spare_tensors: the names of stored tensors that a model of that shape does not use.
        known_keys: keys of `config.json` that are never written, but are checked or change nothing.
        wrappers: the `model_type`s of models that hold this one beside a tower, each with what
            PEFT's names of its layers then start with.
        vision: for a family that sees pictures.
        has_encoder: whether its language model is an `EncoderDecoder`.
    """

    model_type: str
    can_store: Callable[[TransformerConfig], bool]
    read_config: Callable[[Mapping[str, Any]], TransformerConfig]
    write_config: Callable[[TransformerConfig], dict[str, Any]]
    tensors: Callable[[Iterable[str]], dict[str, Tensor]]
    optional_prefix: str = ""
    ignored_suffixes: tuple[str, ...] = ()
    stored_shape: Callable[[TransformerConfig], TransformerConfig] = lambda shape: shape
    block_parts: Callable[[TransformerConfig], Sequence[Any] | None] = lambda shape: None
    embedding: Callable[[TransformerConfig], Any] = lambda shape: None
    linear_layers: Callable[[TransformerConfig], list[str]] = usual_layers
    spare_tensors: Callable[[TransformerConfig], Iterable[str]] = lambda shape: ()
    known_keys: tuple[str, ...] = ()
    wrappers: tuple[tuple[str, str], ...] = ()
    vision: Vision | None = None
    has_encoder: bool = False


# Settings of any `config.json` that change a model's output, and the value that is implemented.
IMPLEMENTED = {
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "hidden_act": "silu",
    "use_sliding_window": False,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "use_mrope": False,
    "is_causal": True,
    "auto_map": None,
}


def require(is_implemented: bool, key: str, value: Any) -> None:
    """Refuses a setting of `config.json` by name, unless it is implemented."""
    if not is_implemented:
        raise ConfigError(
            f"config.json sets {key} to {value!r:.80}, which jaxtrain does not implement."
        )


def check_common_settings(source: Mapping[str, Any]) -> None:
    """Refuses the settings of a `config.json` that are implemented for no family."""
    for key, implemented in IMPLEMENTED.items():
        require(source.get(key) in (None, implemented), key, source.get(key))


def is_plain(shape: TransformerConfig) -> bool:
    """Whether a shape has none of what only some families compute."""
    return not (shape.window or shape.logit_cap or shape.variant)


def torch_name(path: str, modules: Mapping[str, str]) -> str:
    """PyTorch's name for a parameter, given its names for our `modules`.

    >>> torch_name("blocks/0/q/kernel", {"blocks": "layers", "q": "attn.q_proj"})
    'layers.0.attn.q_proj.weight'
    """
    module, _, leaf = path.rpartition("/")
    module = module or path  # An embedding is a bare parameter here, and a module there.
    names = [modules.get(name, name) for name in module.split("/")]
    return ".".join([*names, "bias" if leaf == "bias" else "weight"])
