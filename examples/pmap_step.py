"""The same `train_step` under `pmap`. Try it with JAX_NUM_CPU_DEVICES=4."""

import functools

import jax
import numpy as np
import optax
from flax import jax_utils, nnx

import jaxtrain


def loss_fn(model, batch, key):
    return ((model(batch["x"]) - batch["y"]) ** 2).mean(-1)


def main():
    model = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
    state = jax_utils.replicate(jaxtrain.TrainState.create(model, optax.sgd(0.1)))
    step = jax.pmap(
        functools.partial(jaxtrain.train_step, loss_fn=loss_fn, axis_name="rows"), axis_name="rows"
    )
    random = np.random.default_rng(0)
    for _ in range(50):
        x = random.normal(size=(jax.local_device_count(), 16, 4)).astype(np.float32)
        state, metrics = step(state, {"x": x, "y": x.sum(-1, keepdims=True)})
        loss = float(metrics["loss"][0])  # With many steps queued, XLA's CPU devices can deadlock.
    print(f"loss {loss:.2e} on {jax.local_device_count()} device(s)")
    return jax_utils.unreplicate(state).model


if __name__ == "__main__":
    main()
