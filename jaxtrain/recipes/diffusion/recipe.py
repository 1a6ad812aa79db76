"""The `diffusion` recipe: from a config to a denoiser, its loss and its examples."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from jaxtrain.config.marks import Topic
from jaxtrain.config.schema import Config
from jaxtrain.config.sources import read_stored
from jaxtrain.data.images.tasks import ImageSpec, ImageTasks, prepare_image_tasks
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError
from jaxtrain.models.diffusion.objective import diffusion_loss
from jaxtrain.models.diffusion.transformer import DiffusionTransformer, check_patches
from jaxtrain.recipes import builtin_data
from jaxtrain.recipes.diffusion.captions import TokenizedRows, caption_length, caption_tokenizer
from jaxtrain.recipes.diffusion.model import (
    SIZES_FILE,
    DataSizes,
    block_shape,
    build_model,
    context_of,
    objective,
    read_sizes,
)
from jaxtrain.recipes.diffusion.samples import Sampler
from jaxtrain.recipes.diffusion.settings import configure
from jaxtrain.recipes.origins import has_own_weights, pretrained_folder
from jaxtrain.recipes.recipe import Recipe
from jaxtrain.recipes.sizes import mlp_width
from jaxtrain.recipes.tokenizer_files import tokenizer_in
from jaxtrain.storage import as_path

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
    if sizes.is_latent:
        layout = "channels_first" if sizes.channels_first else "channels_last"
        keys |= {"layout": layout, "latent_scale": sizes.latent_scale}
    tasks = {name: task.model_copy(update=keys) for name, task in config.data.tasks.items()}
    whole = config.changed(data={"tasks": tasks, "val_fraction": 0}, samples={"every": 0})
    recipe = _for_training(whole)
    return dataclasses.replace(recipe, val_tasks=recipe.tasks)


def _without_data(config: Config, sizes: DataSizes, tokenizer: Tokenizer | None) -> Recipe:
    """All that needs no data, for a config whose sizes have been worked out."""
    patches = sizes.shape[0] * sizes.shape[1] // (config.model.patch_size or 1) ** 2
    topics = [Topic.LATENTS] if sizes.is_latent else [Topic.PICTURES, Topic.TOKENIZER]
    return Recipe(
        functools.partial(build_model, config, sizes),
        functools.partial(_loss, config),
        tasks={},
        sample_fn=Sampler(config, sizes, tokenizer),
        prompts=sizes.prompts or None,
        row_tokens=patches + sizes.text_length,
        config=config,
        files={SIZES_FILE: sizes.to_json()} | (tokenizer.files() if tokenizer else {}),
        reads=[Topic.DENOISING, *topics],
    )


def _for_training(config: Config) -> Recipe:
    """Prepares the tasks' examples, and sizes the model to them."""
    data, earlier = config.data, _earlier_run(config)
    prepared = prepare_image_tasks(
        _specs(config),
        image_size=data.image_size,
        channels=data.channels,
        val_fraction=data.val_fraction,
        seed=config.seed,
        to_evaluate=config.purpose == "eval",
    )
    train: Mapping[str, Any] = prepared.train
    val: Mapping[str, Any] = prepared.val
    tokenizer = None
    if prepared.embedding_shape is None:
        tokenizer = caption_tokenizer(config, prepared.captions)
        sizes = _pixel_sizes(config, prepared, tokenizer)
        train, val = (
            {name: TokenizedRows(rows, tokenizer, sizes.text_length) for name, rows in part.items()}
            for part in (train, val)
        )
    else:
        sizes = _latent_sizes(prepared, *prepared.embedding_shape)
    if earlier:
        sizes = _like_earlier(sizes, earlier)

    config = _work_out_sizes(config, sizes)
    if config.samples.every:
        Sampler(config, sizes, tokenizer).check(config.samples.prompts or ())
    unconditional = None
    if prepared.unconditional is not None and not earlier:  # Otherwise it comes with the weights.
        unconditional = {
            "text_embeddings": prepared.unconditional,
            "text_mask": prepared.unconditional_mask,
        }
    return dataclasses.replace(
        _without_data(config, sizes, tokenizer),
        init_model=functools.partial(build_model, config, sizes, unconditional=unconditional),
        tasks=train,
        val_tasks=val or None,
        fingerprints=prepared.fingerprints,
        summary=prepared.summary,
    )


def _loss(
    config: Config,
    model: DiffusionTransformer,
    batch: Mapping[str, Any],
    key: jax.Array,
    train: bool = True,
) -> jax.Array:
    noise_key, dropout_key = jax.random.split(key)
    return diffusion_loss(
        functools.partial(model, key=dropout_key),
        batch["image"] / 127.5 - 1 if "image" in batch else batch["latents"],
        context_of(model, batch),
        noise_key,
        unconditional=model.unconditional,
        context_dropout=config.diffusion.caption_dropout if train else 0.0,
        **objective(config),
    )


def _specs(config: Config) -> list[ImageSpec]:
    specs = []
    for name, task in config.data.tasks.items():
        keys = task.model_dump(include={"encoding", "layout", "latent_scale", "unconditional"})
        keys["path"], keys["val_path"] = map(builtin_data.locate, (task.path, task.val_path))
        specs.append(ImageSpec(name, **keys))
    return specs


def _earlier_run(config: Config) -> Path | None:
    """The run whose weights this one goes on from: itself, or `model.pretrained`."""
    if has_own_weights(config):
        return as_path(config.run_dir)
    if (folder := pretrained_folder(config)) is None:
        return None
    if not (folder / SIZES_FILE).exists():
        raise ConfigError(f"model.pretrained ({folder}) is no diffusion run. Name one that is.")
    stored = read_stored(folder)
    for key in ("prediction", "schedule"):
        if (value := getattr(stored.diffusion, key)) != getattr(config.diffusion, key):
            raise ConfigError(f"model.pretrained needs diffusion.{key}={value or 'null'}. Set it.")
    return as_path(stored.run_dir)


def _pixel_sizes(config: Config, prepared: ImageTasks, tokenizer: Tokenizer) -> DataSizes:
    captions, count = prepared.captions, config.samples.count
    return DataSizes(
        prepared.shape,
        caption_length(tokenizer, captions, config.data.seq_len),
        tokenizer.vocab_size,
        prompts=tuple(captions[number * len(captions) // count] for number in range(count)),
    )


def _latent_sizes(prepared: ImageTasks, length: int, width: int) -> DataSizes:
    return DataSizes(
        prepared.shape,
        length,
        text_width=width,
        channels_first=prepared.layout == "channels_first",
        latent_scale=prepared.latent_scale,
    )


def _like_earlier(sizes: DataSizes, earlier: Path) -> DataSizes:
    """`sizes` with the text length of the run whose weights must fit them."""
    known = read_sizes(earlier)
    if known.describe() != sizes.describe():
        raise ConfigError(
            f"{earlier} was trained on {known.describe()}, but the data gives {sizes.describe()}. "
            "Use data, data.image_size and data.channels like that run's, or train from scratch."
        )
    if sizes.text_length > known.text_length:
        logger.warning("Texts are cut to the length that the model has, %d.", known.text_length)
    return dataclasses.replace(sizes, text_length=known.text_length)


def _work_out_sizes(config: Config, sizes: DataSizes) -> Config:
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
        config = config.changed(data={"seq_len": sizes.text_length, "channels": channels})
    block_shape(config, sizes)  # Sizes that do not fit each other are refused now.
    return config
