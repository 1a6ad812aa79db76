"""A diffusion recipe's batches with the noise already drawn, so that any framework can follow."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain.core.compile import make_train_step
from jaxtrain.core.loss import LossFn
from jaxtrain.models.diffusion.transformer import DiffusionTransformer
from jaxtrain.recipes.assembly import compute_dtype
from jaxtrain.training.trainer import Trainer


class _Listener:
    """Stands in for the denoiser: it notes what it is asked, and gives a fixed answer."""

    def __init__(self, unconditional: Mapping[str, jax.Array], answer: jax.Array) -> None:
        self.unconditional, self._answer = unconditional, answer
        self.asked: dict[str, jax.Array] = {}

    def __call__(self, x: jax.Array, t: jax.Array, context: Any, key: Any = None) -> jax.Array:
        self.asked = {"noisy": x, "t": t, **context}
        return self._answer


@functools.partial(jax.jit, static_argnums=0)
def with_noise(
    loss_fn: LossFn, model: DiffusionTransformer, batch: Mapping[str, Any], key: jax.Array
) -> dict[str, jax.Array]:
    """What the recipe's loss gives the denoiser (`noisy`, `t` and the text), and its `target`.

    The loss is a mean squared error, so its gradient at an answer of zero tells the target.
    """

    def listen(answer: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
        listener = _Listener(model.unconditional, answer)
        losses: Any = loss_fn(listener, batch, key)
        return losses.sum(), listener.asked

    zero = jnp.zeros((len(batch["text_mask"]), *model.shape))
    gradient, asked = jax.grad(listen, has_aux=True)(zero)
    return asked | {"target": gradient * -zero[0].size / 2}


def given_noise_loss(model: Any, batch: Any, key: jax.Array) -> jax.Array:
    """Each row's loss on a batch from `with_noise`."""
    return jnp.square(model(batch["noisy"], batch["t"], batch) - batch["target"]).mean((1, 2, 3))


def check_step(trainer: Trainer) -> Any:
    """A step for batches from `with_noise`."""
    dtype = compute_dtype(trainer.config)
    return make_train_step(given_noise_loss, mesh=trainer.mesh, compute_dtype=dtype)
