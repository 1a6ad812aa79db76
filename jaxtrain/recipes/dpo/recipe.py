"""The `dpo` recipe: the language model, with a reference, a loss on pairs and their rows."""

import collections
import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any

from jaxtrain.config.marks import Topic
from jaxtrain.config.schema import Config
from jaxtrain.data.text.pair_tasks import PairPart, PairTask, pair_tasks, whole_pair_task
from jaxtrain.data.text.spec import DEFAULT_SEQ_LEN
from jaxtrain.data.text.tasks import make_tokenizer
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.recipes.dpo import report
from jaxtrain.recipes.dpo.loss import dpo_loss
from jaxtrain.recipes.dpo.reference import with_reference
from jaxtrain.recipes.dpo.settings import configure
from jaxtrain.recipes.lm import recipe as lm
from jaxtrain.recipes.lm.exact_match import ExactMatch
from jaxtrain.recipes.recipe import Recipe
from jaxtrain.recipes.tokenizer_files import tokenizer_in
from jaxtrain.recipes.tokenizers import choose_tokenizer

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
    if config.purpose == "train":
        return _for_training(config)
    tokenizer = tokenizer_in(config.run_dir)
    recipe = _without_data(config, tokenizer)
    if config.purpose == "load":
        return recipe
    parts = {
        spec.name: whole_pair_task(spec, tokenizer, config.data.seq_len or DEFAULT_SEQ_LEN)
        for spec in lm.task_specs(config)
    }
    tasks = {name: part.rows for name, part in parts.items()}
    callbacks = _exact_match(config, parts, tokenizer)
    return dataclasses.replace(recipe, tasks=tasks, val_tasks=tasks, callbacks=callbacks)


def _without_data(config: Config, tokenizer: Tokenizer | None) -> Recipe:
    recipe = with_reference(config, lm.without_data(config, tokenizer))
    return dataclasses.replace(
        recipe,
        loss_fn=functools.partial(dpo_loss, beta=config.dpo.beta),
        perplexity=False,
        reads=(Topic.LANGUAGE, Topic.TOKENIZER, Topic.PREFERENCE),
    )


def _for_training(config: Config) -> Recipe:
    if config.model.pretrained is None:
        logger.warning("There is no model.pretrained, so the reference is an untrained model.")
    specs, seq_len = lm.task_specs(config), config.data.seq_len or DEFAULT_SEQ_LEN
    split: dict[str, Any] = {"val_fraction": config.data.val_fraction, "seed": config.seed}
    kind, vocab_size = config.tokenizer.kind, config.tokenizer.vocab_size
    tokenizer = choose_tokenizer(
        config, lambda: make_tokenizer(specs, kind=kind, vocab_size=vocab_size, **split)
    )
    tasks = pair_tasks(specs, tokenizer, seq_len=seq_len, **split)
    assert tokenizer is not None
    config = lm.with_data_sizes(config, tokenizer.vocab_size, seq_len, _commonest_format(tasks))

    hashes = {
        name: (task.train.fingerprint, task.val.fingerprint if task.val else None)
        for name, task in tasks.items()
    }
    train = {name: task.train for name, task in tasks.items()}
    val = {name: task.val for name, task in tasks.items() if task.val and len(task.val.rows)}
    sources = {name: task.source for name, task in tasks.items()}
    return dataclasses.replace(
        _without_data(config, tokenizer),
        tasks={name: part.rows for name, part in train.items()},
        val_tasks={name: part.rows for name, part in val.items()} or None,
        prompts=_prompts(val or train, config.samples.count),
        callbacks=_exact_match(config, val, tokenizer),
        loader_options={"weights": lm.task_weights(config, sources)},
        row_tokens=max(part.rows.widths.merged for part in train.values()),
        fingerprints=lm.fingerprints(tokenizer, hashes),
        summary=[report.summary(name, task) for name, task in tasks.items()],
        inspect_fn=functools.partial(report.inspect_tasks, tasks, tokenizer),
    )


def _commonest_format(tasks: Mapping[str, PairTask]) -> str:
    formats = sum((task.train.formats for task in tasks.values()), collections.Counter[str]())
    return formats.most_common(1)[0][0]


def _prompts(parts: Mapping[str, PairPart], count: int) -> list[list[int]]:
    """The ids of up to `count` prompts, the tasks taking turns."""
    each = [part.rows.questions(count) for part in parts.values()]
    turns = [asked[n][0] for n in range(count) for asked in each if n < len(asked)]
    return turns[:count]


def _exact_match(
    config: Config, parts: Mapping[str, PairPart], tokenizer: Tokenizer | None
) -> list[ExactMatch]:
    """Scores greedy answers against the chosen ones, if the config asks for that."""
    if not (count := config.train.exact_match):
        return []
    if not (parts and tokenizer):
        logger.warning("There is no exact match to give: no pair is held out.")
        return []
    return [ExactMatch({name: p.rows.questions(count) for name, p in parts.items()}, tokenizer)]
