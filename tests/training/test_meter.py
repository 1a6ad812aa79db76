"""Metrics cross to the host as one array a step, and are summed many steps at a time."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax._src.array import ArrayImpl

import jaxtrain
from jaxtrain.core.loss import RowSums
from jaxtrain.training.tally import Tally
from tests.training import toy


def loss_of_the_data(model, batch, key):
    total = batch["y"] ** 2 + 0 * model["w"].sum()
    return jaxtrain.Loss(total, 1 + abs(batch["y"]), {"y": batch["y"]})


@pytest.mark.parametrize("packed", [True, False], ids=["own step", "make_train_step"])
def test_a_long_window_with_a_skipped_step_matches_numpy(packed):
    tasks = {"a": toy.rows(500), "b": toy.rows(500, seed=2)}
    tasks["b"][141]["y"] = np.float32("nan")
    loader, history = jaxtrain.TaskLoader(tasks, 4, shuffle=False), toy.History()
    options = {"val_loader": None, "mesh": jaxtrain.make_mesh(data=2), "log_every": 0}
    trainer = toy.trainer([history], train=loader, loss=loss_of_the_data, **options)
    if not packed:
        trainer.train_step = jaxtrain.make_train_step(loss_of_the_data, per_row=True)
    trainer.fit(steps=150)

    kept = [batch for batch in map(loader.batch, range(150)) if np.isfinite(batch["y"]).all()]
    y, task = (np.concatenate([batch[key] for batch in kept]) for key in ("y", "task_id"))
    assert (len(kept), history["train/skipped"]) == (149, {150: 1})
    assert history["train/examples/a"] == history["train/examples/b"] == {150: 300}
    for suffix, own in {"": y, "/a": y[task == 0], "/b": y[task == 1]}.items():
        weight = (1 + abs(own)).sum()
        assert history[f"train/loss{suffix}"][150] == pytest.approx((own**2).sum() / weight, 1e-5)
        assert history[f"train/y{suffix}"][150] == pytest.approx(own.sum() / weight, abs=1e-6)


def test_steps_that_were_read_before_a_second_ctrl_c_are_not_lost():
    def interrupt(trainer, batch):
        raise KeyboardInterrupt

    history, hook = toy.History(), jaxtrain.on("on_train_batch_begin", once=6)(interrupt)
    trainer = toy.trainer([history, hook], train=jaxtrain.TaskLoader(toy.rows(80), 4))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(steps=10)
    assert trainer.progress.window.weight == 4 * 4


def test_the_loop_fetches_one_array_a_step(monkeypatch):
    fetched, fetch = [], ArrayImpl._value.fget
    spy = property(lambda array: fetched.append(array) or fetch(array))
    watch = jaxtrain.on("on_train_begin")(lambda _: monkeypatch.setattr(ArrayImpl, "_value", spy))
    toy.trainer([watch], val_loader=None, mesh=jaxtrain.make_mesh(data=2)).fit(steps=7)
    assert len(fetched) == 7


@given(st.integers(0, 1000), st.integers(1, 19))
def test_the_grouping_of_batches_never_changes_a_bit(seed, cut):
    rng = np.random.default_rng(seed)
    totals, weights = np.exp(20 * rng.normal(size=(2, 20, 12)))
    tasks = rng.integers(-1, 3, (20, 12))

    def tally(parts):
        made = Tally()
        for part in parts:
            made.add(RowSums({"loss": (totals[part], weights[part])}, tasks[part]), "abc")
        return made.sums

    assert tally([slice(cut), slice(cut, None)]) == tally(range(20))
