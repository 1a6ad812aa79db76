"""The `grpo` recipe: group relative policy optimization (Shao et al., 2024), as TRL has it."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain import (
    Callback,
    Config,
    ConfigError,
    Loss,
    Recipe,
    Transformer,
    prepare,
    reference_of,
    text_recipe,
    token_logprobs,
    with_reference,
)
from jaxtrain.recipes.grpo.rollouts import Batch, Rollouts
from jaxtrain.recipes.grpo.settings import configure


def grpo_recipe(config: Config) -> Recipe:
    """Reinforcement learning of the built-in language model, as `recipe: grpo` makes it.

    Its rows are those of the layout `prompts`. Its `batch_fn` samples and rewards a group of
    answers to each. With `grpo.beta`, its model keeps a `reference`, as in `dpo_recipe`. When
    `config.purpose` is `load`, it has no tasks.

    Example:
        >>> def make(config):  # recipe: mine:make
        ...     return dataclasses.replace(jaxtrain.grpo_recipe(config), loss_fn=my_loss)
    """
    data = prepare(configure(config), layout="prompts")
    settings, width = data.config.grpo, next((rows.seq_len for rows in data.tasks.values()), 0)
    if width and width + settings.max_new_tokens > (data.config.model.max_len or 0):
        raise ConfigError(
            f"A prompt of up to {width:,} tokens and an answer of {settings.max_new_tokens:,} "
            f"do not fit the model's {data.config.model.max_len:,}. Lower grpo.max_new_tokens."
        )
    monitor = {"monitor": "val/reward" if data.val_tasks else "train/reward"}
    watchers = ["checkpoint", *["early_stopping"] * bool(config.early_stopping)]
    unset = [name for name in watchers if getattr(config, name).monitor is None]
    data = dataclasses.replace(data, config=data.config.changed(**dict.fromkeys(unset, monitor)))

    rollouts = Rollouts(data)
    recipe = text_recipe(data, functools.partial(grpo_loss, rollouts=rollouts), rollouts)
    rows = list((data.val_tasks or data.tasks).values())
    shown = (rows[n % len(rows)] for n in range(config.samples.count if rows else 0))
    return dataclasses.replace(
        with_reference(recipe) if settings.beta else recipe,
        prompts=[own[n * len(own) // config.samples.count] for n, own in enumerate(shown)],
        row_tokens=width + settings.group_size * settings.max_new_tokens,
        batch_fn=rollouts.batch_fn,
        batch_shapes_fn=rollouts.blank,
        callbacks=[_WithoutLoss(), *recipe.callbacks],
        reads=("language", "tokenizer", "reward"),
    )


def grpo_loss(
    model: Transformer, batch: Batch, key: Any, train: bool = True, *, rollouts: Rollouts
) -> Loss:
    """Each group's sum over its answers' tokens, weighted by their number.

    Each batch is learned from once, so the ratio to the sampling model is 1, and is never clipped.
    The penalty is Schulman's estimate of the KL divergence from the reference, times that ratio.
    """
    mask, settings = batch["mask"], rollouts.settings
    metrics = {name: tuple(batch["figures"][:, n].T) for n, name in enumerate(rollouts.names)}
    if not train:  # Validation is the rewards alone.
        return Loss(jnp.zeros(len(mask)), mask.sum((1, 2)), metrics)

    limit = rollouts.data.require_tokenizer().vocab_size
    of = functools.partial(token_logprobs, temperature=settings.temperature, vocab_limit=limit)
    logprobs, entropy = of(model, batch)
    ratio = jnp.exp(logprobs - jax.lax.stop_gradient(logprobs))
    losses, by_token = -ratio * batch["advantages"][..., None], {"entropy": entropy}
    if settings.beta:
        gap = jnp.where(mask, of(reference_of(model), batch)[0] - logprobs, 0)
        by_token["kl"] = (jnp.exp(gap) - gap - 1) * ratio
        losses += settings.beta * by_token["kl"]
    sums = {name: x.sum((1, 2), where=mask) for name, x in by_token.items()}
    return Loss(losses.sum((1, 2), where=mask), mask.sum((1, 2)), metrics | sums)


class _WithoutLoss(Callback):
    """Advantages add up to zero in each group, so this loss says nothing of held-out prompts."""

    def on_evaluate_end(self, trainer: Any, results: dict[str, float]) -> None:
        for key in [key for key in results if key.split("/")[:2] == ["val", "loss"]]:
            del results[key]
