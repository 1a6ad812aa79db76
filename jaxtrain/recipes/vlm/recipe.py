"""The `vlm` recipe: from a config to a vision-language model, its loss and its rows."""

import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.config.marks import Topic
from jaxtrain.config.schema import Config
from jaxtrain.core.model_def import Trainable
from jaxtrain.data.tokenizer.chat_template import PICTURE_KEY
from jaxtrain.data.tokenizer.new_tokens import new_ids
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError
from jaxtrain.models.lora import ADAPTERS, add_lora
from jaxtrain.models.pretrained import hub
from jaxtrain.recipes.assembly import compute_dtype
from jaxtrain.recipes.lm import recipe as lm
from jaxtrain.recipes.lm.pretrained import source_files
from jaxtrain.recipes.origins import pretrained_folder
from jaxtrain.recipes.recipe import Recipe
from jaxtrain.recipes.tokenizers import choose_tokenizer
from jaxtrain.recipes.vlm import report, weights
from jaxtrain.recipes.vlm.answers import Answerer, ExactAnswers
from jaxtrain.recipes.vlm.family import VisionShape
from jaxtrain.recipes.vlm.features import FrozenEncoder
from jaxtrain.recipes.vlm.model import VisionLanguageModel, vlm_loss
from jaxtrain.recipes.vlm.settings import configure
from jaxtrain.recipes.vlm.source import Description, describe
from jaxtrain.recipes.vlm.tasks import Parts, prepare
from jaxtrain.storage import as_path


def vlm_recipe(config: Config) -> Recipe:
    """A pretrained vision-language model, as `recipe: vlm` makes it.

    Its rows have `inputs`, `targets` and `mask`, each `[length]`, `tiles`, `uint8[count, side,
    side, 3]`, and the `tile_count` of those that are no padding. While the encoder is frozen, its
    `batch_fn` replaces `tiles` with cached `features`. The model has an `encoder`, a `connector`
    and a `language` model, and `model(inputs, tiles)` gives logits. When `config.purpose` is
    `load`, it has no tasks.

    Example:
        >>> def make(config):  # recipe: mine:make
        ...     return dataclasses.replace(jaxtrain.vlm_recipe(config), loss_fn=my_loss)
    """
    config = configure(config)
    folder = pretrained_folder(config) or as_path(config.run_dir)
    source = describe(folder, str(folder), config.vlm)
    tokenizer = _tokenizer(config, folder, source)
    config = lm.with_data_sizes(config, tokenizer.vocab_size, config.data.seq_len or 0, "chat")
    answerer = Answerer(config, tokenizer, source.tiling)
    frozen = FrozenEncoder(compute_dtype(config) or jnp.float32)
    added = new_ids(tokenizer, config.tokenizer.add)
    recipe = Recipe(
        functools.partial(_new_model, config, source.vision, added),
        vlm_loss,
        tasks={},
        sample_fn=answerer,
        trainable=_trainable(config),
        perplexity=True,
        callbacks=[frozen],
        batch_fn=frozen.batch_fn,
        batch_shapes_fn=frozen.batch_shapes_fn,
        config=config,
        files=source_files(config) | source.run_files() | tokenizer.files(),
        reads=(Topic.LANGUAGE, Topic.TOKENIZER, Topic.VISION),
        pretrained_fn=weights.with_pretrained,
        export_fn=functools.partial(weights.export_model, config, source, tokenizer),
        export_adapter_fn=functools.partial(weights.export_adapter, config, source, tokenizer),
    )
    if config.purpose == "load":
        return recipe
    train, val = prepare(config, source, tokenizer)
    return _with_tasks(recipe, answerer, train, train if config.purpose == "eval" else val)


def _tokenizer(config: Config, folder: Path, source: Description) -> Tokenizer:
    """The model's own, with its processor's chat template, which takes pictures."""
    tokenizer = choose_tokenizer(config, lambda: None)
    if tokenizer is None:
        raise ConfigError(f"{folder} has no tokenizer.json. Save its processor into that folder.")
    processor = hub.read_json(folder / "chat_template.json")
    settings = tokenizer.settings | processor | {PICTURE_KEY: source.tiling.token}
    if not isinstance(settings.get("chat_template"), str):
        raise ConfigError(f"{folder} has no chat template. Add one, as chat_template.jinja.")
    if tokenizer.encode(source.tiling.token) != [source.vision.token_id]:
        raise ConfigError(
            f"The tokenizer of {folder} does not read {source.tiling.token} as the model's "
            f"image_token_id, {source.vision.token_id}. Correct one of them."
        )
    return Tokenizer(tokenizer.to_json(), settings)


def _new_model(
    config: Config, vision: VisionShape, new_tokens: tuple[int, ...], key: jax.Array
) -> VisionLanguageModel:
    language_key, vision_key, lora_key = jax.random.split(key, 3)
    if config.vlm.train_encoder:
        how = config.model.model_dump(include={"attention", "remat", "scan_layers"})
        vision = dataclasses.replace(vision, blocks=dataclasses.replace(vision.blocks, **how))
    language = lm.new_model(lm.model_shape(config), new_tokens, language_key)
    model = VisionLanguageModel(language, vision, vision_key)
    if lora := config.model.lora:
        behind_encoder = nnx.Dict(language=model.language, connector=model.connector)
        adapted: Any = model if config.vlm.train_encoder else behind_encoder
        add_lora(adapted, lora_key, **lora.model_dump())
    return model


def _trainable(config: Config) -> Trainable:
    if config.model.lora:
        return ADAPTERS
    return None if config.vlm.train_encoder else ["language/*", "connector/*"]


def _with_tasks(recipe: Recipe, answerer: Answerer, train: Parts, val: Parts) -> Recipe:
    config, tokenizer = answerer.config, answerer.tokenizer
    tasks, held_out = ({name: p.rows for name, p in parts.items()} for parts in (train, val))
    hashes = {
        name: (part.fingerprint, val[name].fingerprint if name in val else None)
        for name, part in train.items()
    }
    count, sources = config.samples.count, {name: part.source for name, part in train.items()}
    in_turns = itertools.zip_longest(*(r.questions(count) for r in (held_out or tasks).values()))
    prompts = [found[1] for found in itertools.chain(*in_turns) if found][:count]
    scored = config.train.exact_match
    is_training = config.purpose == "train"
    return dataclasses.replace(
        recipe,
        tasks=tasks,
        val_tasks=held_out or None,
        sample_fn=answerer if prompts or config.samples.prompts else None,
        prompts=prompts,
        callbacks=[
            *recipe.callbacks,
            *([ExactAnswers(answerer, held_out, scored)] if scored else []),
        ],
        loader_options={"weights": lm.task_weights(config, sources)} if is_training else {},
        row_tokens=next(iter(tasks.values())).length,
        fingerprints=lm.fingerprints(tokenizer, hashes),
        summary=[report.summary(name, part, val.get(name)) for name, part in train.items()],
        inspect_fn=functools.partial(report.inspect_tasks, train, tokenizer),
        predictions_fn=functools.partial(answerer.predictions, held_out),
    )
