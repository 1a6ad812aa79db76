"""Tiny models and batches, and their gradients worked out by hand."""

import jax
import numpy as np
import optax
from flax import nnx

from jaxtrain import Loss, TrainState


def weights():
    rng = np.random.default_rng(0)
    return {"w": rng.normal(size=(4, 2)).astype("f4"), "b": rng.normal(size=2).astype("f4")}


def linear_state(tx=None, **options):
    return TrainState.create(weights(), tx or optax.sgd(0.1), **options)


def rows(count=8, seed=1, **fields):
    rng = np.random.default_rng(seed)
    batch = {"x": rng.normal(size=(count, 4)), "y": rng.normal(size=(count, 2))}
    batch = {name: value.astype("f4") for name, value in batch.items()}
    return batch | {name: np.asarray(value, "i4") for name, value in fields.items()}


def row_loss(model, batch, key):
    return ((batch["x"] @ model["w"] + model["b"] - batch["y"]) ** 2).mean(-1)


def scalar_loss(model, batch, key):
    return row_loss(model, batch, key).mean()


def weighted_loss(model, batch, key):
    return Loss(row_loss(model, batch, key) * batch["n"], batch["n"])


def by_hand(model, batch, weight=None):
    """The weighted mean of `row_loss`, and its gradient."""
    weight = np.ones(len(batch["x"])) if weight is None else np.asarray(weight)
    error = batch["x"] @ model["w"] + model["b"] - batch["y"]
    scaled = error * weight[:, None] / weight.sum()
    return (scaled * error).sum() / 2, {"w": batch["x"].T @ scaled, "b": scaled.sum(0)}


def after_sgd(batch, weight=None, lr=0.1, start=None):
    start = start or weights()
    return {k: start[k] - lr * g for k, g in by_hand(start, batch, weight)[1].items()}


class Net(nnx.Module):
    def __init__(self, dropout=0.0):
        rngs = nnx.Rngs(0)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.drop = nnx.Dropout(dropout, rngs=rngs)
        self.layers = nnx.List([nnx.Linear(4, 2, rngs=rngs)])

    def __call__(self, x):
        return self.layers[0](self.drop(self.norm(x)))


def net_loss(model, batch, key):
    return ((model(batch["x"]) - batch["y"]) ** 2).mean(-1)


def assert_close(actual, expected, tolerance=1e-5):
    def check(a, b):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, equal_nan=False)

    jax.tree.map(check, actual, expected)


def assert_same(actual, expected):
    assert_close(actual, expected, 0)
