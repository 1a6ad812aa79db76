"""The `dpo` recipe: the loss of Rafailov et al. (2023), "Direct Preference Optimization"."""

import dataclasses
import functools
import logging
from collections.abc import Mapping

import jax

from jaxtrain import (
    Config,
    Loss,
    Recipe,
    Transformer,
    answer_logprobs,
    prepare,
    reference_of,
    text_recipe,
    with_reference,
)
from jaxtrain.recipes.dpo.settings import configure

logger = logging.getLogger(__name__)


def dpo_recipe(config: Config) -> Recipe:
    """Direct preference optimization of the built-in language model, as `recipe: dpo` makes it.

    Its batches have `inputs`, `targets` and `mask`, each `[pairs, 2, length]`, the chosen side
    first, and indices with which the loss reads each prompt once. Its model is a `Transformer`
    that keeps its trained parameters' first values, frozen, in `reference`. When `config.purpose`
    is `load`, it has no tasks.

    Example:
        >>> def make(config):  # recipe: mine:make
        ...     return dataclasses.replace(jaxtrain.dpo_recipe(config), callbacks=[mine])
    """
    config = configure(config)
    if config.purpose == "train" and config.model.pretrained is None:
        logger.warning("There is no model.pretrained, so the reference is an untrained model.")
    loss_fn = functools.partial(dpo_loss, beta=config.dpo.beta)
    recipe = with_reference(text_recipe(prepare(config, layout="paired"), loss_fn))
    return dataclasses.replace(recipe, reads=("language", "tokenizer", "preference"))


def dpo_loss(
    model: Transformer, batch: Mapping[str, jax.Array], key: jax.Array | None, *, beta: float
) -> Loss:
    """Each pair's `-log sigmoid(margin)`, `[pairs]`.

    An answer's reward is `beta` times the log of how much likelier the model finds it than its
    reference does. The margin is the chosen answer's reward less the rejected one's.

    Args:
        key: draws the model's dropout masks. The reference has no dropout.
    """
    likelihoods = answer_logprobs(model, batch, key)
    at_start = answer_logprobs(reference_of(model), batch)
    rewards = beta * (likelihoods - at_start)
    margin = rewards[:, 0] - rewards[:, 1]
    metrics = {
        "margin": margin,
        "accuracy": margin > 0,
        "chosen_reward": rewards[:, 0],
        "rejected_reward": rewards[:, 1],
        "chosen_likelier": likelihoods[:, 0] > likelihoods[:, 1],
        "chosen_likelier_at_start": at_start[:, 0] > at_start[:, 1],
    }
    return Loss(-jax.nn.log_sigmoid(margin), metrics=metrics)
