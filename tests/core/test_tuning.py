import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtrain
from jaxtrain.core import tuning
from jaxtrain.core.target import building_for
from tests.targets import CPU, H100


@pytest.fixture(params=[True, False], ids=["cpu", "accelerator"])
def on_cpu(request):
    with building_for(CPU if request.param else H100):
        yield request.param


@pytest.mark.parametrize(("inputs", "outputs"), [(3, 3), (3, 7), (7, 3)])
def test_linear_has_the_value_and_gradients_of_a_plain_product(on_cpu, inputs, outputs):
    rng = np.random.default_rng(0)
    x, kernel, d_out = (
        rng.normal(size=shape).astype("f")
        for shape in ((5, inputs), (inputs, outputs), (5, outputs))
    )
    out, backward = jax.vjp(tuning.linear, x, kernel)
    expected = x @ kernel, d_out @ kernel.T, x.T @ d_out
    for found, wanted in zip((out, *backward(d_out)), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize("which", [True, False])
def test_either_takes_one_side_whole_and_branches_only_on_a_cpu(on_cpu, which):
    def choose(which, x):
        return tuning.either(which, lambda x: {"x": x + 1}, lambda x: {"x": x * jnp.nan}, x)

    np.testing.assert_array_equal(jax.jit(choose)(which, 2.0)["x"], 3 if which else np.nan)
    assert ("cond" in str(jax.make_jaxpr(choose)(which, 2.0))) == on_cpu


def test_a_step_updates_or_skips_alike_on_either_kind_of_device(on_cpu):
    def loss_fn(model, batch, key):
        return model["w"] * model["fixed"] * batch

    tx = jaxtrain.optimizer("sgd", 0.5, weight_decay=0, clip_norm=None)
    state = jaxtrain.TrainState.create(
        {"w": jnp.ones(()), "fixed": jnp.ones(())}, tx, trainable="w"
    )
    step = jaxtrain.make_train_step(loss_fn)
    for row, expected in ((1.0, 0.5), (np.nan, 0.5), (2.0, -0.5)):
        state, metrics = step(state, np.array([row], "f"))
        assert (state.model["w"], state.model["fixed"], metrics["lr"]) == (expected, 1, 0.5)


def test_a_compiled_step_works_inside_the_users_own_scan(on_cpu):
    tx = jaxtrain.optimizer("sgd", 0.5, weight_decay=0, clip_norm=None)
    state = jaxtrain.TrainState.create({"w": jnp.ones(())}, tx)
    step = jaxtrain.make_train_step(lambda model, batch, key: model["w"] * batch)
    assert jax.lax.scan(step, state, jnp.ones((3, 1)))[0].model["w"] == -0.5
