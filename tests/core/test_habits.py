"""What people bring from PyTorch: metrics beside the loss, teachers, groups and L-BFGS."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxtrain
from tests.core import toys
from tests.core.toys import assert_close, assert_same, linear_state, rows


@pytest.mark.parametrize(
    "loss_fn, weight",
    [(toys.row_loss, None), (toys.scalar_loss, None), (toys.weighted_loss, [1, 2, 3, 1, 2, 3])],
)
@pytest.mark.parametrize("reduce", [np.mean, lambda values: values], ids=["mean", "by row"])
def test_a_loss_with_metrics_leaves_padding_out_of_both(loss_fn, weight, reduce):
    def with_metrics(model, batch, key):
        return loss_fn(model, batch, key), {"size": reduce(abs(batch["y"][:, 0]))}

    batch = rows(n=[1, 2, 3, 1, 2, 3, 9, 9], task_id=[0] * 6 + [-1] * 2)
    real = {name: values[:6] for name, values in batch.items()}
    step = jaxtrain.make_train_step(with_metrics, accumulation=2)
    assert step.metric_names(linear_state(), batch) == ["size"]
    state, metrics = step(linear_state(), batch)
    assert_close(state.params, toys.after_sgd(real, weight))
    assert_close(metrics["size"], abs(real["y"][:, 0]).mean())


class Pair(nnx.Module):
    def __init__(self):
        self.teacher, self.student = toys.Net(dropout=0.5), toys.Net(dropout=0.5)


@pytest.mark.parametrize(
    "in_eval, freeze, stays",
    [
        (True, ["teacher"], True),
        (False, ["teacher"], False),
        (True, ["teacher/layers"], False),
    ],
)
def test_only_a_submodule_both_frozen_and_in_eval_stays_as_it_is(in_eval, freeze, stays):
    def loss_fn(model, batch, key):
        target = model.teacher(batch["x"])
        return ((model.student(batch["x"]) - target) ** 2).mean(-1), {"target": target.mean(-1)}

    model, batch = Pair(), rows()
    if in_eval:
        model.eval()
    start = jaxtrain.TrainState.create(model, optax.sgd(0.1), freeze=freeze)
    state, metrics = jaxtrain.make_train_step(loss_fn)(start, batch)
    kernel = model.teacher.layers[0].kernel[...]
    assert np.isclose(metrics["target"], (batch["x"] @ kernel).mean(), atol=1e-4) == stays
    assert (state.model.teacher.norm.mean[...] == 0).all() == stays
    assert_close(state.model.student.norm.mean[...], batch["x"].mean(0) / 2)


def test_each_groups_rate_is_reported_and_is_the_one_used():
    groups = {
        "weights": jaxtrain.optimizer("sgd", 0.4, warmup_steps=4, weight_decay=0, clip_norm=None),
        "biases": optax.inject_hyperparams(optax.sgd)(learning_rate=0.3),
    }
    start = linear_state(optax.partition(groups, {"w": "weights", "b": "biases"}))
    state, metrics = jaxtrain.make_train_step(toys.row_loss)(start.replace(lr_scale=0.5), rows())
    assert_close((metrics["lr/weights"], metrics["lr/biases"]), (0.05, 0.15))
    assert_close(state.params["w"], toys.after_sgd(rows(), lr=0.05)["w"])
    assert_close(state.params["b"], toys.after_sgd(rows(), lr=0.15)["b"])


def test_unlabelled_groups_are_numbered():
    masks = {0.1: {"w": True, "b": False}, 0.2: {"w": False, "b": True}}
    tx = optax.chain(*(optax.masked(jaxtrain.optimizer("sgd", r), m) for r, m in masks.items()))
    _, metrics = jaxtrain.make_train_step(toys.row_loss)(linear_state(tx), rows())
    assert_close((metrics["lr/0"], metrics["lr/1"]), (0.1, 0.2))


BACKTRACKING = optax.scale_by_backtracking_linesearch(20, store_grad=True)


@pytest.mark.parametrize("tx", [optax.lbfgs(), optax.lbfgs(linesearch=BACKTRACKING)])
def test_lbfgs_finds_the_weighted_least_squares_solution(tx):
    batch = rows(16, n=np.arange(16) % 3 + 1)
    step = jaxtrain.make_train_step(toys.weighted_loss, accumulation=2, mesh=jaxtrain.make_mesh(2))
    state = linear_state(tx)
    for _ in range(20):
        state, _ = step(state, batch)
    root = np.sqrt(batch["n"])[:, None]
    solution = np.linalg.lstsq(root * np.c_[batch["x"], np.ones(16)], root * batch["y"])[0]
    assert_close(state.params, {"w": solution[:4], "b": solution[4]}, 2e-3)

    before = jax.tree.map(np.array, state.params)
    state, metrics = step(state, batch | {"y": batch["y"] * np.nan})
    assert metrics["skipped"]
    assert_same(state.params, before)
    with pytest.raises(jaxtrain.ConfigError, match="calls the loss itself"):
        step.apply_gradients(state, step.compute_gradients(state, batch))
