"""The batch's loss as a function of the parameters, for optimizers that call it themselves."""

from collections.abc import Callable
from typing import Any

import jax
import optax

from jaxtrain.core.model_def import Tree
from jaxtrain.errors import ConfigError

ValueFn = Callable[..., jax.Array]
"""`value_fn(params, step=None)`. Optax's line searches refuse a `step` that it does not take."""


class NeedsValueFn(ConfigError):
    """The optimizer has called `missing_value_fn`."""


def missing_value_fn(params: Tree, step: Any = None) -> jax.Array:
    """Stands in for the loss where there is no batch."""
    raise NeedsValueFn(
        "The optimizer calls the loss itself (value_fn), so the step cannot run as two halves. "
        "Use the whole train_step, and no callback with a gradient hook, such as GradientMonitor."
    )


def to_value_fn(gradients_at: Callable[[Tree], Any]) -> ValueFn:
    """The loss of `gradients_at(params)`, whose derivative is the step's own gradient."""

    @jax.custom_jvp
    def loss(params: Tree) -> jax.Array:
        return gradients_at(params).metrics["loss"]

    @loss.defjvp
    def loss_and_slope(primals: tuple[Tree], tangents: tuple[Tree]) -> tuple[jax.Array, Any]:
        grads, _, metrics = gradients_at(*primals)
        slope: Any = optax.tree.real(optax.tree.vdot(optax.tree.conj(grads), *tangents))
        return metrics["loss"], slope.astype(metrics["loss"].dtype)

    return lambda params, step=None: loss(params)
