"""Several seeds at once. A state is a pytree and `train_step` is pure, so `vmap` takes both.

python examples/vmap_seeds.py
"""

import functools

import jax
import numpy as np
import optax
from flax import nnx

import jaxtrain

X = np.linspace(-2, 2, 64, dtype="float32")[:, None]
BATCH = {"x": X, "y": np.sin(2 * X)}


def loss_fn(model, batch, key):
    return ((model(batch["x"]) - batch["y"]) ** 2).mean(-1)


def create(seed):
    """The seed decides the weights, and through the state the dropout masks."""
    rngs = nnx.Rngs(jax.random.key(seed))
    model = nnx.Sequential(
        nnx.Linear(1, 32, rngs=rngs),
        nnx.tanh,
        nnx.Dropout(0.02, rngs=rngs),
        nnx.Linear(32, 1, rngs=rngs),
    )
    return jaxtrain.TrainState.create(model, optax.adam(2e-2), seed=seed)


def main(seeds=4, steps=300):
    """Gives the losses, `[steps, seeds]`."""
    states = jax.jit(jax.vmap(create))(np.arange(seeds))  # Each array gains an axis of seeds.
    one_step = functools.partial(jaxtrain.train_step, loss_fn=loss_fn)
    step = jax.jit(jax.vmap(one_step, in_axes=(0, None)))  # All of them get the same batch.
    losses = []
    for _ in range(steps):
        states, metrics = step(states, BATCH)
        losses.append(metrics["loss"])
    return np.array(losses)


if __name__ == "__main__":
    last = main()[-1]
    print(f"loss {last.mean():.4f} +- {last.std():.4f} over {len(last)} seeds")
