"""A step of the user's own under the trainer, against the same steps in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain
from jaxtrain import ConfigError, TrainState
from tests.training import toy


def states():
    """`fit` regresses; `follow` is pulled towards it, and has a frozen part and an average."""
    model = {"w": jnp.zeros(3), "table": jnp.arange(8.0)}
    tx = jaxtrain.optimizer("sgd", 0.25, weight_decay=0, clip_norm=None)
    follow = TrainState.create(model, tx, freeze=["table"], ema_decay=0.5)
    return {"fit": toy.state(), "others": [follow]}


def step(states, batch):
    states["fit"], metrics = jaxtrain.train_step(states["fit"], batch, loss_fn=toy.loss_fn)

    def gap(model, batch, key):
        return ((model["w"] - states["fit"].model["w"]) ** 2).sum()

    states["others"][0], pulled = jaxtrain.train_step(states["others"][0], batch, loss_fn=gap)
    return states, {"loss": metrics["loss"], "follow": {"gap": pulled["loss"]}, "y": batch["y"]}


def by_hand(batches, scale=1.0):
    w, follow, average, losses = np.zeros(3), np.zeros(3), np.zeros(3), []
    for batch in batches:
        x, y = (batch[key][batch["task_id"] >= 0] for key in "xy")
        errors = x @ w - y
        losses += list(errors**2)
        w = w - scale * 0.05 * 2 * errors @ x / len(x)
        follow = follow - scale * 0.25 * 2 * (follow - w)
        average = (average + follow) / 2
    return w, follow, average, np.mean(losses)


def trainer(callbacks=(), run_dir=None, step_fn=step, **options):
    defaults = {"start": states(), "loss": None, "val_loader": None}
    return toy.trainer(callbacks, run_dir, step_fn=step_fn, **defaults | options)


def test_sharded_states_train_log_evaluate_sample_and_resume(tmp_path):
    def follower_loss(models, batch, key):
        return toy.loss_fn(models["others"][0], batch, key)

    def make():
        callbacks = [
            jaxtrain.LearningRateScheduler(lambda n: 0.5),
            jaxtrain.SampleGenerator(lambda models, *_: [models["fit"]["w"]], 5),
            jaxtrain.EarlyStopping("train/follow/gap", "min"),
            jaxtrain.ThroughputMonitor(),
        ]
        options = {"train": loader, "val_loader": held_out, "loss": follower_loss}
        return trainer(callbacks, tmp_path, mesh=jaxtrain.make_mesh(1, 2), **options)

    loader = jaxtrain.TaskLoader(toy.rows(10), 4, drop_last=False)
    held_out = jaxtrain.TaskLoader(toy.rows(4, seed=1), 4)
    make().fit(steps=2)
    result = make().fit(steps=5)

    batches = [loader.batch(n) for n in range(5)]
    w, follow, average, _ = by_hand(batches, scale=0.5)
    follower = result["others"][0]
    np.testing.assert_allclose(
        [toy.weights(result["fit"]), toy.weights(follower)], [w, follow], 1e-5
    )
    np.testing.assert_allclose(np.load(tmp_path / "samples/step_00000005_0.npy"), w, 1e-5)
    assert follower.frozen["table"].addressable_shards[0].data.shape == (4,)
    assert len(list(tmp_path.glob("checkpoints/frozen-*"))) == 1

    val_loss = np.mean([(row["x"] @ average - row["y"]) ** 2 for row in toy.rows(4, seed=1)])
    ys = np.concatenate([batch["y"][batch["task_id"] >= 0] for batch in batches[2:]])
    expected = {
        ("val/loss", 5): val_loss,
        ("train/epoch_loss", 3): by_hand(batches[:3], scale=0.5)[-1],
        ("train/y", 5): ys.mean(),
        ("train/tokens", 5): 10,
        ("train/lr/fit", 5): 0.025,
        ("train/lr/others/0", 5): 0.125,
    }
    for (key, at), value in expected.items():
        assert toy.logged(tmp_path, key)[at] == pytest.approx(value, 1e-5), key
    assert toy.logged(tmp_path, "perf/rows_per_second") and not toy.logged(tmp_path, "perf/tflops")

    blank = {"w": jnp.zeros(3), "table": jnp.zeros(8)}
    loaded = jaxtrain.load(tmp_path, "best", model={"others": [blank]})["others"][0]
    np.testing.assert_allclose([*loaded["w"], *loaded["table"]], [*average, *range(8)], 1e-5)
    with pytest.raises(ConfigError, match="holds the states fit, others/0"):
        jaxtrain.load(tmp_path, model=blank)


def test_an_iterable_of_tuples_feeds_a_step_that_has_no_loss():
    def step_fn(state, batch):
        x, y = batch
        return plain_descent(state, {"x": x, "y": y})[0], {"size": abs(y).mean()}

    batches = [toy.trainer().loader.batch(n) for n in range(3)]
    history, pairs = toy.History(), [(batch["x"], batch["y"]) for batch in batches]
    run = trainer([history], start=toy.state(), step_fn=step_fn, train=iter(pairs))
    np.testing.assert_allclose(toy.weights(run.fit(steps=3)), by_hand(batches)[0], 1e-5)
    assert history["train/size"][3] == pytest.approx(np.mean([abs(y) for _, y in pairs]))
    assert history["train/examples/default"] == {3: 12}


def plain_descent(state, batch):
    grads = jax.grad(lambda model: toy.loss_fn(model, batch, None).mean())(state.params)
    params = optax.tree.add_scale(state.params, -0.05, grads)
    return state.replace(params=params, step=state.step + 1), {}


@pytest.mark.parametrize("is_by_hand", [False, True])
def test_a_step_that_is_not_finite_is_skipped_whole(is_by_hand):
    rows = toy.rows(24)
    for index in (4, 16, 20):
        rows[index]["y"] = np.float32("nan")
    loader = jaxtrain.TaskLoader(rows, 4, shuffle=False)
    options = {"start": toy.state(), "step_fn": plain_descent} if is_by_hand else {}
    run = trainer(train=loader, max_skipped=2, **options)
    with pytest.raises(jaxtrain.NonFiniteError, match="from step 5 to step 6"):
        run.fit(steps=6)
    w, follow, *_ = by_hand(map(loader.batch, (0, 2, 3)))
    if is_by_hand:
        np.testing.assert_allclose(toy.weights(run.state), w, 1e-5)
    else:
        np.testing.assert_allclose(toy.weights(run.state["others"][0]), follow, 1e-5)
        assert int(run.state["fit"].step) == 6


def returning(change):
    return {"step_fn": lambda states, batch: change(states)}


BY_HAND = {"step_fn": plain_descent}


@pytest.mark.parametrize(
    "options, message",
    [
        ({"callbacks": [jaxtrain.GradientMonitor()]}, "GradientMonitor uses on_before_zero_grad"),
        ({"callbacks": [jaxtrain.EarlyStopping("train/lose")]}, "does not log"),
        ({"callbacks": [jaxtrain.EarlyStopping()], **BY_HAND}, "no metric named loss"),
        ({"callbacks": [jaxtrain.LearningRateScheduler(abs)], **BY_HAND}, "never reads"),
        ({"accumulation": 2}, "give them to jaxtrain.train_step"),
        ({"val_loader": jaxtrain.TaskLoader(toy.rows(4), 4)}, "needs a loss_fn"),
        ({"step_fn": None, "loss": toy.loss_fn}, "for several states, a step_fn"),
        ({"start": {"g": np.zeros(3)}}, "hold a ndarray at g"),
        (returning(lambda states: states), "not the states and a dict"),
        (returning(lambda states: ({"fit": states["fit"]}, {})), "others/0/step was int32"),
        (returning(lambda states: (states, {"logits": np.zeros((4, 2))})), r"shape \(4, 2\)"),
        (returning(lambda states: (states, {"tokens": 1})), "one of jaxtrain's own"),
    ],
)
def test_what_cannot_work_is_said_before_training(options, message):
    if options.get("step_fn") is plain_descent:
        options = {**options, "start": toy.state()}
    began = []
    note = jaxtrain.on("on_train_begin")(began.append)
    with pytest.raises(ConfigError, match=message):
        trainer(**{**options, "callbacks": [*options.get("callbacks", ()), note]}).fit(steps=1)
    assert not began
