import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain
from jaxtrain import Loss, TrainState, make_eval_step, make_mesh, make_train_step
from tests.core import toys
from tests.core.toys import after_sgd, assert_close, assert_same, linear_state, rows

PLACES = {
    "no mesh": lambda state: state,
    "committed": lambda state: jax.device_put(state, jax.devices()[1]),
    "mesh of 1": lambda state: jaxtrain.shard_state(state, make_mesh(1)),
    "data": lambda state: jaxtrain.shard_state(state, make_mesh(4)),
    "fsdp": lambda state: jaxtrain.shard_state(state, make_mesh(2, 2)),
}


@pytest.fixture
def compiled():
    """The names of the programs that XLA compiles."""
    names = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details["fun_name"])

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("place", PLACES)
def test_the_step_compiles_once(place, compiled):
    state = linear_state(jaxtrain.optimizer(lr=0.5), ema_decay=0.9)
    state, step = PLACES[place](state), make_train_step(toys.row_loss)
    for scale in (0.5, np.float16(0.25), 1):
        state, _ = step(state, rows())
        state, metrics = step(state.replace(lr_scale=scale), rows())
        assert metrics["lr"] == 0.5 * scale
    assert sum("train_step" in name for name in compiled) == 1


def test_a_mesh_argument_places_the_state_and_compiles_once(compiled):
    state, step = linear_state(), make_train_step(toys.row_loss, mesh=make_mesh(2, 2))
    expected = None
    for batch in (rows(), jax.tree.map(jnp.asarray, rows()), rows()):
        state, _ = step(state.replace(lr_scale=0.5), batch)
        expected = after_sgd(rows(), lr=0.05, start=expected)
    assert_close(state.params, expected)
    assert sum("train_step" in name for name in compiled) == 1


def test_the_two_halves_equal_the_whole_step_and_each_compiles_once(compiled):
    model = toys.Net(0.5)
    model.constant = jnp.arange(4)
    whole = PLACES["fsdp"](TrainState.create(model, jaxtrain.optimizer(lr=0.1), ema_decay=0.9))
    halves, step = jax.tree.map(jnp.copy, whole), make_train_step(toys.net_loss)
    for _ in range(2):
        whole, expected = step(whole, rows())
        gradients = step.compute_gradients(halves, rows())
        halves, metrics = step.apply_gradients(halves, gradients)
        assert_close((halves, metrics), (whole, expected), 1e-6)
        assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(gradients))
    for part in ("train_step", "compute_gradients", "apply_gradients"):
        assert sum(part in name for name in compiled) == 1


def test_replaced_gradients_are_applied_and_checked():
    state, step = linear_state(), make_train_step(toys.row_loss)
    gradients = step.compute_gradients(state, rows())
    for factor in (2, np.nan):
        grads = optax.tree.scale(factor, gradients.grads)
        state, metrics = step.apply_gradients(state, gradients._replace(grads=grads))
        assert_close(state.params, after_sgd(rows(), lr=0.2))
    assert metrics["skipped"]


def test_donation_spares_the_model_and_explains_reuse():
    model = jax.tree.map(jnp.asarray, toys.weights())
    state, step = TrainState.create(model, optax.sgd(0.1)), make_train_step(toys.row_loss)
    step(state, rows())
    assert state.params["w"].is_deleted()
    assert_same(model, toys.weights())
    for reuse in (step, step.compute_gradients, make_eval_step(toys.row_loss)):
        with pytest.raises(RuntimeError, match="donated to an earlier step"):
            reuse(state, rows())


@pytest.mark.parametrize("place", ["no mesh", "data"])
@pytest.mark.parametrize("loss_fn", [toys.row_loss, toys.scalar_loss])
def test_padding_changes_nothing_on_the_host_or_the_device(loss_fn, place):
    batch = rows(6, task_id=[0, 0, 1, 1, 1, -1])
    step, start = make_train_step(loss_fn, donate=False), PLACES[place](linear_state())
    for given in (batch, jax.tree.map(jnp.asarray, batch)):
        state, metrics = step(start, given)
        assert_close(state.params, after_sgd(batch, [1, 1, 1, 1, 1, 0]))
        assert metrics["weight"] == 5


@pytest.mark.parametrize("loss_fn", [toys.scalar_loss, lambda m, b, k: Loss(m["w"].sum(), 1.0)])
def test_a_scalar_loss_skips_a_batch_that_is_all_padding(loss_fn):
    state, metrics = make_train_step(loss_fn)(linear_state(), rows(2, task_id=[-1, -1]))
    assert_same(state.params, toys.weights())
    assert (state.step, metrics["weight"], metrics["skipped"]) == (1, 0, False)


@pytest.mark.parametrize("size", [1, 5, 64])
@pytest.mark.parametrize("reduce", [lambda x: x, jnp.mean], ids=["rows", "scalar"])
def test_evaluation_on_four_devices_counts_each_row_once(size, reduce):
    step = make_eval_step(lambda model, batch, key: reduce(batch["value"]), mesh=make_mesh(4))
    parts = np.split(np.arange(13.0), range(size, 13, size))
    state = linear_state()
    results = [step(state, {"value": x, "task_id": np.zeros(len(x), int)}) for x in parts]
    assert sum(float(m["weight"]) for m in results) == 13
    assert sum(float(m["loss"]) * float(m["weight"]) for m in results) == pytest.approx(13 * 6)


def test_the_loss_only_ever_sees_the_compute_dtype_and_no_text():
    def loss_fn(model, batch, key):
        assert model["w"].dtype == jnp.bfloat16
        assert sorted(batch) == ["x", "y"]
        return toys.row_loss(model, batch, key)

    batch = rows() | {"name": np.array(["a"] * 8), "text": ["b"] * 8}
    state, _ = make_train_step(loss_fn, compute_dtype=jnp.bfloat16)(linear_state(), batch)
    assert_close(state.params, after_sgd(rows()), 1e-2)


def test_a_compiled_step_runs_inside_scan():
    step = make_train_step(toys.row_loss)
    state, _ = jax.lax.scan(step, linear_state(), jax.tree.map(lambda x: x[None], rows()))
    assert_close(state.params, after_sgd(rows()))


def test_many_batch_shapes_draw_a_warning():
    step, state = make_train_step(toys.row_loss), linear_state()
    for count in range(1, 12):
        step.trace(state, rows(count))
    with pytest.warns(UserWarning, match="12 batch shapes"):
        step.trace(state, rows(12))
