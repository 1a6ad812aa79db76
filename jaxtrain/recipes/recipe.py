"""`Recipe`: what a config turns into. The commands use it without asking which recipe it is."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from jaxtrain.config.schema import Config
from jaxtrain.core.loss import LossFn
from jaxtrain.core.model_def import Trainable
from jaxtrain.core.state import TrainState
from jaxtrain.errors import ConfigError
from jaxtrain.training.batch_fn import BatchFn
from jaxtrain.training.callbacks.callback import Callback
from jaxtrain.training.callbacks.samples import SampleFn
from jaxtrain.training.evaluation import Metric

LOADER_KEYS = ("strategy", "temperature", "shuffle", "drop_last", "workers", "prefetch")
"""The keys of `data` that go to the `TaskLoader` of a recipe's tasks."""

Figures = dict[str, Any]
InspectFn = Callable[[Mapping[str, Figures]], Mapping[str, tuple[Figures, Mapping[str, str]]]]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A model, a loss and data. `recipe: module:function` names a function that returns one.

    Every command calls that function, and `config.purpose` tells it whether data is needed.

    Attributes:
        init_model: builds the model from a key. It runs under `jit`, to be created sharded.
            `model.lora` adds adapters to what it returns.
        loss_fn: as for `train_step`.
        tasks, val_tasks: sources of dict rows by name, as for `TaskLoader`; or loaders of whole
            batches, such as a `DataLoader`, as for `Trainer`.
        sample_fn: `sample_fn(model, prompts, key)`, for `SampleGenerator` and `generate`. If it
            has a method `generate(model, request)`, the command calls that with a `Request`.
            `chat` needs a method `chat(model, messages, key)`, which yields an answer's pieces.
            It may name the `inputs` of a `Request` that it takes, and show a `usage` of them.
        prompts: used unless `samples.prompts` is set. By default, validation rows.
        trainable: as for `TrainState.create`. Under `model.lora`, what trains beside the adapters.
        predict_fn, metrics, perplexity, batch_fn: as for `Trainer`.
        callbacks: added to those of the config.
        loader_options: more arguments of `TaskLoader`, such as `collate_fn` or `pad_to`.
        row_tokens: tokens in a row. Setting it lets CPU tuning split a batch into microbatches.
        config: the config with the values that the recipe has worked out; it is what is stored.
        files: texts to keep in the run folder, by file name.
        fingerprints: what a resume must find unchanged, such as hashes of data, by config key.
        summary: lines about the data, shown at the start.
        reads: the topics of config keys that it reads, or None for all. A key of another topic
            that is set is named in a warning.
        pretrained_fn: `pretrained_fn(state, source)` gives `state` with the weights of a run, a
            model's folder or a hub name. Weights may reach it as bare shapes; in training, those
            that it leaves get their initial values. Without it, only a run of the same model can
            be read.
        export_fn: `export_fn(model, folder, dtype)` fills an empty folder, and gives a few words
            on what opens it.
        export_adapter_fn: the same for `export --adapter`, which writes the adapters alone.
        exports_average: whether `export` takes the averaged weights unless it is told not to.
        inspect_fn: takes the figures that `inspect` has for each task. Gives for each task more
            figures, and lines of text by label.
        predictions_fn: `predictions_fn(model)` yields a dict for each validation record, which
            `eval --predictions` writes as a line of JSON.
        batch_shapes_fn: like `batch_fn`, for a state of bare shapes. Only the shapes and dtypes of
            its result count. With it, a recipe that has a `batch_fn` is fitted to memory.
        step_fn: a pure `step_fn(state, batch) -> (state, metrics)` in place of `train_step`. It is
            given the config's `accumulation` and `compute_dtype` if it has such parameters.
    """

    init_model: Callable[[jax.Array], Any]
    loss_fn: LossFn
    tasks: Any
    val_tasks: Any = None
    sample_fn: SampleFn | None = None
    _: dataclasses.KW_ONLY
    prompts: Sequence[Any] | None = None
    trainable: Trainable = None
    predict_fn: Callable[[Any, Any], Any] | None = None
    metrics: Mapping[str, Metric] | None = None
    perplexity: bool = False
    callbacks: Sequence[Callback] = ()
    loader_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    row_tokens: int | None = None
    config: Config | None = None
    files: Mapping[str, str] = dataclasses.field(default_factory=dict)
    fingerprints: Mapping[str, str | None] = dataclasses.field(default_factory=dict)
    summary: Sequence[str] = ()
    reads: Collection[str] | None = None
    pretrained_fn: Callable[[TrainState, str], TrainState] | None = None
    export_fn: Callable[[Any, Path, str], str] | None = None
    export_adapter_fn: Callable[[Any, Path, str], str] | None = None
    exports_average: bool = True
    inspect_fn: InspectFn | None = None
    batch_fn: BatchFn | None = None
    predictions_fn: Callable[[Any], Iterable[Mapping[str, Any]]] | None = None
    batch_shapes_fn: BatchFn | None = None
    step_fn: Callable[..., tuple[TrainState, Mapping[str, Any]]] | None = None


@dataclasses.dataclass(frozen=True)
class Request:
    """What `jaxtrain generate` asks of a `sample_fn` that has a `generate` method.

    The method yields samples: texts, images, or iterators over the pieces of a text, which are
    shown as they come. The sampling options are in the recipe's `config.samples`.

    Attributes:
        prompt: empty if none was given.
        count: how many samples each prompt is to get.
        embeddings: the file of `--embeddings`.
        to_files: whether the samples will be written to files, and not only printed.
        images: the files of `--image`.
    """

    prompt: str
    count: int
    key: jax.Array
    embeddings: str | None = None
    to_files: bool = False
    images: Sequence[str] = ()

    def require_files(self) -> None:
        """For samples that cannot be printed."""
        if not self.to_files:
            raise ConfigError(
                "This run's samples are not text. Pass --out DIR to write them to files."
            )


def is_loader(tasks: Any) -> bool:
    """Whether a recipe's `tasks` or `val_tasks` give whole batches, and not rows by number."""
    if isinstance(tasks, Mapping):
        return bool(tasks) and all(map(is_loader, tasks.values()))
    return isinstance(tasks, Iterable) and not hasattr(tasks, "__getitem__")


def has_validation(recipe: Recipe) -> bool:
    """Whether it has `val_tasks`. A loader may fail when it is asked for its length."""
    return is_loader(recipe.val_tasks) or bool(recipe.val_tasks)


def require(config: Config, recipe: Recipe, field: str, command: str) -> Any:
    """The recipe's `field`, or `field.method`, without which it cannot serve `command`."""
    capability: Any = recipe
    for name in field.split("."):
        capability = getattr(capability, name, None)
    if capability is None:
        raise ConfigError(
            f"The recipe {config.recipe} has no {field} to {command} with. To use the model in "
            "your own code, get it with jaxtrain.load."
        )
    return capability
