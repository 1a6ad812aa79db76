"""The `diffusion` recipe: from a config to a denoiser, its loss and its examples."""

import dataclasses
import functools
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain.config.marks import Topic
from jaxtrain.config.schema import Config
from jaxtrain.core.accumulation import map_microbatches
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError
from jaxtrain.models.diffusion.objective import diffusion_loss
from jaxtrain.models.diffusion.transformer import DiffusionTransformer, check_patches
from jaxtrain.pretrained.tokenizer_files import tokenizer_in
from jaxtrain.recipes.diffusion.captions import tell_of_cut
from jaxtrain.recipes.diffusion.encoder_folders import find_autoencoder, find_text_encoder
from jaxtrain.recipes.diffusion.examples import prepare_examples
from jaxtrain.recipes.diffusion.export import read_export, write_export
from jaxtrain.recipes.diffusion.export_config import SIZES_FILE
from jaxtrain.recipes.diffusion.model import (
    DataSizes,
    block_shape,
    build_model,
    contexts,
    objective,
    read_sizes,
)
from jaxtrain.recipes.diffusion.samples import Sampler, warn_if_other
from jaxtrain.recipes.diffusion.settings import configure
from jaxtrain.recipes.origins import has_own_weights, weights_source
from jaxtrain.recipes.recipe import Recipe
from jaxtrain.recipes.sizes import mlp_width
from jaxtrain.training.run_folder import is_run

logger = logging.getLogger(__name__)


def diffusion_recipe(config: Config) -> Recipe:
    """The built-in text-conditioned diffusion transformer, as `recipe: diffusion` makes it.

    When `config.purpose` is `load`, it has no tasks.
    """
    config = configure(config)
    if config.purpose == "train":
        return _for_training(config)
    sizes = read_sizes(config.run_dir)
    if config.purpose == "load":
        return _without_data(config, sizes, tokenizer_in(config.run_dir))
    keys: dict[str, Any] = {"val_path": None, "unconditional": None}
    if sizes.is_ready_made:
        layout = "channels_first" if sizes.channels_first else "channels_last"
        keys |= {"layout": layout, "latent_scale": sizes.latent_scale}
    tasks = {name: task.model_copy(update=keys) for name, task in config.data.tasks.items()}
    whole = config.changed(data={"tasks": tasks, "val_fraction": 0}, samples={"every": 0})
    recipe = _for_training(whole)
    return dataclasses.replace(recipe, val_tasks=recipe.tasks)


def _without_data(config: Config, sizes: DataSizes, tokenizer: Tokenizer | None) -> Recipe:
    """The recipe without tasks, for a config whose sizes are all set."""
    patches = sizes.shape[0] * sizes.shape[1] // (config.model.patch_size or 1) ** 2
    topics = [Topic.LATENTS] if sizes.is_ready_made else [Topic.PICTURES, Topic.TOKENIZER]
    files = {SIZES_FILE: json.dumps(sizes.to_dict(), indent=2)}
    earlier = _earlier_model(config)
    return Recipe(
        functools.partial(build_model, config, sizes),
        functools.partial(_loss, config),
        tasks={},
        sample_fn=Sampler(config, sizes, tokenizer),
        prompts=sizes.prompts or None,
        row_tokens=patches + sizes.text_length,
        config=config,
        files=files | (tokenizer.files() if tokenizer else {}),
        reads=[Topic.DENOISING, *topics],
        pretrained_fn=read_export if earlier and not is_run(earlier) else None,
        export_fn=functools.partial(write_export, config, sizes, tokenizer),
    )


def _for_training(config: Config) -> Recipe:
    """Prepares the tasks' examples, and sizes the model to them."""
    earlier = _earlier_model(config)
    if earlier:
        _check_encoders(config, earlier)
    examples = prepare_examples(config)
    sizes = examples.sizes
    if earlier:
        sizes = _like_earlier(sizes, earlier, config.data.truncate)
    config = _with_data_sizes(config, sizes)
    if config.samples.every:
        Sampler(config, sizes, examples.tokenizer).check(config.samples.prompts or ())
    unconditional = None if earlier else examples.unconditional  # Else it comes with the weights.
    return dataclasses.replace(
        _without_data(config, sizes, examples.tokenizer),
        init_model=functools.partial(build_model, config, sizes, unconditional=unconditional),
        tasks=examples.train,
        val_tasks=examples.val or None,
        fingerprints=examples.fingerprints,
        summary=examples.summary,
    )


