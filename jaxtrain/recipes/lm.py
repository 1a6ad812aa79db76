"""The `lm` recipe: a causal transformer that learns to predict the next token."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax

from jaxtrain.config.schema import Config
from jaxtrain.core.loss import Loss
from jaxtrain.data.text.tasks import (
    PreparedTasks,
    TaskInfo,
    TaskSpec,
    make_tokenizer,
    prepare_tasks,
    whole_task,
)
from jaxtrain.data.text.token_rows import TokenRows
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError, did_you_mean
from jaxtrain.models.lm.loss import language_model_loss
from jaxtrain.models.lm.transformer import Transformer, TransformerConfig
from jaxtrain.models.lora import ADAPTERS, add_lora
from jaxtrain.recipes import builtin_data, lm_text
from jaxtrain.recipes.exact_match import exact_match_callbacks
from jaxtrain.recipes.pretrained import folder_of, tokenizer_in
from jaxtrain.recipes.recipe import Recipe
from jaxtrain.training.run_folder import is_run, saved_steps


@dataclasses.dataclass(frozen=True, kw_only=True)
class LanguageRecipe(Recipe):
    """A recipe that also knows its tokenizer, and the facts of each task."""

    tokenizer: Tokenizer | None
    info: dict[str, TaskInfo]


def language_model(config: Config) -> LanguageRecipe:
    """Prepares the tasks' tokens, and sizes the model to them."""
    specs = task_specs(config)
    tokenizer = _choose_tokenizer(config, specs)
    data = config.data
    prepared = prepare_tasks(
        specs, tokenizer, seq_len=data.seq_len, val_fraction=data.val_fraction, seed=config.seed
    )
    _require_one_batch(config, prepared)
    config = _work_out_sizes(config, prepared)
    model_shape(config)  # Sizes that do not fit each other are refused now.
    prompt_format = config.samples.format or lm_text.trained_format(prepared)
    config = config.changed(samples={"format": prompt_format})
    fingerprints = {"tokenizer": tokenizer.fingerprint if tokenizer else None}
    for name, info in prepared.info.items():
        fingerprints[f"data.tasks.{name}.path"] = info.fingerprint
        fingerprints[f"data.tasks.{name}.val_path"] = info.val_fingerprint
    has_samples = tokenizer is not None and config.samples.every
    return LanguageRecipe(
        functools.partial(build_model, config),
        _loss,
        {name: _strided(rows, data.stride) for name, rows in prepared.train.items()},
        prepared.val or None,
        lm_text.sampler(tokenizer, config.samples) if tokenizer else None,
        prompts=lm_text.default_prompts(prepared, config.samples.count) if has_samples else None,
        trainable=ADAPTERS if config.model.lora else None,
        perplexity=True,
        callbacks=exact_match_callbacks(prepared.val, tokenizer, config.train.exact_match),
        loader_options={"weights": _weights(config, prepared)},
        row_tokens=prepared.seq_len,
        config=config,
        files=tokenizer.files() if tokenizer else {},
        fingerprints=fingerprints,
        summary=[_summary(name, info) for name, info in prepared.info.items()],
        tokenizer=tokenizer,
        info=prepared.info,
    )


def evaluation_recipe(config: Config) -> Recipe:
    """A stored run's model, with the whole of each task as its validation data."""
    shape, tokenizer = model_shape(config), tokenizer_in(config.run_dir)
    seq_len = config.data.seq_len or shape.max_len
    tasks = {
        spec.name: whole_task(spec, tokenizer, seq_len=seq_len, vocab_size=shape.vocab_size)
        for spec in task_specs(config)
    }
    init_model = functools.partial(build_model, config)
    callbacks = exact_match_callbacks(tasks, tokenizer, config.train.exact_match)
    return Recipe(init_model, _loss, tasks, tasks, perplexity=True, callbacks=callbacks)


def task_specs(config: Config) -> list[TaskSpec]:
    """The config's tasks, as the data readers take them."""
    specs = []
    for name, task in config.data.tasks.items():
        keys = task.model_dump(
            exclude={"weight", "task_weights", "layout", "latent_scale", "unconditional"}
        )
        keys |= {key: builtin_data.locate(keys[key]) for key in ("path", "val_path")}
        specs.append(TaskSpec(name, pack=config.data.pack, **keys))
    return specs


def model_shape(config: Config) -> TransformerConfig:
    """The transformer of a config whose sizes have been worked out."""
    names = {field.name for field in dataclasses.fields(TransformerConfig)}
    return TransformerConfig(**config.model.model_dump(include=names))


