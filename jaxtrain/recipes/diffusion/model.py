"""The model of a diffusion run. What the data decided is kept in the run folder."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxtrain.config.schema import Config
from jaxtrain.errors import CheckpointError
from jaxtrain.models.diffusion.schedules import SCHEDULES
from jaxtrain.models.diffusion.transformer import DiffusionTransformer
from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.storage import as_path

SIZES_FILE = "diffusion.json"
_TEXT_ONLY = {"vocab_size", "max_len", "positions", "tie_embeddings", "rope_theta", "rope_scaling"}


@dataclasses.dataclass(frozen=True)
class DataSizes:
    """All that sampling needs to know of the data, which may be gone by then.

    Attributes:
        shape: `(height, width, channels)` of an example.
        text_length: tokens or embeddings a row.
        vocab_size: of the captions' tokenizer.
        text_width: of precomputed embeddings; None for images with captions.
        channels_first, latent_scale: how the user's latents differ from the model's.
        prompts: some training captions, to sample when none is given.
    """

    shape: tuple[int, int, int]
    text_length: int
    vocab_size: int = 1
    text_width: int | None = None
    channels_first: bool = False
    latent_scale: float = 1.0
    prompts: tuple[str, ...] = ()

    @property
    def is_latent(self) -> bool:
        """Whether the examples are latents with embeddings, not images with captions."""
        return self.text_width is not None

    def describe(self) -> str:
        """The sizes that the model's weights depend on, in words."""
        size = " x ".join(map(str, self.shape))
        if not self.is_latent:
            return f"images of {size}"
        return f"latents of {size} with embeddings of width {self.text_width}"

    def to_json(self) -> str:
        """The content of `SIZES_FILE`."""
        return json.dumps(dataclasses.asdict(self), indent=2)


def read_sizes(run_dir: str | Path) -> DataSizes:
    """What a run has stored."""
    file = as_path(run_dir) / SIZES_FILE
    try:
        stored = json.loads(file.read_bytes())
        return DataSizes(**stored | {key: tuple(stored[key]) for key in ("shape", "prompts")})
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise CheckpointError(
            f"{file} cannot be read ({error}). Restore it from a copy of the run."
        ) from None


def block_shape(config: Config, sizes: DataSizes) -> TransformerConfig:
    """The blocks' sizes, for a config whose sizes have been worked out."""
    names = {field.name for field in dataclasses.fields(TransformerConfig)} - _TEXT_ONLY
    keys = config.model.model_dump(include=names)
    return TransformerConfig(sizes.vocab_size, sizes.text_length, **keys)


def build_model(
    config: Config,
    sizes: DataSizes,
    key: jax.Array,
    *,
    unconditional: Mapping[str, Any] | None = None,
) -> DiffusionTransformer:
    """A new model. Without an `unconditional` context, guidance contrasts with no text at all."""
    empty: dict[str, Any] = {"text_mask": np.zeros(sizes.text_length, bool)}
    if sizes.text_width is None:
        empty["text_tokens"] = np.zeros(sizes.text_length, np.int32)
    else:
        empty["text_embeddings"] = np.zeros((sizes.text_length, sizes.text_width), np.float32)
    return DiffusionTransformer(
        block_shape(config, sizes),
        key,
        shape=sizes.shape,
        patch_size=config.model.patch_size or 1,
        unconditional=unconditional or empty,
        text_width=sizes.text_width,
        text_layers=config.model.text_layers,
    )


def context_of(model: DiffusionTransformer, rows: Mapping[str, Any]) -> dict[str, jax.Array]:
    """The text of `rows`, padded or cut to the length of the model's unconditional context."""

    def fitted(array: jax.Array, length: int) -> jax.Array:
        missing = max(0, length - array.shape[1])
        return jnp.pad(array[:, :length], [(0, 0), (0, missing), (0, 0)][: array.ndim])

    return {name: fitted(rows[name], len(row)) for name, row in model.unconditional.items()}


def objective(config: Config) -> Mapping[str, Any]:
    """The arguments that `diffusion_loss` and `guided_sample` must agree on."""
    prediction, name = config.diffusion.prediction, config.diffusion.schedule
    return {"prediction": prediction, "schedule": name and SCHEDULES[name]}
