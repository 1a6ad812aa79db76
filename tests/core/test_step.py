import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import jax_utils
from jax.sharding import PartitionSpec as P

import jaxtrain
from jaxtrain import Loss, TrainState
from tests.core import toys
from tests.core.toys import after_sgd, assert_close, assert_same, by_hand, linear_state, rows

COUNTS = [1, 2, 30, 31, 0, 0, 5, 7]


def pure(loss_fn=toys.row_loss, **options):
    return functools.partial(jaxtrain.train_step, loss_fn=loss_fn, **options)


def learned(state):
    return state.params, state.opt_state, state.model_state, state.ema


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_step_matches_numpy_and_leaves_its_input_alone(wrap):
    before = linear_state()
    state, metrics = wrap(pure())(before, rows())
    loss, grads = by_hand(toys.weights(), rows())
    assert_close(state.model, after_sgd(rows()))
    assert_close(metrics["loss"], loss)
    assert_close(metrics["grad_norm"], np.sqrt(sum((g**2).sum() for g in grads.values())))
    assert (state.step, before.step, metrics["weight"]) == (1, 0, 8)
    assert "lr" not in metrics
    assert_same(before.model, toys.weights())


@pytest.mark.parametrize("parts", [1, 2, 3, 4, 9])
def test_accumulation_weights_each_row_by_its_targets(parts):
    batch = rows(4, n=COUNTS[:4], task_id=[3, 2, 1, 0])
    step = jax.jit(pure(toys.weighted_loss, accumulation=parts, per_row=True))
    state, metrics = step(linear_state(), batch)
    assert_close(state.params, after_sgd(batch, batch["n"]))
    assert_close(metrics["loss"], by_hand(toys.weights(), batch, batch["n"])[0])
    assert_same(metrics["rows"].sums["loss"][1], batch["n"])
    assert_same(metrics["rows"].task_id, batch["task_id"])
    assert state.step == 1


def test_a_scalar_loss_is_weighted_by_the_rows_of_uneven_microbatches():
    state, _ = jax.jit(pure(toys.scalar_loss, accumulation=2))(linear_state(), rows(7))
    assert_close(state.params, after_sgd(rows(7)))


@pytest.mark.parametrize("counts", [[3, 0, 1], [3, 1, 0]], ids=["scanned", "left over"])
def test_a_microbatch_of_no_weight_adds_no_nan(counts):
    def loss_fn(model, batch, key):
        total, weight = (toys.row_loss(model, batch, key) * batch["n"]).sum(), batch["n"].sum()
        return Loss(total / weight * weight, weight)

    batch = rows(3, n=counts)
    state, metrics = jax.jit(pure(loss_fn, accumulation=2))(linear_state(), batch)
    assert_close(state.params, after_sgd(batch, counts))
    assert_close(metrics["loss"], by_hand(toys.weights(), batch, counts)[0])


def test_padding_rows_get_no_weight():
    batch = rows(4, task_id=[0, -1, 1, -1])
    state, metrics = jax.jit(pure(accumulation=2))(linear_state(), batch)
    assert_close(state.params, after_sgd(batch, [1, 0, 1, 0]))
    assert metrics["weight"] == 2


def test_bad_and_empty_batches_change_only_the_counters():
    def loss_fn(model, batch, key):
        return Loss(toys.net_loss(model, batch, key) * batch["n"], batch["n"])

    step = jax.jit(pure(loss_fn))
    good, empty = rows(n=COUNTS), rows(n=[0] * 8)
    start, _ = step(TrainState.create(toys.Net(), optax.adamw(0.1), ema_decay=0.9), good)
    state, seen = start, []
    for batch in (good | {"x": good["x"] * np.nan}, empty, good | {"y": good["y"] * np.inf}):
        state, metrics = step(state, batch)
        assert_same(learned(state), learned(start))
        seen.append((int(state.step), int(state.skip_streak), bool(metrics["skipped"])))
    assert seen == [(2, 1, True), (3, 1, False), (4, 2, True)]
    assert all(np.isfinite(value) for value in step(state, empty)[1].values())
    assert step(state, good)[0].skip_streak == 0


def test_an_infinite_gradient_of_a_finite_loss_is_skipped():
    state = TrainState.create({"w": np.zeros(2)}, optax.sgd(0.1))
    state, metrics = jax.jit(pure(lambda m, b, k: jnp.sqrt(m["w"]).sum()))(state, rows())
    assert (metrics["loss"], metrics["skipped"]) == (0, True)
    assert_same(state.params["w"], np.zeros(2))


def test_bf16_compute_keeps_float32_masters_and_average():
    def loss_fn(model, batch, key):
        assert model["w"].dtype == jnp.bfloat16
        return model["w"].sum()

    model = {"w": jnp.ones(2, jnp.bfloat16)}
    state = TrainState.create(model, optax.sgd(1e-6), ema_decay=0.999)
    state = state.replace(params={"w": np.full(2, 2, "f4")})
    step = pure(loss_fn, compute_dtype=jnp.bfloat16, accumulation=2)
    state, _ = jax.lax.scan(lambda s, _: step(s, rows()), state, length=1000)
    assert state.params["w"].dtype == state.ema["w"].dtype == jnp.float32
    assert_close(state.params["w"], 1.999, 5e-5)
    assert_close(state.ema_model["w"], 1.632, 5e-4)


