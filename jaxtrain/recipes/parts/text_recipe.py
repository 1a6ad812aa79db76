"""`text_recipe`: fills a `Recipe` from prepared data, the config's model and a sampler."""

import dataclasses
import functools
import itertools
from typing import Any

import numpy as np

from jaxtrain.config.marks import Topic
from jaxtrain.config.schema import Config
from jaxtrain.core.loss import Loss, LossFn
from jaxtrain.data.preparation import report
from jaxtrain.data.preparation.spec import Part
from jaxtrain.data.preparation.tasks import PreparedTasks
from jaxtrain.data.text.own_templates import own_template
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError, did_you_mean, one_line
from jaxtrain.pretrained.export import Exporter
from jaxtrain.recipes.origins import weights_source
from jaxtrain.recipes.parts import model
from jaxtrain.recipes.parts.data import PreparedData
from jaxtrain.recipes.parts.sampler import TextSampler
from jaxtrain.recipes.parts.scores import AnswerScores
from jaxtrain.recipes.recipe import Recipe

_PROMPT_TOKENS = 16


def text_recipe(data: PreparedData, loss_fn: LossFn, sampler: TextSampler | None = None) -> Recipe:
    """A recipe that trains the config's model on `data`, and serves every command.

    The model is that of `model.pretrained`, or else a new `Transformer`. The recipe has its
    weights, LoRA, samples, scores, predictions, `inspect`, both exports and exact resume.
    Change any other field with `dataclasses.replace`.

    Args:
        loss_fn: as for `train_step`.
        sampler: by default, `TextSampler(data)`.
    """
    config, tokenizer, sampler = data.config, data.tokenizer, sampler or TextSampler(data)
    architecture = model.architecture_of(config, source := weights_source(config))
    exporter, new_tokens = (
        Exporter(config, architecture, tokenizer, _template_trained_under(data)),
        model.new_tokens(config, source, tokenizer),
    )
    scores = AnswerScores(data, sampler)
    recipe = Recipe(
        functools.partial(architecture.build, new_tokens=new_tokens),
        _as_format_2(loss_fn) if data.layout.as_format_2 else loss_fn,
        data.tasks,
        data.val_tasks or None,
        sampler,
        row_tokens=next((rows.seq_len for rows in data.tasks.values()), config.data.seq_len),
        config=config,
        files=model.model_files(config, source, architecture)
        | (tokenizer.files() if tokenizer else {}),
        reads=(Topic.LANGUAGE, Topic.TOKENIZER),
        pretrained_fn=model.with_pretrained,
        export_fn=exporter.whole,
        export_adapter_fn=exporter.adapter,
        callbacks=[scores] if scores.logs else [],
        predictions_fn=scores.predictions if data.questions else None,
    )
    if config.purpose != "train" or (prepared := data.prepared) is None:
        return recipe
    has_samples = tokenizer is not None and config.samples.every
    return dataclasses.replace(
        recipe,
        sample_fn=sampler if tokenizer else None,
        prompts=_default_prompts(prepared, config.samples.count) if has_samples else None,
        loader_options={"weights": _task_weights(config, prepared)},
        fingerprints=_fingerprints(tokenizer, prepared) | {"samples.format": _form(data)},
        summary=[*(report.summary(*task) for task in prepared.parts.items()), *data.choices],
        inspect_fn=functools.partial(report.inspect_tasks, prepared, data.layout, tokenizer),
    )


def _form(data: PreparedData) -> str:
    """A `samples.format` of `completion` keeps records out of the chat template."""
    return "templated" if data.layout.templated else "plain"


def _template_trained_under(data: PreparedData) -> str | None:
    """The one for an export to carry, where that is not the tokenizer's own."""
    if data.tokenizer is None or data.encode:
        return None
    return own_template(data.config.samples.format, data.tokenizer)


def _as_format_2(loss_fn: LossFn) -> LossFn:
    """A stored run goes on logging, and perhaps monitoring, `token_accuracy` as `accuracy`."""

    @functools.wraps(loss_fn)
    def renamed(*arguments: Any, **named: Any) -> Any:
        loss = loss_fn(*arguments, **named)
        if not isinstance(loss, Loss) or "token_accuracy" not in (loss.metrics or {}):
            return loss
        metrics = dict(loss.metrics)
        metrics["accuracy"] = metrics.pop("token_accuracy")
        return dataclasses.replace(loss, metrics=metrics)

    return renamed


def _fingerprints(tokenizer: Tokenizer | None, prepared: PreparedTasks) -> dict[str, str | None]:
    found = {"tokenizer": tokenizer.fingerprint if tokenizer else None}
    for name, (train, val) in prepared.parts.items():
        found[f"data.tasks.{name}.path"] = train.fingerprint
        is_there = val and (val.targets or val.records)
        found[f"data.tasks.{name}.val_path"] = val.fingerprint if val and is_there else None
    return found


def _task_weights(config: Config, prepared: PreparedTasks) -> dict[str, Any]:
    """By the tasks' final names. Each task of a `task_field` has its own, or else its file's."""
    weights: dict[str, Any] = {}
    for source, task in config.data.tasks.items():
        names = [name for name, own in prepared.sources.items() if own == source]
        if unknown := [name for name in task.task_weights if name not in names]:
            raise ConfigError(
                f"data.tasks.{one_line(source)}.task_weights has {unknown[0]!r}, but the tasks "
                f"there are: {one_line(', '.join(names)):.200}.{did_you_mean(unknown[0], names)}"
            )
        weights |= {name: task.task_weights.get(name, task.weight) for name in names}
    return weights


def _default_prompts(prepared: PreparedTasks, count: int) -> list[Any]:
    """Prompts from all over the validation data, the tasks taking turns.

    Each is a list of ids, or a `Prompt` if it has more than those.
    """
    parts = prepared.held_out or {name: train for name, (train, _) in prepared.parts.items()}
    turns = zip(range(count), itertools.cycle(parts.values()))
    return [_default_prompt(part, number, count) for number, part in turns]


def _default_prompt(part: Part, number: int, count: int) -> Any:
    if part.questions:
        spread = min(count, len(part.questions))
        prompt = part.questions.prompt(number % spread * len(part.questions) // spread)
        return prompt if prompt.pictures or prompt.text else prompt.ids
    row = part.rows[number * len(part.rows) // count]
    scored = np.flatnonzero(row["mask"] & (row.get("segment_ids", 1) == 1))
    first, last = (scored[0], scored[-1]) if len(scored) else (0, 0)
    # A row that starts unscored starts with a prompt of its own.
    length = first + 1 if first else min(_PROMPT_TOKENS, last // 2 + 1)
    return row["inputs"][:length].tolist()
