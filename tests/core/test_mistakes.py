"""What a newcomer gets wrong, and what they are told."""

import warnings

import numpy as np
import optax
import pytest

import jaxtrain
from tests.core import toys
from tests.core.toys import linear_state, rows


def test_a_donated_state_is_explained_wherever_it_is_used():
    state, loader = linear_state(), jaxtrain.TaskLoader([{"x": 1}] * 4, 4)
    jaxtrain.make_train_step(toys.row_loss)(state, rows())
    for use in (lambda: state.model, lambda: jaxtrain.Trainer(state, toys.row_loss, loader)):
        with pytest.raises(RuntimeError, match="donated"):
            use()


def test_a_wrong_state_optimizer_or_signature_is_explained():
    with pytest.raises(TypeError, match=r"tuple.*state, metrics"):
        jaxtrain.make_train_step(toys.row_loss)((linear_state(), {}), rows())
    with pytest.raises(jaxtrain.ConfigError, match="Optax"):
        jaxtrain.TrainState.create({"w": 0.0}, optax.adam)
    with pytest.raises(TypeError, match=r"\(model, batch, key\)"):
        jaxtrain.make_train_step(lambda model, batch: 0.0)(linear_state(), rows())


def test_only_a_loss_that_ignores_its_model_gets_a_warning():
    outer = linear_state().model
    step = jaxtrain.make_train_step(lambda model, batch, key: toys.row_loss(outer, batch, key))
    with pytest.warns(UserWarning, match="nothing will learn"):
        step.trace(linear_state(), rows())
    with warnings.catch_warnings(action="error", category=UserWarning):
        jaxtrain.make_train_step(toys.row_loss).trace(linear_state(), rows())


@pytest.mark.parametrize("reduce", [lambda x: x, lambda x: x.mean()])
def test_a_loss_without_weights_gives_means_over_the_rows(reduce):
    def loss_fn(model, batch, key):
        return jaxtrain.Loss(reduce(batch["n"] * 1.0), metrics={"big": reduce(batch["n"] > 1)})

    metrics = jaxtrain.make_eval_step(loss_fn)(linear_state(), rows(4, n=[1, 2, 3, 6]))
    assert [metrics[key] for key in ("loss", "big", "weight")] == [3, 0.75, 4]


def test_a_batch_of_pytorch_tensors_trains():
    torch = pytest.importorskip("torch")
    batch = {name: torch.tensor(np.asarray(value)) for name, value in rows().items()}
    state, _ = jaxtrain.make_train_step(toys.row_loss)(linear_state(), batch)
    toys.assert_close(state.params, toys.after_sgd(rows()))
