"""The `lm` recipe: from a config to a transformer, its loss and its rows of tokens."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any

import jax

from jaxtrain.config.marks import Topic
from jaxtrain.config.schema import Config
from jaxtrain.core.loss import Loss
from jaxtrain.data.text.spec import TaskSpec
from jaxtrain.data.text.tasks import PreparedTasks, make_tokenizer, prepare_tasks, whole_task
from jaxtrain.data.text.token_rows import TokenRows
from jaxtrain.data.tokenizer.new_tokens import new_ids
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import ConfigError, did_you_mean, one_line
from jaxtrain.models.lm.loss import language_model_loss
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.recipes import builtin_data
from jaxtrain.recipes.lm import report, samples
from jaxtrain.recipes.lm.chat import ChatSampler
from jaxtrain.recipes.lm.exact_match import exact_match_callbacks
from jaxtrain.recipes.lm.export import export_adapter, export_model
from jaxtrain.recipes.lm.pretrained import source_files, with_pretrained
from jaxtrain.recipes.lm.settings import configure
from jaxtrain.recipes.recipe import Recipe
from jaxtrain.recipes.same_data import check_unrecorded_tokenizer
from jaxtrain.recipes.sizes import mlp_width
from jaxtrain.recipes.tokenizer_files import tokenizer_in
from jaxtrain.recipes.tokenizers import choose_tokenizer

logger = logging.getLogger(__name__)


def lm_recipe(config: Config) -> Recipe:
    """The built-in language model, as `recipe: lm` makes it.

    Its batches have `inputs`, `targets` and `mask`, each `[rows, length]`, and `segment_ids` and
    `positions` if rows are packed. When `config.purpose` is `load`, it has no tasks.

    Example:
        >>> def make(config):  # recipe: mine:make
        ...     return dataclasses.replace(jaxtrain.lm_recipe(config), loss_fn=my_loss)
    """
    config = configure(config)
    check_unrecorded_tokenizer(config)
    if config.purpose == "train":
        return _for_training(config)
    tokenizer = tokenizer_in(config.run_dir)
    recipe = without_data(config, tokenizer)
    if config.purpose == "load":
        return recipe
    shape = model_shape(config)
    seq_len = config.data.seq_len or shape.max_len
    tasks = {
        spec.name: whole_task(spec, tokenizer, seq_len=seq_len, vocab_size=shape.vocab_size)
        for spec in task_specs(config)
    }
    callbacks = exact_match_callbacks(tasks, tokenizer, config.train.exact_match)
    return dataclasses.replace(recipe, tasks=tasks, val_tasks=tasks, callbacks=callbacks)


def without_data(config: Config, tokenizer: Tokenizer | None) -> Recipe:
    """The recipe without tasks, for a config whose sizes are all set."""
    return Recipe(
        functools.partial(new_model, model_shape(config), new_ids(tokenizer, config.tokenizer.add)),
        _loss,
        tasks={},
        sample_fn=ChatSampler(config, tokenizer),
        perplexity=True,
        row_tokens=config.data.seq_len,
        config=config,
        files=source_files(config) | (tokenizer.files() if tokenizer else {}),
        reads=(Topic.LANGUAGE, Topic.TOKENIZER),
        pretrained_fn=with_pretrained,
        export_fn=functools.partial(export_model, config, tokenizer),
        export_adapter_fn=functools.partial(export_adapter, config, tokenizer),
    )


def _for_training(config: Config) -> Recipe:
    """Prepares the tasks' tokens, and sizes the model to them."""
    data, specs = config.data, task_specs(config)
    split: dict[str, Any] = {"val_fraction": data.val_fraction, "seed": config.seed}
    kind, vocab_size = config.tokenizer.kind, config.tokenizer.vocab_size
    tokenizer = choose_tokenizer(
        config, lambda: make_tokenizer(specs, kind=kind, vocab_size=vocab_size, **split)
    )
    prepared = prepare_tasks(specs, tokenizer, seq_len=data.seq_len, **split)
    _require_one_batch(config, prepared)
    if any(info.records and "rejected" in info.records.unused for info in prepared.info.values()):
        logger.warning("Only the chosen answers are learned. To learn from pairs, set recipe=dpo.")
    format = samples.trained_format(prepared)
    sized = with_data_sizes(config, prepared.vocab_size, prepared.seq_len, format)
    recipe = without_data(sized, tokenizer)

    hashes = {name: (one.fingerprint, one.val_fingerprint) for name, one in prepared.info.items()}
    tasks = {name: _strided(rows, data.stride) for name, rows in prepared.train.items()}
    sources = {name: info.source for name, info in prepared.info.items()}
    has_samples = tokenizer is not None and config.samples.every
    return dataclasses.replace(
        recipe,
        tasks=tasks,
        val_tasks=prepared.val or None,
        sample_fn=recipe.sample_fn if tokenizer else None,
        prompts=samples.default_prompts(prepared, config.samples.count) if has_samples else None,
        callbacks=exact_match_callbacks(prepared.val, tokenizer, config.train.exact_match),
        loader_options={"weights": task_weights(config, sources)},
        fingerprints=fingerprints(tokenizer, hashes),
        summary=[report.summary(name, info) for name, info in prepared.info.items()],
        inspect_fn=functools.partial(report.inspect_tasks, tasks, prepared.info, tokenizer),
    )


