"""A callback from each of three other trainers' vocabularies, ported as the docs say."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtrain
from tests.training import toy


class ClipByValue(jaxtrain.Callback):
    """fastNLP style: it read the loss in `on_before_backward(trainer, outputs)`, and clamped
    each `p.grad` in `on_before_optimizers_step(trainer, optimizers)`."""

    def __init__(self, limit):
        self.limit, self.losses = limit, []

    def on_after_backward(self, trainer):
        self.losses.append(float(trainer.metrics["loss"]))

    def on_before_optimizers_step(self, trainer):
        trainer.grads = jax.tree.map(lambda g: jnp.clip(g, -self.limit, self.limit), trainer.grads)


def test_a_fastnlp_callback():
    clip = ClipByValue(0.01)
    trainer = toy.trainer([clip])
    np.testing.assert_allclose(abs(toy.weights(trainer.fit(steps=1))), 0.05 * 0.01, rtol=1e-5)
    assert clip.losses == [pytest.approx((trainer.loader.batch(0)["y"] ** 2).mean())]


class ExportWhenBetter(jaxtrain.Callback):
    """CoLLiE style: it counted in `on_train_batch_end(trainer, loss)`, and called
    `trainer.save_model` in `on_evaluate_end(trainer, results)`."""

    def __init__(self, folder):
        self.folder, self.memory = folder, {"best": float("inf"), "batches": 0}

    def on_train_batch_end(self, trainer, metrics):
        self.memory["batches"] += 1

    def on_evaluate_end(self, trainer, results):
        if results["val/loss"] < self.memory["best"]:
            self.memory["best"] = results["val/loss"]
            trainer.save_model(self.folder)

    def on_save_checkpoint(self, trainer):
        return self.memory

    def on_load_checkpoint(self, trainer, state):
        self.memory = state


def test_a_collie_callback(tmp_path):
    for steps in (3, 6):
        export = ExportWhenBetter(tmp_path / "best")
        state = toy.trainer([export], tmp_path / "run").fit(steps=steps)
    assert export.memory == {"best": toy.logged(tmp_path / "run", "val/loss")[6], "batches": 6}
    exported = jaxtrain.load(tmp_path / "best", model={"w": jnp.zeros(3)})
    assert exported["w"].tolist() == toy.weights(state).tolist()


class StopAtTarget(jaxtrain.Callback):
    """Home-made style: `on_epoch_end(epoch, train_loss, val_loss)` set `trainer.should_stop`."""

    def __init__(self, target):
        self.target, self.table = target, []

    def on_evaluate_end(self, trainer, results):
        self.table.append((trainer.epoch, trainer.epoch_metrics["train/loss"], results["val/loss"]))
        if results["val/loss"] < self.target:
            trainer.stop("the target is reached")


def test_a_home_made_callback():
    stop, history = StopAtTarget(0.2), toy.History()
    toy.trainer([stop, history]).fit(epochs=50)
    epochs, train_losses, val_losses = zip(*stop.table, strict=True)
    assert epochs == tuple(range(len(epochs)))
    assert list(train_losses) == list(history["train/epoch_loss"].values())
    assert val_losses[-1] < 0.2 <= min(val_losses[:-1])
