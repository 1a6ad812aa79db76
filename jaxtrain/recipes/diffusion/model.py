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
from jaxtrain.recipes.diffusion.export_config import SIZES_FILE, is_export
from jaxtrain.storage.paths import as_path

_TEXT_ONLY = {"vocab_size", "max_len", "positions", "tie_embeddings", "rope_theta", "rope_scaling"}
_TEXT_ONLY |= {"rope_kind", "window", "logit_cap", "variant"}


@dataclasses.dataclass(frozen=True)
class DataSizes:
    """All that sampling needs to know of the data, which may be gone by then.

    Attributes:
        shape: `(height, width, channels)` of an example.
        text_length: tokens or embeddings a row.
        vocab_size: of the captions' tokenizer.
        text_width: of embeddings; None if the model has a text encoder of its own.
        channels_first, latent_scale: how the user's latents differ from the model's.
        prompts: some training captions, to sample when none is given.
        autoencoder, text_encoder: the fingerprints of those that the run has used.
    """

    shape: tuple[int, int, int]
    text_length: int
    vocab_size: int = 1
    text_width: int | None = None
    channels_first: bool = False
    latent_scale: float = 1.0
    prompts: tuple[str, ...] = ()
    autoencoder: str | None = None
    text_encoder: str | None = None

    @property
    def is_ready_made(self) -> bool:
        """Whether the user gave latents with embeddings, not pictures with captions."""
        return self.text_width is not None and not self.text_encoder

    @property
    def is_latent(self) -> bool:
        """Whether the model denoises latents, not pixels."""
        return self.is_ready_made or bool(self.autoencoder)

    def describe(self) -> str:
        """The sizes that the model's weights depend on, in words."""
        kind, size = "latents" if self.is_latent else "images", " x ".join(map(str, self.shape))
        text = f" with embeddings of width {self.text_width}" if self.text_width else ""
        return f"{kind} of {size}{text}"

    def to_dict(self) -> dict[str, Any]:
        """The content of `SIZES_FILE`."""
        unused = [key for key in ("autoencoder", "text_encoder") if not getattr(self, key)]
        return {key: x for key, x in dataclasses.asdict(self).items() if key not in unused}


def read_sizes(folder: str | Path) -> DataSizes:
    """What a run or an export has stored."""
    file = as_path(folder) / ("config.json" if is_export(as_path(folder)) else SIZES_FILE)
    try:
        stored = json.loads(file.read_bytes())
        stored = stored if file.name == SIZES_FILE else stored["sizes"]
        return DataSizes(**stored | {key: tuple(stored[key]) for key in ("shape", "prompts")})
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise CheckpointError(
            f"{file} cannot be read ({error}). Restore it from a copy of the folder."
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


def contexts(
    model: DiffusionTransformer, rows: Mapping[str, Any], *, whole: bool
) -> tuple[dict[str, jax.Array], dict[str, jax.Array]]:
    """The text of `rows` and the model's unconditional context, at one length.

    That is the latter's, unless the text is longer and is to be kept `whole`.
    """
    empty = model.unconditional
    length = max(len(empty["text_mask"]), rows["text_mask"].shape[1] if whole else 0)

    def fitted(array: jax.Array) -> jax.Array:
        missing = max(0, length - array.shape[1])
        return jnp.pad(array[:, :length], [(0, 0), (0, missing), (0, 0)][: array.ndim])

    given = {name: fitted(rows[name]) for name in empty}
    return given, {name: fitted(row[None])[0] for name, row in empty.items()}


def objective(config: Config) -> Mapping[str, Any]:
    """The arguments that `diffusion_loss` and `guided_sample` must agree on."""
    prediction, name = config.diffusion.prediction, config.diffusion.schedule
    return {"prediction": prediction, "schedule": name and SCHEDULES[name]}