def fingerprints(
    tokenizer: Tokenizer | None, tasks: Mapping[str, tuple[str, str | None]]
) -> dict[str, str | None]:
    """A recipe's `fingerprints`, from the hashes of each task's training and validation parts."""
    found = {"tokenizer": tokenizer.fingerprint if tokenizer else None}
    for name, (train, val) in tasks.items():
        found |= {f"data.tasks.{name}.path": train, f"data.tasks.{name}.val_path": val}
    return found


def task_specs(config: Config) -> list[TaskSpec]:
    """The config's tasks, as the data readers take them."""
    specs = []
    for name, task in config.data.tasks.items():
        keys = task.model_dump(include={field.name for field in dataclasses.fields(TaskSpec)})
        keys |= {key: builtin_data.locate(keys[key]) for key in ("path", "val_path")}
        specs.append(TaskSpec(name, pack=config.data.pack, **keys))
    return specs


def new_model(shape: TransformerConfig, new_tokens: tuple[int, ...], key: jax.Array) -> Transformer:
    """A transformer that knows which of its tokens `tokenizer.add` names."""
    model = Transformer(shape, key)
    if new_tokens:
        model.new_tokens = new_tokens
    return model


def model_shape(config: Config) -> TransformerConfig:
    """The transformer of a config whose sizes have been worked out."""
    names = {field.name for field in dataclasses.fields(TransformerConfig)}
    return TransformerConfig(**config.model.model_dump(include=names))


def _loss(model: Transformer, batch: Any, key: jax.Array | None, train: bool = True) -> Loss:
    # Accuracy takes another pass over the logits, which training is spared.
    return language_model_loss(model, batch, key, accuracy=not train)


def task_weights(config: Config, sources: Mapping[str, str]) -> dict[str, Any]:
    """By the tasks' final names, which `sources` maps to their names in the config.

    Each task of a `task_field` has its own weight, or else its file's.
    """
    weights: dict[str, Any] = {}
    for source, task in config.data.tasks.items():
        names = [name for name in sources if sources[name] == source]
        if unknown := [name for name in task.task_weights if name not in names]:
            raise ConfigError(
                f"data.tasks.{one_line(source)}.task_weights has {unknown[0]!r}, but the tasks "
                f"there are: {one_line(', '.join(names)):.200}.{did_you_mean(unknown[0], names)}"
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


def _strided(rows: Any, stride: int | None) -> Any:
    """Overlapping training windows, for a task that is one running sequence."""
    if stride is None or not isinstance(rows, TokenRows) or rows.spans:
        return rows
    if stride > rows.seq_len:
        raise ConfigError(
            f"data.stride is {stride}, which would skip text. Use {rows.seq_len} or less."
        )
    return dataclasses.replace(rows, stride=stride)


def with_data_sizes(config: Config, vocab_size: int, seq_len: int, format: str) -> Config:
    """`config` with the values that the data decides."""
    if config.tokenizer.add and config.model.pretrained:  # Its tables grow to hold them.
        config = config.changed(model={"vocab_size": max(config.model.vocab_size or 0, vocab_size)})
    model = config.model
    for key, least, what in (
        ("vocab_size", vocab_size, "the data's vocabulary has"),
        ("max_len", seq_len, "a row (data.seq_len) has"),
    ):
        if (given := getattr(model, key)) is not None and given < least:
            raise ConfigError(f"model.{key} is {given}, but {what} {least} tokens. Raise it.")
    return config.changed(
        data={"seq_len": seq_len},
        model={
            "vocab_size": model.vocab_size or vocab_size,
            "max_len": model.max_len or seq_len,
            "d_ff": mlp_width(config),
        },
        samples={"format": config.samples.format or format},
    )
