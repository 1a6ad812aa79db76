"""The language model and the made-up text that the checks train on, and their sizes."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxtrain.config.sources import resolve
from jaxtrain.core import target, tuning
from jaxtrain.core.compile import create_sharded, make_train_step
from jaxtrain.core.model_def import named_leaves
from jaxtrain.models.attention.kernels import Shape
from jaxtrain.models.lm.loss import language_model_loss
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.transformer_config import TransformerConfig
from jaxtrain.recipes import assembly
from jaxtrain.recipes.recipe import Recipe
from jaxtrain.training import processes


@dataclasses.dataclass(frozen=True)
class Workload:
    """A model, and how many rows of `shape.max_len` tokens each device takes in a step."""

    shape: TransformerConfig
    rows: int

    def recipe(self, count: int, **changes: Any) -> Recipe:
        """The model, with `changes` to its shape, on `count` rows of text."""
        shape = dataclasses.replace(self.shape, **changes)
        text = self.text(count)
        rows = [{name: column[row] for name, column in text.items()} for row in range(count)]
        return Recipe(functools.partial(Transformer, shape), language_model_loss, rows)

    def text(self, count: int) -> dict[str, np.ndarray]:
        """A batch of `count` rows. As in real text, a few tokens are most of it."""
        odds = 1 / np.arange(1, self.shape.vocab_size + 1)
        size = count, self.shape.max_len + 1
        tokens = np.random.default_rng(0).choice(len(odds), size, p=odds / odds.sum())
        inputs, targets = tokens[:, :-1].astype(np.int32), tokens[:, 1:].astype(np.int32)
        return {"inputs": inputs, "targets": targets, "mask": np.ones(inputs.shape, bool)}


@dataclasses.dataclass(frozen=True)
class Sizes:
    """How much work the checks do.

    Attributes:
        attention: the calls that the kernels are tried on.
        small: for the checks of results.
        large: for the speed, which is measured for about `seconds`.
    """

    attention: tuple[Shape, ...]
    small: Workload
    large: Workload
    seconds: float


def sizes_for_device() -> Sizes:
    """Sizes that keep this kind of device busy, and fit the smallest memory of any process."""
    if tuning.on_cpu():
        return Sizes(
            attention=(Shape(2, 256, 4, 4, 32, "bfloat16"), _packed(640, 32)),
            small=Workload(TransformerConfig(256, 256, 64, 2, 1, 128), rows=4),
            large=Workload(TransformerConfig(4096, 256, 128, 4, 4, 384), rows=4),
            seconds=3,
        )
    memory = min(processes.gather(target.current().memory or 0))
    rows = next((rows for rows in (16, 8, 4, 2) if memory >= (3 + rows) * 2**30), 1)
    return Sizes(
        attention=(Shape(2, 1024, 4, 4, 64, "bfloat16"), _packed(2048, 128)),
        small=Workload(TransformerConfig(256, 1024, 256, 4, 1, 512), rows=4),
        large=Workload(TransformerConfig(16384, 1024, 1024, 8, 6, 2816), rows),
        seconds=5,
    )


def _packed(length: int, head_dim: int) -> Shape:
    return Shape(2, length, 4, 2, head_dim, "bfloat16", packed=True)


class Gradients:
    """Maps a batch to a new model's gradients by path, as a step in `precision` finds them."""

    def __init__(self, recipe: Recipe, precision: str, mesh: Mesh) -> None:
        config = assembly.with_schedule_lengths(resolve({"train": {"precision": precision}}), 1)
        self._products = config.train.matmul_precision
        self._state = create_sharded(lambda: assembly.initial_state(config, recipe), mesh)
        self._step = make_train_step(recipe.loss_fn, compute_dtype=assembly.compute_dtype(config))

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, jax.Array]:
        with jax.default_matmul_precision(self._products):
            return named_leaves(self._step.compute_gradients(self._state, batch).grads)
