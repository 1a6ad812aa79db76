"""A callback with saved state: stochastic weight averaging that survives a restart.

python examples/stateful_callback.py
"""

import jax
import numpy as np
import optax

import jaxtrain


class AverageWeights(jaxtrain.Callback):
    """Keeps the mean of the weights at the end of each epoch."""

    def __init__(self):
        self.count, self.mean = 0, None

    def on_train_epoch_end(self, trainer):
        params = jax.tree.map(np.array, trainer.state.params)  # Copied: the next step frees them.
        self.count += 1
        mean = params if self.mean is None else self.mean
        self.mean = jax.tree.map(lambda old, new: old + (new - old) / self.count, mean, params)
        trainer.log({"averaged_epochs": self.count})

    def on_save_checkpoint(self, trainer):
        return {"count": self.count, "mean": self.mean}

    def on_load_checkpoint(self, trainer, state):
        self.count, self.mean = state["count"], state["mean"]


def loss_fn(model, batch, key):
    return (model["centre"] - batch["x"]) ** 2


def main(epochs, run_dir="runs/average"):
    """Trains to `epochs` in all, from any checkpoint in `run_dir`. Gives the state and the mean."""
    rows = [{"x": x} for x in np.random.default_rng(0).normal(3, 1, 32).astype("float32")]
    state = jaxtrain.TrainState.create({"centre": np.float32(0)}, optax.sgd(0.4))
    average = AverageWeights()
    trainer = jaxtrain.Trainer(
        state, loss_fn, jaxtrain.TaskLoader(rows, batch_size=4), None, [average], run_dir
    )
    return trainer.fit(epochs=epochs), average.mean


if __name__ == "__main__":
    main(epochs=5)
    state, mean = main(epochs=10)  # A new trainer and a new callback, as after a restart.
    print(f"last {state.params['centre']:.3f}, mean of 10 epochs {mean['centre']:.3f}")
