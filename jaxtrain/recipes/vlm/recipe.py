"""The `vlm` recipe: a language model's loss on answers about pictures."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
from flax import nnx

from jaxtrain import Config, Loss, Recipe, add_lora, language_model_loss, prepare, text_recipe
from jaxtrain.recipes.vlm.answers import PictureSampler
from jaxtrain.recipes.vlm.features import CachedFeatures
from jaxtrain.recipes.vlm.settings import configure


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
    data = prepare(configure(config), layout="pictures")
    recipe = text_recipe(data, vlm_loss, PictureSampler(data))
    config, features = data.config, CachedFeatures(data.config)
    trainable = None if config.vlm.train_encoder else ["language/*", "connector/*"]
    return dataclasses.replace(
        recipe,
        init_model=functools.partial(_with_adapters, config, recipe.init_model),
        trainable=nnx.LoRAParam if config.model.lora else trainable,
        perplexity=True,
        callbacks=[features, *recipe.callbacks],
        batch_fn=features.batch_fn,
        batch_shapes_fn=features.batch_shapes_fn,
        reads=("language", "tokenizer", "vision"),
    )


def vlm_loss(
    model: Any, batch: Mapping[str, Any], key: jax.Array | None, train: bool = True
) -> Loss:
    """The language model's loss. The batch has `tiles`, or the encoder's `features` of them."""
    features = batch["features"] if "features" in batch else model.encode(batch["tiles"])
    seen = model.seen(batch, features, key)
    return language_model_loss(model.language, {**batch, **seen}, key, accuracy=not train)


def _with_adapters(config: Config, init_model: Callable[[jax.Array], Any], key: jax.Array) -> Any:
    """The encoder gets adapters only if it is to train."""
    model = init_model(key)
    if lora := config.model.lora:
        behind_encoder = nnx.Dict(language=model.language, connector=model.connector)
        adapted = model if config.vlm.train_encoder else behind_encoder
        add_lora(adapted, jax.random.split(key, 3)[2], **lora.model_dump())
    return model
