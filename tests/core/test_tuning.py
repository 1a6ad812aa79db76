import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxtrain
from jaxtrain.core import products, tuning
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
    out, backward = jax.vjp(products.linear, x, kernel)
    expected = x @ kernel, d_out @ kernel.T, x.T @ d_out
    for found, wanted in zip((out, *backward(d_out)), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 128), (128, 64)])
def test_a_cpus_bfloat16_products_have_no_transposed_side(devices, inputs, outputs):
    def passes(x, kernel, d_out):
        out, backward = jax.vjp(products.linear, x, kernel)
        return out, *backward(d_out)

    rng, mesh = np.random.default_rng(0), jaxtrain.make_mesh(devices)
    x, kernel, d_out = (
        jax.device_put(rng.normal(size=shape).astype(jnp.bfloat16), NamedSharding(mesh, spec))
        for shape, spec in [
            ((256, inputs), PartitionSpec("data")),
            ((inputs, outputs), PartitionSpec()),
            ((256, outputs), PartitionSpec("data")),
        ]
    )
    with building_for(CPU):
        step = jax.jit(passes, compiler_options=tuning.compiler_options())
        compiled = step.lower(x, kernel, d_out).compile()
    dots = re.findall(
        r"= (\w+)\S+ dot\(.*?lhs_contr\w+={(\d)}, rhs_contr\w+={(\d)}", compiled.as_text()
    )
    assert dots == [("f32", "1", "0")] * 3
    assert "opt-barrier" in compiled.as_text() and "all-gather" not in compiled.as_text()
    found = compiled(x, kernel, d_out)
    x, kernel, d_out = (np.asarray(array, "f") for array in (x, kernel, d_out))
    for a, b in zip(found, (x @ kernel, d_out @ kernel.T, x.T @ d_out), strict=True):
        np.testing.assert_allclose(np.asarray(a, "f"), b, rtol=0.01, atol=0.2)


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
