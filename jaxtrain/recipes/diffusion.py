"""The `diffusion` recipe: a transformer that learns to make images or latents from text."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from jaxtrain.config.recipe_keys import unused_keys
from jaxtrain.config.schema import Config
from jaxtrain.config.sources import read_stored
from jaxtrain.data.images.tasks import ImageSpec, ImageTasks, prepare_image_tasks
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError
from jaxtrain.models.diffusion.objective import diffusion_loss
from jaxtrain.models.diffusion.transformer import DiffusionTransformer, check_patches
from jaxtrain.recipes import builtin_data, diffusion_model
from jaxtrain.recipes.captions import TokenizedRows, caption_length, caption_tokenizer
from jaxtrain.recipes.diffusion_model import DataFacts
from jaxtrain.recipes.diffusion_samples import Sampler
from jaxtrain.recipes.recipe import Recipe
from jaxtrain.training.run_folder import saved_steps

logger = logging.getLogger(__name__)


def diffusion(config: Config) -> Recipe:
    """Prepares the tasks' examples, and sizes the model to them."""
    data, earlier = config.data, _earlier_run(config)
    prepared = prepare_image_tasks(
        _specs(config),
        image_size=data.image_size,
        channels=data.channels,
        val_fraction=data.val_fraction,
        seed=config.seed,
    )
    train: Mapping[str, Any] = prepared.train
    val: Mapping[str, Any] = prepared.val
    tokenizer = None
    if prepared.embedding_shape is None:
        tokenizer = caption_tokenizer(config, prepared.captions, earlier)
        facts = _pixel_facts(config, prepared, tokenizer)
        train, val = (
            {name: TokenizedRows(rows, tokenizer, facts.text_length) for name, rows in part.items()}
            for part in (train, val)
        )
    else:
        facts = _latent_facts(prepared, *prepared.embedding_shape)
    if earlier:
        facts = _like_earlier(facts, earlier)
    subject = "latents" if facts.is_latent else "images"
    if unused := unused_keys(config, subject):
        logger.warning("The data is %s, so these have no effect: %s", subject, ", ".join(unused))

    config = _work_out_sizes(config, facts)
    sampler = Sampler(config, facts, tokenizer)
    if config.samples.every:
        sampler.check(config.samples.prompts or ())
    unconditional = None
    if prepared.unconditional is not None and not earlier:  # Otherwise it comes with the weights.
        unconditional = {
            "text_embeddings": prepared.unconditional,
            "text_mask": prepared.unconditional_mask,
        }
    patches = facts.shape[0] * facts.shape[1] // (config.model.patch_size or 1) ** 2
    return Recipe(
        functools.partial(diffusion_model.build_model, config, facts, unconditional=unconditional),
        functools.partial(_loss, config),
        train,
        val or None,
        sampler,
        prompts=facts.prompts or None,
        row_tokens=patches + facts.text_length,
        config=config,
        files={diffusion_model.FACTS_FILE: facts.to_json()}
        | (tokenizer.files() if tokenizer else {}),
        fingerprints=prepared.fingerprints,
        summary=prepared.summary,
    )


def evaluation_recipe(config: Config) -> Recipe:
    """A stored run's model, with the whole of each task as its validation data."""
    facts = diffusion_model.read_facts(config.run_dir)
    keys: dict[str, Any] = {"val_path": None, "unconditional": None}
    if facts.is_latent:
        layout = "channels_first" if facts.channels_first else "channels_last"
        keys |= {"layout": layout, "latent_scale": facts.latent_scale}
    tasks = {name: task.model_copy(update=keys) for name, task in config.data.tasks.items()}
    recipe = diffusion(
        config.changed(data={"tasks": tasks, "val_fraction": 0}, samples={"every": 0})
    )
    return dataclasses.replace(recipe, val_tasks=recipe.tasks)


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
        diffusion_model.context_of(model, batch),
        noise_key,
        unconditional=model.unconditional,
        context_dropout=config.diffusion.caption_dropout if train else 0.0,
        **diffusion_model.objective(config),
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
    if saved_steps(Path(config.run_dir)):
        return Path(config.run_dir)
    if config.model.pretrained is None:
        return None
    stored = read_stored(Path(config.model.pretrained))
    if stored.recipe != "diffusion":
        raise ConfigError(f"model.pretrained is a run of {stored.recipe}. Name a diffusion run.")
    for key in ("prediction", "schedule"):
        if (value := getattr(stored.diffusion, key)) != getattr(config.diffusion, key):
            raise ConfigError(f"model.pretrained needs diffusion.{key}={value or 'null'}. Set it.")
    return Path(stored.run_dir)


def _pixel_facts(config: Config, prepared: ImageTasks, tokenizer: Tokenizer) -> DataFacts:
    captions, count = prepared.captions, config.samples.count
    return DataFacts(
        prepared.shape,
        caption_length(tokenizer, captions, config.data.seq_len),
        tokenizer.vocab_size,
        prompts=tuple(captions[number * len(captions) // count] for number in range(count)),
    )


def _latent_facts(prepared: ImageTasks, length: int, width: int) -> DataFacts:
    return DataFacts(
        prepared.shape,
        length,
        text_width=width,
        channels_first=prepared.layout == "channels_first",
        latent_scale=prepared.latent_scale,
    )


def _like_earlier(facts: DataFacts, earlier: Path) -> DataFacts:
    """`facts` with the text length of the run whose weights must fit them."""
    known = diffusion_model.read_facts(earlier)
    if known.describe() != facts.describe():
        raise ConfigError(
            f"{earlier} was trained on {known.describe()}, but the data gives {facts.describe()}. "
            "Use data, data.image_size and data.channels like that run's, or train from scratch."
        )
    if facts.text_length > known.text_length:
        logger.warning("Texts are cut to the length that the model has, %d.", known.text_length)
    return dataclasses.replace(facts, text_length=known.text_length)


def _work_out_sizes(config: Config, facts: DataFacts) -> Config:
    model, (height, width, channels) = config.model, facts.shape
    wanted = 2 if facts.is_latent or height < 16 else 4
    patch_size = model.patch_size or next(
        size for size in (wanted, 2, 1) if height % size == width % size == 0
    )
    check_patches(facts.shape, patch_size)
    if patch_size**2 * channels > model.d_model:
        logger.warning(
            "A patch has %d values, so a model.d_model of %d cannot remove all of its noise. "
            "Raise it, or lower model.patch_size.",
            *(patch_size**2 * channels, model.d_model),
        )
    d_ff = model.d_ff or (3 if model.activation == "swiglu" else 4) * model.d_model
    config = config.changed(model={"patch_size": patch_size, "d_ff": d_ff})
    if not facts.is_latent:
        config = config.changed(data={"seq_len": facts.text_length, "channels": channels})
    diffusion_model.block_shape(config, facts)  # Sizes that do not fit each other are refused now.
    return config