def _loss(
    config: Config,
    model: DiffusionTransformer,
    batch: Mapping[str, Any],
    key: jax.Array,
    train: bool = True,
    eval_microbatches: int = 1,
) -> jax.Array:
    noise_key, dropout_key = jax.random.split(key)

    def denoise(*inputs: Any) -> jax.Array:
        """Only the model takes microbatches, so that a row's noise does not depend on them."""
        call = functools.partial(model, key=dropout_key)
        return map_microbatches(lambda part, _: call(*part), inputs, eval_microbatches)

    context, unconditional = contexts(model, batch, whole=bool(config.diffusion.text_encoder))
    return diffusion_loss(
        denoise,
        clean_examples(batch, jax.random.fold_in(key, 2), flip=train and config.data.flip),
        context,
        noise_key,
        unconditional=unconditional,
        context_dropout=config.diffusion.caption_dropout if train else 0.0,
        **objective(config),
    )


def clean_examples(batch: Mapping[str, Any], key: jax.Array, *, flip: bool) -> jax.Array:
    """What is to be denoised, `[rows, h, w, channels]`. With `flip`, half are mirror images."""
    if "latents" in batch:
        return batch["latents"]
    flip_key, draw_key = jax.random.split(key)

    def either(plain: jax.Array, mirrored: jax.Array) -> jax.Array:
        shape = len(plain), *[1] * (plain.ndim - 1)
        return jnp.where(jax.random.bernoulli(flip_key, shape=shape), mirrored, plain)

    if "image" in batch:
        images = batch["image"]
        return (either(images, images[:, :, ::-1]) if flip else images) / 127.5 - 1
    views = batch["posterior"]
    mean, std = (either(views[:, 0], views[:, -1]) if flip else views[:, 0]).swapaxes(0, 1)
    return mean + std * jax.random.normal(draw_key, mean.shape)


def _earlier_model(config: Config) -> Path | None:
    """The run or export whose weights this one goes on from: itself, or `model.pretrained`."""
    return source.folder if (source := weights_source(config)) else None


def _check_encoders(config: Config, earlier: Path) -> None:
    """Refuses a resume with other encoders than the run began with, before anything is encoded."""
    known = read_sizes(earlier)
    is_same_run = config.purpose == "train" and has_own_weights(config)
    finders: dict[str, Any] = {"autoencoder": find_autoencoder, "text_encoder": find_text_encoder}
    for key, find in finders.items():
        name, trained_with = getattr(config.diffusion, key), getattr(known, key)
        found = find(name).fingerprint if name else None
        if is_same_run and found != trained_with:
            raise ConfigError(
                f"diffusion.{key} does not have the files that {earlier} was trained with. Put "
                f"them back, or start a new run with run_dir=NEW model.pretrained={earlier}"
            )
        if found and trained_with:
            warn_if_other(f"diffusion.{key}", found, trained_with)


def _like_earlier(sizes: DataSizes, earlier: Path, may_cut: bool) -> DataSizes:
    """`sizes` with the text length of the model whose weights must fit them."""
    known = read_sizes(earlier)
    if known.describe() != sizes.describe():
        raise ConfigError(
            f"{earlier} was trained on {known.describe()}, but the data gives {sizes.describe()}. "
            "Use data, encoders, data.image_size and data.channels like that model's, or train "
            "from scratch."
        )
    if sizes.text_length > known.text_length and not sizes.text_encoder:
        tell_of_cut(f"Texts of {sizes.text_length} tokens", known.text_length, may_cut)
    return dataclasses.replace(sizes, text_length=known.text_length)


def _with_data_sizes(config: Config, sizes: DataSizes) -> Config:
    model, (height, width, channels) = config.model, sizes.shape
    wanted = 2 if sizes.is_latent or height < 16 else 4
    patch_size = model.patch_size or next(
        size for size in (wanted, 2, 1) if height % size == width % size == 0
    )
    check_patches(sizes.shape, patch_size)
    if patch_size**2 * channels > model.d_model:
        logger.warning(
            "A patch has %d values, so a model.d_model of %d cannot remove all of its noise. "
            "Raise it, or lower model.patch_size.",
            *(patch_size**2 * channels, model.d_model),
        )
    config = config.changed(model={"patch_size": patch_size, "d_ff": mlp_width(config)})
    if not sizes.is_latent:
        config = config.changed(data={"channels": channels})
    if sizes.text_width is None:
        config = config.changed(data={"seq_len": sizes.text_length})
    block_shape(config, sizes)  # Sizes that do not fit each other are refused now.
    return config
