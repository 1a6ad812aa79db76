"""From Python, a usual slip gives the right result or an error, and destroys nothing."""

import random

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxtrain
from jaxtrain.errors import ConfigError, DataError

X = np.arange(16, dtype="float32")


def loss_fn(model, batch, key):
    errors = (model["w"] - batch["x"]) ** 2
    return jaxtrain.Loss(errors, metrics={"accuracy": errors < 9, "spread": errors})


def trainer(x=X, state=None, callbacks=(), **options):
    state = state or jaxtrain.TrainState.create({"w": jnp.zeros(())}, optax.sgd(0.05))
    loader = x if isinstance(x, list) else jaxtrain.TaskLoader({"x": x}, 4)
    return jaxtrain.Trainer(state, loss_fn, loader, loader, list(callbacks), **options)


def test_a_monitor_knows_its_direction_or_asks_for_it():
    modes = {
        "val/accuracy": "max",
        "val/f1/loss": "max",
        "val/loss/f1": "min",
        "train/g/mse": "min",
    }
    for kind in (jaxtrain.ModelCheckpoint, jaxtrain.EarlyStopping, jaxtrain.ReduceLROnPlateau):
        assert {key: kind(monitor=key).mode for key in modes} == modes
    with pytest.raises(ConfigError, match="Set its mode"):
        trainer(callbacks=[jaxtrain.EarlyStopping("val/spread")]).fit(steps=1)


def test_a_stored_run_ranks_as_it_did(tmp_path):
    for steps, mode in ((4, "min"), (8, None)):
        policy = jaxtrain.ModelCheckpoint(monitor="val/accuracy", mode=mode)
        trainer(callbacks=[policy], run_dir=tmp_path).fit(steps=steps)
    assert (policy.mode, policy.best_steps) == ("min", [4])


def test_a_regression_has_no_perplexity():
    assert "val/perplexity" not in trainer().evaluate()


@pytest.mark.parametrize("as_source", [lambda x: x, lambda x: [{"x": x[:8]}, {"x": x[8:]}]])
def test_other_data_in_the_same_folder_is_refused(tmp_path, as_source):
    trainer(as_source(X), run_dir=tmp_path).fit(steps=2)
    with pytest.raises(ConfigError, match="rows hold other values"):
        trainer(as_source(X + 1), run_dir=tmp_path).fit(steps=2)
    assert trainer(as_source(X * (1 + 1e-7)), run_dir=tmp_path).fit(steps=3).step == 3


def test_a_trained_state_with_no_steps_left_is_refused():
    state = trainer().fit(epochs=2)
    with pytest.raises(ConfigError, match="has taken 8 steps"):
        trainer(state=state).fit(epochs=1)


def test_the_weights_alone_never_replace_a_checkpoint(tmp_path):
    (one := trainer(run_dir=tmp_path)).fit(steps=2)
    with pytest.raises(ConfigError, match="optimizer's state"):
        one.save_model(tmp_path / "checkpoints/2")
    assert trainer(run_dir=tmp_path).fit(steps=3).step == 3


def test_runs_that_share_a_folder_of_samples_keep_their_own(tmp_path):
    for name, steps in (("a", 1), ("b", 1), ("a", 2), ("b", 2)):
        samples = jaxtrain.SampleGenerator(lambda *_, name=name: [name], sample_dir=tmp_path / "s")
        trainer(callbacks=[samples], run_dir=tmp_path / name).fit(steps=steps)
    for name, folder in (("a", "s"), ("b", "s/b")):
        texts = [file.read_text().split()[-1] for file in (tmp_path / folder).glob("step_*")]
        assert texts == [name] * 2


def test_a_hook_that_asks_for_the_loss_gets_it():
    losses = []

    class Own(jaxtrain.Callback):
        def on_train_batch_end(self, trainer, loss):
            losses.append(float(loss))

    attached = jaxtrain.on("on_train_batch_end")(lambda trainer, loss: losses.append(float(loss)))
    (one := trainer(callbacks=[Own(), attached])).fit(steps=1)
    assert losses == [float(one.metrics["loss"])] * 2


@pytest.mark.parametrize("value", [2**31, -(2**31) - 1])
def test_integers_that_would_wrap_are_refused(value):
    with pytest.raises(DataError, match=r"'x' has values.*32 bits"):
        trainer(np.full(8, value), sanity_batches=0).fit(steps=1)
    with pytest.raises(DataError, match="32 bits"):
        trainer(np.full(8, value)).evaluate()


def test_a_step_whose_first_update_fails_is_skipped_whole():
    def step_fn(state, batch):
        state, _ = jaxtrain.train_step(state, {"x": batch["x"] * jnp.nan}, loss_fn=loss_fn)
        return jaxtrain.train_step(state, batch, loss_fn=loss_fn)

    one = trainer(step_fn=step_fn, max_skipped=2)
    with pytest.raises(jaxtrain.NonFiniteError):
        one.fit(steps=4)
    assert one.state.params["w"] == 0


def test_a_datasets_own_draws_follow_the_seed_and_the_step():
    torch = pytest.importorskip("torch")

    class Noise:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return {"x": np.array([random.random(), np.random.rand(), torch.rand(()).item()])}

    def draws(seed, step):
        return jaxtrain.TaskLoader(Noise(), 4, seed=seed).batch(step)["x"]

    before, first = random.getstate(), draws(0, 0)
    assert random.getstate() == before
    Noise()[0]
    assert (draws(0, 0) == first).all()
    assert not np.isin(draws(1, 0), first).any() and not np.isin(draws(0, 1), first).any()
