"""A Linen model with BatchNorm and dropout, in a loop of your own.

python examples/linen_loop.py
"""

import flax.linen as nn
import jax
import numpy as np
import optax

import jaxtrain


class Regressor(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x)
        x = nn.Dropout(0.05, deterministic=not train)(nn.relu(nn.Dense(64)(x)))
        return nn.Dense(1)(x)[:, 0]


def loss_fn(variables, batch, key, train):
    """A loss with a parameter named `train` is told the mode."""
    predictions, changed = Regressor().apply(
        variables, batch["x"], train, rngs={"dropout": key}, mutable=["batch_stats"]
    )
    variables.update(changed)  # The step keeps the statistics that it finds here afterwards.
    return (predictions - batch["y"]) ** 2


def main(steps=300):
    """Learns the distance from 10, and gives the model's variables."""
    x = np.random.default_rng(0).normal(10, 1, (1024, 1)).astype("float32")
    loader = jaxtrain.TaskLoader([{"x": row, "y": abs(row[0] - 10)} for row in x], batch_size=128)
    variables = Regressor().init(jax.random.key(0), x[:1], train=False)
    state = jaxtrain.TrainState.create(variables, optax.adam(3e-3))
    step = jaxtrain.make_train_step(loss_fn)
    for number in range(steps):
        state, metrics = step(state, loader.batch(number))
        if number % 100 == 0:  # Reading a value waits for the device, so do it seldom.
            print(f"step {number}  loss {metrics['loss']:.4f}")
    return state.model


if __name__ == "__main__":
    print(Regressor().apply(main(), np.array([[9.0], [10.0], [12.0]]), train=False))
