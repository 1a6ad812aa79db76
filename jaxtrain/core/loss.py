"""Losses and metrics as sums with weights, so that they are divided exactly once."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Loss:
    """What a `loss_fn` returns when its rows differ in weight, or when it has metrics.

    Attributes:
        total: `[rows]`, each row's summed loss.
        weight: `[rows]`, each row's weight, such as its number of target tokens.
        metrics: for each name, `[rows]` sums over `weight`, or a `(total, weight)` of its own.
        fused_total: a scalar to differentiate in place of `sum(total)`.
    """

    total: jax.Array
    weight: jax.Array
    metrics: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    fused_total: jax.Array | None = None
