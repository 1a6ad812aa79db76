"""The steps that `train` would run, compiled from bare shapes to learn what memory they need."""

import functools
import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxtrain.config.schema import Config
from jaxtrain.core import tuning
from jaxtrain.core.compile import loop_steps
from jaxtrain.core.loss import Batch
from jaxtrain.core.placement import bare_batch, without_text
from jaxtrain.core.sharding import bare_state, use_mesh
from jaxtrain.core.state import TrainState
from jaxtrain.errors import ConfigError, one_line
from jaxtrain.recipes import assembly
from jaxtrain.recipes.recipe import Recipe
from jaxtrain.training.batch_fn import with_key
from jaxtrain.training.iterables.loader import as_validation

# Where batches differ in shape, the largest of this many stands for them all.
_COMPARED_BATCHES = 16

# The step may be far too large. Timing its kernels would allocate their arrays, and XLA's last
# resort of computing things twice would take long, and warn.
_ONLY_TO_MEASURE = {"xla_gpu_autotune_level": 0, "xla_disable_hlo_passes": "rematerialization"}


class BareSteps:
    """A config's steps on `mesh`, for the current target. No weight is allocated.

    Args:
        options: for the compiler, beside the steps' own.
    """

    def __init__(
        self, config: Config, recipe: Recipe, mesh: Mesh, options: Mapping[str, Any] | None = None
    ) -> None:
        if recipe.step_fn:
            raise ConfigError("The memory of a recipe's own step_fn cannot be planned.")
        self.config, self.recipe, self.mesh = config, recipe, mesh
        self._options = {**(_ONLY_TO_MEASURE if tuning.on_gpu() else {}), **(options or {})}
        self._compiled: dict[str, Any] = {}

    @functools.cached_property
    def state(self) -> TrainState:
        """The state as bare shapes, each with its place on the mesh."""
        steps_per_epoch = 1
        if self.config.purpose == "train":
            steps_per_epoch = len(assembly.train_loader(self.config, self.recipe))
        config = assembly.with_schedule_lengths(self.config, steps_per_epoch)
        with use_mesh(self.mesh):
            return bare_state(lambda: assembly.initial_state(config, self.recipe), self.mesh)

    @property
    def state_bytes(self) -> int:
        """What the state takes on each device."""
        return _bytes_on_a_device(self.state)

    def compiled(self, accumulation: int, *, train: bool = True) -> Any:
        """The training step, or else the evaluation step, as JAX's `Compiled`."""
        dtype = assembly.compute_dtype(self.config)
        training, evaluation = loop_steps(self.recipe.loss_fn, self.mesh, accumulation, dtype)
        lowered = (training if train else evaluation).trace(self.state, self._batch(train)).lower()
        if (text := lowered.as_text()) not in self._compiled:
            self._compiled[text] = lowered.compile(self._options)
        return self._compiled[text]

    def peak_bytes(self, accumulation: int, *, train: bool = True) -> int:
        """The most that a device holds during that step: the state, the batch and all scratch."""
        memory = self.compiled(accumulation, train=train).memory_analysis()
        new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
        held = self.state_bytes + _bytes_on_a_device(self._batch(train))
        return held + memory.temp_size_in_bytes + new_outputs

    def _batch(self, train: bool) -> Batch:
        return self._training_batch if train else self._evaluation_batch

    @functools.cached_property
    def _training_batch(self) -> Batch:
        loader = assembly.train_loader(self.config, self.recipe)
        return self._bare(map(loader.batch, itertools.count()))

    @functools.cached_property
    def _evaluation_batch(self) -> Batch:
        loaders = as_validation(assembly.val_loader(self.config, self.recipe))
        return self._bare(next(iter(loaders.values())).sweep())

    def _bare(self, batches: Iterable[Batch]) -> Batch:
        recipe = self.recipe
        may_differ = recipe.loader_options.keys() & {"collate_fn", "pad_to"}
        batch = max(itertools.islice(batches, _COMPARED_BATCHES if may_differ else 1), key=_size)
        if prepare := recipe.batch_shapes_fn or recipe.batch_fn:
            try:
                batch = with_key(prepare)(self.state, batch, lambda: jax.random.key(0))
            except (TypeError, ValueError, AttributeError) as error:
                raise ConfigError(
                    "The recipe's batch_fn does not work on a state of bare shapes "
                    f"({one_line(str(error)):.200}). Give the recipe a batch_shapes_fn that does."
                ) from error
        return bare_batch(batch, self.mesh)


def _size(batch: Batch) -> int:
    return sum(map(np.size, jax.tree.leaves(without_text(batch))))


def _bytes_on_a_device(tree: Any) -> int:
    shards = ((x.sharding.shard_shape(x.shape), x.dtype) for x in jax.tree.leaves(tree))
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in shards)
