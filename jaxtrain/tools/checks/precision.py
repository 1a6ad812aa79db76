"""Whether float32 is float32, and whether bfloat16 gives the same gradients."""

from typing import Any

import jax
import numpy as np

from jaxtrain.core.sharding import one_device
from jaxtrain.recipes.recipe import Recipe
from jaxtrain.tools.checks.outcome import Outcome, relative_error, verdict
from jaxtrain.tools.checks.workload import Gradients, Sizes

# float32 comes to about 1e-7, TF32 to 3e-4, and bfloat16 to 2e-3.
_FLOAT32_LIMIT = 1e-5
# Rounding alone comes to almost 1%. An embedding's rows summed in 16 bits come to over 10%.
_BFLOAT16_LIMIT = 0.02
_WIDTH = 256


def check_float32(sizes: Sizes) -> Outcome:
    """A step's products under `precision: float32`, forward and backward, against float64."""
    x, matrix = np.random.default_rng(0).standard_normal((2, _WIDTH, _WIDTH), np.float32)

    def loss_fn(model: Any, batch: Any, key: jax.Array) -> jax.Array:
        return ((batch["x"] @ model["matrix"]) ** 2).sum(1) / 2

    recipe = Recipe(lambda key: {"matrix": matrix}, loss_fn, tasks={})
    found = Gradients(recipe, "float32", one_device())({"x": x})["matrix"]
    error = relative_error(found, x.T @ (x.astype(np.float64) @ matrix) / len(x))
    summary = f"products are within {error:.1e} of float64's (limit {_FLOAT32_LIMIT:.0e})"
    return verdict(error <= _FLOAT32_LIMIT, summary, error=error)


def check_bfloat16(sizes: Sizes) -> Outcome:
    """Each parameter's gradient, on enough tokens that a sum in 16 bits would show."""
    workload = sizes.small
    batch, recipe = workload.text(4 * workload.rows), workload.recipe(0)
    exact, rounded = (Gradients(recipe, p, one_device())(batch) for p in ("float32", "bfloat16"))
    errors = {name: relative_error(rounded[name], exact[name]) for name in exact}
    worst = max(errors, key=errors.__getitem__)
    summary = (
        f"gradients are within {errors[worst]:.2%} of float32's, at worst for {worst} "
        f"(limit {_BFLOAT16_LIMIT:.0%})"
    )
    return verdict(errors[worst] <= _BFLOAT16_LIMIT, summary, error=errors[worst], parameter=worst)
