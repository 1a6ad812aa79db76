"""The `lm` recipe: next-token cross-entropy on packed rows."""

import dataclasses
import logging
from typing import Any

import jax

from jaxtrain import Config, Loss, Recipe, Transformer, language_model_loss, prepare, text_recipe

logger = logging.getLogger(__name__)


def lm_recipe(config: Config) -> Recipe:
    """The built-in language model, as `recipe: lm` makes it.

    Its batches have `inputs`, `targets` and `mask`, each `[rows, length]`, and `segment_ids` and
    `positions` if rows are packed. When `config.purpose` is `load`, it has no tasks.

    Example:
        >>> def make(config):  # recipe: mine:make
        ...     return dataclasses.replace(jaxtrain.lm_recipe(config), loss_fn=my_loss)
    """
    data = prepare(config)
    if config.purpose == "train" and "rejected" in data.unused_fields:
        logger.warning("Only the chosen answers are learned. To learn from pairs, set recipe=dpo.")
    return dataclasses.replace(text_recipe(data, _loss), perplexity=True)


def _loss(model: Transformer, batch: Any, key: jax.Array | None, train: bool = True) -> Loss:
    return language_model_loss(model, batch, key, accuracy=not train)
