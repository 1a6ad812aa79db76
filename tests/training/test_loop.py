"""The order of events, and what the loop logs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxtrain
from jaxtrain.testing import RecordEvents, RecordLoss, RecordMetric
from jaxtrain.training.callbacks.callback import HOOKS
from tests.training import toy

SETUP = ["on_setup_parallel_model", "on_after_trainer_initialized"]
SANITY = ["on_sanity_check_begin", "on_sanity_check_end"]
STEP = [
    "on_fetch_data_begin",
    "on_fetch_data_end",
    "on_train_batch_begin",
    "on_before_backward",
    "on_after_backward",
    "on_before_optimizers_step",
    "on_after_optimizers_step",
    "on_before_zero_grad",
    "on_after_zero_grad",
    "on_train_batch_end",
]
EVALUATE = ["on_evaluate_begin", "on_evaluate_end"]
SAVE = ["on_save_checkpoint", "on_save_model"]
START = [*SETUP, *SANITY, "on_train_begin", "on_train_epoch_begin"]
LOAD = ["on_load_model", "on_load_checkpoint"]


def test_events_of_a_plain_run_and_of_its_resume(tmp_path):
    first, second = RecordEvents(), RecordEvents()
    toy.trainer([first], tmp_path).fit(steps=4)
    assert first.events == [
        *[*START, *STEP * 3, "on_train_epoch_end", *EVALUATE, *SAVE],
        *["on_train_epoch_begin", *STEP, *EVALUATE, *SAVE, "on_train_end"],
    ]
    toy.trainer([second], tmp_path).fit(epochs=2)
    assert second.events == [
        *[*SETUP, *LOAD, "on_train_begin", *STEP * 2],
        *["on_train_epoch_end", *EVALUATE, *SAVE, "on_train_end"],
    ]
    assert len(HOOKS) == 25
    assert {*first.events, *second.events, "on_exception"} == set(HOOKS)


def test_events_of_an_early_stop(tmp_path):
    events = RecordEvents()
    callbacks = [events, toy.Scripted(1, 2), jaxtrain.EarlyStopping("error", patience=1)]
    assert int(toy.trainer(callbacks, tmp_path).fit(steps=50).step) == 2
    assert events.events == [*START, *STEP * 2, *EVALUATE, *SAVE, "on_train_end"]


def test_events_of_a_failing_run_and_the_error_is_raised_as_itself(tmp_path):
    error = KeyError("mine")
    events = RecordEvents("on_after_backward", step=1, error=error)
    also_fails = RecordEvents("on_exception")
    with pytest.raises(KeyError) as raised:
        toy.trainer([also_fails, events], tmp_path).fit(steps=5)
    assert raised.value is error
    assert events.events == [*START, *STEP, *STEP[:5], "on_exception", "on_train_end"]


def test_evaluation_by_steps_and_by_epochs_runs_once_a_step():
    events = RecordEvents(gradient_hooks=False)
    toy.trainer([events], eval_every=[2, "1 epoch"]).fit(steps=7)
    pairs = zip(events.events, events.steps, strict=True)
    assert [step for name, step in pairs if name == "on_evaluate_end"] == [2, 3, 4, 6, 7]


def test_evaluation_by_steps_comes_before_the_epochs_end():
    events = RecordEvents(gradient_hooks=False)
    toy.trainer([events], eval_every=3).fit(steps=3)
    assert events.events[-4:] == [*EVALUATE, "on_train_epoch_end", "on_train_end"]


def test_training_equals_sgd_by_hand_and_logs_its_means():
    history = toy.History()
    trainer = toy.trainer([history, RecordLoss(2.0), RecordMetric(threshold=2.0)], log_every=2)
    w, losses = np.zeros(3), []
    for step in range(7):
        batch = trainer.loader.batch(step)
        error = batch["x"] @ w - batch["y"]
        losses.append((error**2).mean())
        w -= 0.05 * 2 * batch["x"].T @ error / 4
    np.testing.assert_allclose(toy.weights(trainer.fit(steps=7)), w, rtol=1e-5)
    windows = {2: losses[:2], 4: losses[2:4], 6: losses[4:6], 7: losses[6:]}
    assert history["train/loss"] == pytest.approx({s: np.mean(x) for s, x in windows.items()})
    assert history["train/epoch_loss"] == pytest.approx(
        {3: np.mean(losses[:3]), 6: np.mean(losses[3:6])}
    )
    assert history["train/examples/default"] == {2: 8, 4: 8, 6: 8, 7: 4}


def test_the_two_halves_train_like_the_fused_step():
    def fit(callbacks):
        start = toy.state("adamw", clip_norm=1.0, ema_decay=0.9)
        trainer = toy.trainer(callbacks, start=start, accumulation=2)
        return trainer.callbacks.uses_gradients, trainer.fit(steps=6)

    (split, halves), (not_split, fused) = fit([RecordEvents()]), fit([])
    assert split and not not_split
    for a, b in zip(jax.tree.leaves(halves), jax.tree.leaves(fused), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-5)


def test_hooks_see_real_gradients_and_zeroing_them_stops_sgd():
    class Zero(jaxtrain.Callback):
        def on_before_optimizers_step(self, trainer):
            batch = trainer.batch
            np.testing.assert_allclose(trainer.grads["w"], -batch["x"].T @ batch["y"] / 2, 1e-5)
            trainer.grads = jax.tree.map(jnp.zeros_like, trainer.grads)

        def on_after_zero_grad(self, trainer):
            assert trainer.grads is None

    assert toy.weights(toy.trainer([Zero()]).fit(steps=3)).tolist() == [0, 0, 0]


def test_a_callback_can_replace_the_state_even_with_one_array_twice():
    @jaxtrain.on("on_train_batch_end", once=2)
    def solve(trainer, metrics):
        params = {"w": jnp.array(toy.TRUE_WEIGHTS)}
        trainer.state = trainer.state.replace(params=params)
        trainer.state = trainer.state.replace(ema=trainer.state.params)

    trainer = toy.trainer([solve], start=toy.state(ema_decay=0.5), mesh=jaxtrain.make_mesh())
    np.testing.assert_allclose(toy.weights(trainer.fit(steps=4)), toy.TRUE_WEIGHTS, atol=1e-6)


def test_the_trainer_shows_its_place_and_the_rows_of_the_batch():
    seen, data = [], toy.rows(12)

    @jaxtrain.on("on_train_batch_end")
    def look(trainer, metrics):
        assert [data[i]["y"] for i in trainer.indices] == list(trainer.batch["y"])
        seen.append((trainer.step, trainer.epoch, trainer.batch_idx, round(trainer.lr, 6)))

    toy.trainer([look]).fit(steps=4)
    assert seen == [(1, 0, 0, 0.05), (2, 0, 1, 0.05), (3, 0, 2, 0.05), (4, 1, 0, 0.05)]


@pytest.mark.parametrize("devices", [1, 4])
def test_a_state_that_is_on_no_mesh_survives_the_run(devices):
    start = toy.state()
    toy.trainer(start=start, mesh=jaxtrain.make_mesh(devices)).fit(steps=1)
    assert (int(start.step), toy.weights(start).tolist()) == (0, [0, 0, 0])


def poisoned(*rows):
    data = toy.rows(32)
    for row in rows:
        data[row]["y"] = np.float32("nan")
    return jaxtrain.TaskLoader(data, 4, shuffle=False)


def test_a_non_finite_step_is_counted_and_stays_out_of_the_means():
    history = toy.History()
    toy.trainer([history], train=poisoned(5), log_every=4).fit(steps=8)
    assert history["train/skipped"] == {4: 1}
    assert np.isfinite([history["train/loss"][4], history["train/epoch_loss"][8]]).all()


@pytest.mark.parametrize(
    "rows, steps, message", [((4, 8, 12), 8, "step 2 to step 4"), ((0, 4), 2, "step 1 to step 2")]
)
def test_non_finite_steps_in_a_row_end_the_run_and_name_the_steps(rows, steps, message):
    with pytest.raises(jaxtrain.NonFiniteError, match=message):
        toy.trainer(train=poisoned(*rows), max_skipped=3).fit(steps=steps)


def test_another_optimizer_logs_no_rate():
    import optax

    history = toy.History()
    start = jaxtrain.TrainState.create({"w": jnp.zeros(3)}, optax.sgd(0.05))
    toy.trainer([history], start=start).fit(steps=1)
    assert "train/grad_norm" in history.values and "train/lr" not in history.values


@pytest.mark.parametrize("length", [{}, {"steps": 1, "epochs": 1}, {"steps": -1}, {"epochs": 0.5}])
def test_fit_needs_exactly_one_whole_length(length):
    with pytest.raises(jaxtrain.ConfigError, match="steps"):
        toy.trainer().fit(**length)


@pytest.mark.parametrize("has_own_step", [False, True])
def test_the_checks_before_training_trace_the_batch_that_a_batch_fn_gives(has_own_step):
    def loss_fn(model, batch, key):
        return toy.loss_fn(model, batch, key), {"size": batch["added"]}

    def step_fn(state, batch):
        state, metrics = jaxtrain.train_step(state, batch, loss_fn=loss_fn)
        return state, {"loss": metrics["loss"]}

    def fit(monitor):
        toy.trainer(
            [history := toy.History(), jaxtrain.EarlyStopping(monitor=monitor, mode="min")],
            loss=loss_fn,
            step_fn=step_fn if has_own_step else None,
            batch_fn=lambda state, batch: batch | {"added": np.full(len(batch["y"]), 2.0)},
        ).fit(steps=1)
        return history

    assert fit("val/size")["val/size"] == {1: 2}
    with pytest.raises(jaxtrain.ConfigError, match="val/size"):
        fit("val/sise")
