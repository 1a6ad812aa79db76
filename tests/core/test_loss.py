import jax.numpy as jnp
import numpy as np
import pytest

import jaxtrain
from jaxtrain import Loss
from tests.core import toys
from tests.core.toys import assert_close, linear_state, rows

ONES = np.ones(8, "f4")


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda: jnp.ones((8, 2)), r"a loss of shape \(8, 2\) for a batch of 8 rows"),
        (lambda: jnp.ones(3), r"a loss of shape \(3,\)"),
        (lambda: Loss(ONES, 8.0), r"a weight of shape \(\)"),
        (lambda: Loss(ONES, ONES, {"hits": 0.5}), r"metric 'hits' of shape \(\)"),
        (lambda: Loss(ONES, ONES, {"hits": (ONES,)}), r"metric 'hits'.*\(total, weight\)"),
        (lambda: Loss(ONES, ONES, {"loss": ONES}), "'loss' is one of jaxtrain's own"),
        (lambda: Loss(ONES, ONES, fused_total=ONES), r"fused_total of shape \(8,\)"),
        (lambda: (jnp.ones(8), ONES), "returned a tuple"),
        (lambda: (ONES, {"logits": jnp.ones((8, 2))}), r"metric 'logits' of shape \(8, 2\)"),
        (lambda: (Loss(ONES, ONES, {"hits": ONES}), {"hits": 1}), "'hits' is given twice"),
        (lambda: {"loss": ONES}, "returned a dict"),
        (lambda: None, "returned a NoneType"),
    ],
)
def test_a_wrong_result_is_explained(result, message):
    step = jaxtrain.make_train_step(lambda model, batch, key: result())
    with pytest.raises(ValueError, match=message):
        step(linear_state(), rows())


def test_arrays_of_different_lengths_are_named():
    with pytest.raises(ValueError, match=r"share their first axis.*'n'.*3"):
        jaxtrain.make_train_step(toys.row_loss)(linear_state(), rows(n=[1, 2, 3]))


def test_metrics_use_the_weight_of_the_loss_or_their_own():
    def loss_fn(model, batch, key):
        n = batch["n"]
        return Loss(n * n, n, {"shared": n > 1, "own": (n, n > 1), "unseen": (n, n * 0)})

    step, batch = jaxtrain.make_eval_step(loss_fn), rows(4, n=[1, 2, 3, 9], task_id=[0, 0, 0, -1])
    expected = {"loss": 14 / 6, "weight": 6, "shared": 2 / 6, "own": 3, "unseen": 0}
    assert_close(step(linear_state(), batch), expected)
    assert sorted(step.metric_names(linear_state(), batch)) == ["own", "shared", "unseen"]


def test_the_fused_total_is_what_is_differentiated():
    def loss_fn(model, batch, key):
        return Loss(ONES, ONES, fused_total=toys.row_loss(model, batch, key).sum())

    state, metrics = jaxtrain.make_train_step(loss_fn)(linear_state(), rows())
    assert_close(state.params, toys.after_sgd(rows()))
    assert metrics["loss"] == 1
