"""Many small parameters are updated as a few arrays, with the results of updating each."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxtrain
from jaxtrain.core.stacking import Stacking
from jaxtrain.core.target import building_for
from tests.core.toys import assert_close, assert_same
from tests.targets import H100


def many(seed=0, count=24, shapes=((3, 2), (2,))):
    rng = np.random.default_rng(seed)
    layers = [[rng.normal(size=shape).astype("f") for shape in shapes] for _ in range(count)]
    return {"layers": layers, "alone": np.ones((5, 5), "f"), "scalar": np.float32(1)}


def loss_fn(model, batch, key):
    leaves = enumerate(jax.tree.leaves(model))
    return sum(jnp.sin(number + leaf.ravel() * batch[:, None]).sum(1) for number, leaf in leaves)


@pytest.mark.parametrize(("name", "accumulation"), [("adamw", 2), ("sgd", 1)])
def test_steps_equal_those_of_an_optimizer_that_takes_each_array_alone(name, accumulation):
    tx = jaxtrain.optimizer(name, 0.01, weight_decay=0.5, momentum=0.9)
    stacked, apart = (
        jaxtrain.TrainState.create(many(), each, ema_decay=0.5)
        for each in (tx, optax.GradientTransformationExtraArgs(*tx))
    )
    assert [len(Stacking.of(state).groups) for state in (stacked, apart)] == [4, 0]
    step = jaxtrain.make_train_step(loss_fn, accumulation, donate=False)
    for batch in np.array([[1, 2], [np.nan, 1], [3, -1]], "f"):
        before = stacked
        (stacked, found), (apart, expected) = step(stacked, batch), step(apart, batch)
        assert_close(jax.tree.leaves(stacked), jax.tree.leaves(apart))
        if expected["skipped"]:
            assert_same((stacked.params, stacked.opt_state), (before.params, before.opt_state))
        else:
            assert_close(found, expected, 1e-4)


def test_the_halves_of_a_step_hand_over_gradients_shaped_like_the_parameters():
    state = jaxtrain.TrainState.create(many(), jaxtrain.optimizer("sgd", 0.1, clip_norm=None))
    step, batch = jaxtrain.make_train_step(loss_fn, donate=False), np.array([1, 2], "f")
    gradients = step.compute_gradients(state, batch)
    by_hand = jax.jit(jax.grad(lambda model: loss_fn(model, batch, None).mean()))(state.params)
    assert_close(gradients.grads, by_hand)
    gradients.grads["layers"][3][1] = jnp.zeros(2, jnp.bfloat16)
    moved = step.apply_gradients(state, gradients)[0].params["layers"]
    assert_same(moved[3][1], state.params["layers"][3][1])
    assert_close(moved[4][1], state.params["layers"][4][1] - 0.1 * by_hand["layers"][4][1])


def test_muon_and_a_gpu_take_each_array_alone():
    assert not Stacking.of(jaxtrain.TrainState.create(many(), jaxtrain.optimizer("muon"))).groups
    state = jaxtrain.TrainState.create(many(), jaxtrain.optimizer())
    with building_for(H100):
        assert not Stacking.of(state).groups


@settings(max_examples=8)
@given(
    st.integers(0, 99), st.integers(12, 30), st.lists(st.sampled_from([(1,), (2, 3)]), max_size=3)
)
def test_unstacking_gives_back_every_array_in_its_place(seed, count, shapes):
    state = jaxtrain.TrainState.create(many(seed, count, shapes), jaxtrain.optimizer("sgd"))
    stacking = Stacking.of(state)
    assert_same(stacking.unstack(stacking.stack(state)).params, state.params)
