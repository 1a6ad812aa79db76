"""A whole epoch in one call with `scan`, for models so small that launching a step is its cost.

python examples/scan_steps.py
"""

import functools

import jax
import numpy as np
import optax

import jaxtrain


def loss_fn(model, batch, key):
    return (batch["x"] @ model["w"] - batch["y"]) ** 2


@jax.jit
def many_steps(state, batches):
    """`batches` are `[steps, rows, ...]`, and each metric comes back as `[steps]`."""
    return jax.lax.scan(functools.partial(jaxtrain.train_step, loss_fn=loss_fn), state, batches)


def make_loader():
    x = np.random.default_rng(0).normal(size=(800, 3)).astype("float32")
    return jaxtrain.TaskLoader([{"x": row, "y": row @ [1, -2, 3]} for row in x], batch_size=16)


def main(epochs=3):
    state = jaxtrain.TrainState.create({"w": np.zeros(3, "float32")}, optax.sgd(0.02))
    loader = make_loader()
    for epoch in range(epochs):
        loader.set_epoch(epoch)
        state, metrics = many_steps(state, jax.tree.map(lambda *x: np.stack(x), *loader))
        print(f"step {state.step}  loss {metrics['loss'].mean():.6f}")
    return state


if __name__ == "__main__":
    print(main().model["w"])