def test_evaluation_uses_the_average_which_warms_up():
    state, _ = jax.jit(pure())(linear_state(ema_decay=0.999, ema_warmup=True), rows())
    average = {k: 0.1 * toys.weights()[k] + 0.9 * v for k, v in after_sgd(rows()).items()}
    assert_close(state.ema, average)
    metrics = jaxtrain.make_eval_step(toys.row_loss)(state, rows())
    assert_close(metrics["loss"], by_hand(average, rows())[0])


def test_training_noise_follows_the_step_and_evaluation_noise_does_not():
    def noise(model, batch, key):
        return jax.random.uniform(key, (len(batch["x"]),))

    step = jax.jit(pure(noise, accumulation=2, per_row=True))
    evaluate = jaxtrain.make_eval_step(noise)
    start = linear_state()
    later, first = step(start, rows())
    drawn = [m["rows"].sums["loss"][0] for m in (first, step(later, rows())[1])]
    assert len(np.unique(drawn)) == 16
    assert step(start, rows())[1]["loss"] == first["loss"]
    assert evaluate(start, rows())["loss"] == evaluate(later, rows())["loss"]
    assert evaluate(start, rows())["loss"] != evaluate(start, rows(), 1)["loss"]


def under_pmap(step, state, batch):
    parts = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), batch)
    result = jax.device_get(jax.pmap(step, "i")(jax_utils.replicate(state), parts))
    first, last = (jax.tree.map(lambda x, i=i: x[i], result) for i in (0, 3))
    assert_same(first, last)
    return first


def under_shard_map(step, state, batch, check_vma=True):
    mesh = jax.make_mesh((4,), ("i",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (P(), P("i")), "out_specs": P()}
    return jax.jit(jax.shard_map(step, mesh=mesh, check_vma=check_vma, **specs))(state, batch)


def under_unchecked_shard_map(step, state, batch):
    return under_shard_map(step, state, batch, check_vma=False)


def under_vmap(step, state, batch):
    parts = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), batch)
    return jax.jit(jax.vmap(step, (None, 0), None, axis_name="i"))(state, parts)


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize(
    "run", [under_pmap, under_shard_map, under_unchecked_shard_map, under_vmap]
)
def test_replicas_give_the_update_of_the_whole_batch(run, parts):
    batch = rows(n=COUNTS)
    step = pure(toys.weighted_loss, axis_name="i", accumulation=parts)
    state, metrics = run(step, linear_state(), batch)
    assert_close(state.params, after_sgd(batch, COUNTS))
    assert_close(metrics["loss"], by_hand(toys.weights(), batch, COUNTS)[0])


@pytest.mark.parametrize("run", [under_pmap, under_shard_map])
def test_replicas_agree_on_batch_statistics(run):
    state = TrainState.create(toys.Net(dropout=0.5), optax.sgd(0.1))
    state, _ = run(pure(toys.net_loss, axis_name="i"), state, rows())
    assert_close(state.model_state["norm"]["mean"], rows()["x"].mean(0) / 2)


def test_replicas_draw_different_noise():
    def noise(model, batch, key):
        drawn = jax.random.uniform(key, (2,))
        return Loss(drawn, jnp.ones(2), {"mine": drawn * (jax.lax.axis_index("i") == 0) * 4})

    _, metrics = under_pmap(pure(noise, axis_name="i"), linear_state(), rows())
    assert abs(metrics["mine"] - metrics["loss"]) > 1e-3


def test_vmap_over_seeds_equals_separate_runs():
    model, tx = toys.Net(dropout=0.5), optax.sgd(0.1)

    def run(seed):
        return pure(toys.net_loss)(TrainState.create(model, tx, seed=seed), rows())[0].params

    together, alone = jax.jit(jax.vmap(run))(np.arange(2)), jax.jit(run)(1)
    assert_close(jax.tree.map(lambda x: x[1], together), alone)
    assert not np.allclose(*together["layers"][0]["kernel"])


def test_scan_equals_a_loop_by_hand():
    batches, expected = [rows(seed=seed) for seed in range(3)], None
    stacked = jax.tree.map(lambda *x: np.stack(x), *batches)
    state, _ = jax.lax.scan(pure(), linear_state(), stacked)
    for batch in batches:
        expected = after_sgd(batch, start=expected)
    assert_close(state.params, expected)


def test_accumulation_below_one_is_refused():
    with pytest.raises(jaxtrain.ConfigError, match="accumulation is 0"):
        pure(accumulation=0)(linear_state(), rows())


def test_an_optimizer_that_watches_the_loss_gets_it():
    tx = optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau())
    state = jaxtrain.TrainState.create({"w": jnp.ones(())}, tx)
    step = jaxtrain.make_train_step(lambda model, batch, key: model["w"] * batch["x"])
    state, _ = step(state, {"x": np.array([2.0, 4.0], np.float32)})
    assert state.opt_state[1].best_value == 3
