"""A linear regression small enough that a trainer for it compiles in a moment."""

import json

import jax
import jax.numpy as jnp
import numpy as np

import jaxtrain

TRUE_WEIGHTS = np.array([1.0, -2.0, 0.5], np.float32)


def rows(count, seed=0):
    xs = np.random.default_rng(seed).normal(size=(count, 3)).astype(np.float32)
    return [{"x": x, "y": x @ TRUE_WEIGHTS} for x in xs]


def loss_fn(model, batch, key):
    return (batch["x"] @ model["w"] - batch["y"]) ** 2


def state(name="sgd", lr=0.05, ema_decay=None, **options):
    tx = jaxtrain.optimizer(name, lr, **{"weight_decay": 0, "clip_norm": None, **options})
    return jaxtrain.TrainState.create({"w": jnp.zeros(3)}, tx, ema_decay=ema_decay)


def trainer(callbacks=(), run_dir=None, *, start=None, loss=loss_fn, train=None, **options):
    """12 rows in batches of 4: three steps an epoch. On one device unless `mesh` is given."""
    options.setdefault("mesh", jaxtrain.make_mesh(data=1))
    options.setdefault("val_loader", jaxtrain.TaskLoader(rows(6, seed=1), 4))
    loader = jaxtrain.TaskLoader(rows(12), 4) if train is None else train
    return jaxtrain.Trainer(
        start or state(), loss, loader, callbacks=callbacks, run_dir=run_dir, **options
    )


def weights(train_state):
    return np.array(jax.device_get(train_state.params["w"]))


def logged(run_dir, key):
    """`{step: value}` of one key in a run's metrics.jsonl."""
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line[key] for line in lines if key in line}


class History(jaxtrain.Logger):
    """`history[key]` is `{step: value}`."""

    def __init__(self):
        self.values = {}

    def log(self, trainer, values):
        for key, value in values.items():
            self.values.setdefault(key, {})[trainer.step] = value

    def __getitem__(self, key):
        return self.values[key]


class Scripted(jaxtrain.Callback):
    """Logs `score` after each step, from a list."""

    logs = ("error",)

    def __init__(self, *scores):
        self.scores = scores

    def on_train_batch_end(self, trainer, metrics):
        trainer.log({"error": self.scores[trainer.step - 1]})