def build_model(config: Config, key: jax.Array) -> Transformer:
    """A new model, with its adapters, for a config whose sizes have been worked out."""
    model, lora = Transformer(model_shape(config), key), config.model.lora
    return add_lora(model, jax.random.fold_in(key, 2**31), **lora.model_dump()) if lora else model


def _loss(model: Transformer, batch: Any, key: jax.Array | None, train: bool = True) -> Loss:
    # Accuracy takes another pass over the logits, which training is spared.
    return language_model_loss(model, batch, key, accuracy=not train)


def _weights(config: Config, prepared: PreparedTasks) -> dict[str, Any]:
    """By the tasks' final names. Each task of a `task_field` has its own, or else its file's."""
    weights: dict[str, Any] = {}
    for source, task in config.data.tasks.items():
        names = [name for name, info in prepared.info.items() if info.source == source]
        if unknown := [name for name in task.task_weights if name not in names]:
            raise ConfigError(
                f"data.tasks.{source}.task_weights has {unknown[0]!r}, but the tasks there are: "
                f"{', '.join(names):.200}.{did_you_mean(unknown[0], names)}"
            )
        weights |= {name: task.task_weights.get(name, task.weight) for name in names}
    return weights


def _require_one_batch(config: Config, prepared: PreparedTasks) -> None:
    """The loader would refuse too, but cannot say why so many records are so few rows."""
    data, rows = config.data, sum(map(len, prepared.train.values()))
    records = sum(info.records.records for info in prepared.info.values() if info.records)
    if data.pack and data.drop_last and rows < data.batch_size and records > rows:
        raise ConfigError(
            f"The {records} training records pack into {rows} row(s), fewer than one batch of "
            f"{data.batch_size}. Set data.pack=false, or lower data.seq_len or data.batch_size."
        )


def _summary(name: str, info: TaskInfo) -> str:
    line = f"{name}: {info.train_tokens:,} training and {info.val_tokens:,} validation tokens"
    if counts := info.records:
        line += f"; {counts.records:,} training records in rows that are {counts.fill:.0%} full"
    return line


def _choose_tokenizer(config: Config, specs: list[TaskSpec]) -> Tokenizer | None:
    own = tokenizer_in(config.run_dir) if saved_steps(Path(config.run_dir)) else None
    path = config.tokenizer.path
    # A run keeps its own copy, so the named file need not outlive the first start.
    named = Tokenizer.from_file(path) if path and (own is None or Path(path).exists()) else None
    source = None if own else config.model.pretrained
    if source and (theirs := tokenizer_in(folder_of(source, weights=False))):
        if named and named.to_json() != theirs.to_json():
            raise ConfigError(
                f"tokenizer.path is not the tokenizer that {config.model.pretrained} was trained "
                "with. Leave it out: model.pretrained brings its own."
            )
        return theirs
    if source and not named and not is_run(Path(source)):
        raise ConfigError(f"model.pretrained ({source}) has no tokenizer.json. Set tokenizer.path.")
    if own and named and own.to_json() == named.to_json():
        return own
    return (
        named
        or own
        or make_tokenizer(
            specs,
            kind=config.tokenizer.kind,
            vocab_size=config.tokenizer.vocab_size,
            val_fraction=config.data.val_fraction,
            seed=config.seed,
        )
    )


def _strided(rows: Any, stride: int | None) -> Any:
    """Overlapping training windows, for a task that is one running sequence."""
    if stride is None or not isinstance(rows, TokenRows) or rows.spans:
        return rows
    if stride > rows.seq_len:
        raise ConfigError(
            f"data.stride is {stride}, which would skip text. Use {rows.seq_len} or less."
        )
    return dataclasses.replace(rows, stride=stride)


def _work_out_sizes(config: Config, prepared: PreparedTasks) -> Config:
    model = config.model
    for key, least, what in (
        ("vocab_size", prepared.vocab_size, "the data's vocabulary has"),
        ("max_len", prepared.seq_len, "a row (data.seq_len) has"),
    ):
        if (given := getattr(model, key)) is not None and given < least:
            raise ConfigError(f"model.{key} is {given}, but {what} {least} tokens. Raise it.")
    # A gated layer has three matrices, not two, so a narrower one holds as many weights.
    d_ff = (3 if model.activation == "swiglu" else 4) * model.d_model
    sizes = {"vocab_size": prepared.vocab_size, "max_len": prepared.seq_len, "d_ff": d_ff}
    return config.changed(
        data={"seq_len": prepared.seq_len},
        model={key: getattr(model, key) or size for key, size in sizes.items()},
    )
