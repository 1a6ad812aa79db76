import errno
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxtrain
from jaxtrain.testing import RecordEvents
from jaxtrain.training import run_folder
from jaxtrain.training.checkpoints import folders, store
from jaxtrain.training.checkpoints.layout import saved_steps
from tests.training import toy
from tests.training.resumable import At, arrays, trainer


def best(run_dir):
    return int(store.find(run_dir, "best").name)


def scored(run_dir, *scores, **checkpoint):
    options = {"monitor": "error", "keep_best": 1, "keep_last": 1, **checkpoint}
    return trainer(run_dir, toy.Scripted(*scores), **options)


@pytest.mark.parametrize(
    ("scores", "options", "kept", "winner"),
    [
        ((1, 2, 3), {"every": 1}, [1, 3], 1),
        ((math.nan, 0.5, 0.4, 0.6), {}, [3, 4], 3),
        ((1, 3, 2, 0), {"mode": "max", "keep_best": 2}, [2, 3, 4], 2),
        ((1, 1, 1, 1), {"keep_every": "1 epoch"}, [1, 3, 4], 1),
    ],
)
def test_the_latest_and_the_best_are_kept_by_their_own_rules(
    tmp_path, scores, options, kept, winner
):
    scored(tmp_path, *scores, **options).fit(len(scores))
    assert (saved_steps(tmp_path), best(tmp_path)) == (kept, winner)


def test_the_best_outlives_a_restart_and_a_change_of_monitor(tmp_path, caplog):
    for steps in (2, 3):
        scored(tmp_path, 1, 2, 3).fit(steps)
    assert (saved_steps(tmp_path), best(tmp_path)) == ([1, 3], 1)
    scored(tmp_path, 1, 2, 3, 4, monitor="val/loss").fit(4)
    assert (saved_steps(tmp_path), best(tmp_path)) == ([1, 4], 4)
    assert "now follows val/loss" in caplog.text


def test_a_mistyped_monitor_or_mode_is_refused_before_training(tmp_path):
    made = trainer(tmp_path, monitor="val/los")
    with pytest.raises(jaxtrain.ConfigError, match=r"Did you mean val/loss\? The choices"):
        made.fit(1)
    assert made.step == 0
    with pytest.raises(jaxtrain.ConfigError, match="min or max"):
        trainer(tmp_path, mode="mn")


def test_a_best_logged_ahead_of_a_step_names_a_checkpoint_that_exists(tmp_path):
    early = At("on_fetch_data_end", 1, lambda trainer: trainer.log({"mine": 1}))
    trainer(tmp_path, early, monitor="mine", mode="min", keep_best=1, keep_last=1).fit(3)
    assert (saved_steps(tmp_path), best(tmp_path)) == ([2, 3], 2)


def test_a_best_that_is_in_another_folder_is_forgotten(tmp_path):
    scored(tmp_path / "a", 1, 5).fit(2)
    made = scored(tmp_path / "b", 1, 5, 3, 4, load_best=True)
    made.load_checkpoint(tmp_path / "a")
    made.fit(4)
    assert best(tmp_path / "b") == 3


def test_load_best_gives_the_best_weights_but_a_further_fit_goes_on_from_the_last(tmp_path):
    seen = []
    watch = jaxtrain.on("on_train_batch_end")(lambda t, _: seen.append(toy.weights(t.state)))
    trainer(tmp_path / "plain", watch).fit(3)
    made = scored(tmp_path / "best", 1, 2, 0, load_best=True)
    assert (toy.weights(made.fit(2)) == seen[0]).all()
    assert (toy.weights(made.fit(3)) == seen[2]).all()


def test_checkpoint_k_holds_state_k_though_the_next_step_takes_its_arrays(tmp_path):
    # Taking copies in this run would keep the arrays from being donated.
    trainer(tmp_path / "a", every=1, keep_last=9).fit(4)
    seen = []
    watch = jaxtrain.on("on_train_batch_end")(lambda t, _: seen.append(arrays(t.state)))
    trainer(tmp_path / "b", watch).fit(4)
    reader = trainer(tmp_path / "c")
    for step in range(1, 5):
        reader.load_checkpoint(tmp_path / "a", step)
        assert arrays(reader.state) == seen[step - 1]


def test_saves_go_by_the_clock(tmp_path, monkeypatch):
    made = trainer(tmp_path, every=0, keep_last=9)
    clock = type("Clock", (), {"monotonic": staticmethod(lambda: 240.0 * made.step)})
    monkeypatch.setattr("jaxtrain.training.callbacks.model_checkpoint.time", clock)
    made.fit(7)
    assert saved_steps(tmp_path) == [3, 6, 7]


@pytest.mark.parametrize("steps", [2, 9])
def test_a_save_that_fails_in_the_background_fails_the_run(tmp_path, monkeypatch, steps):
    def full(folder):
        raise OSError(errno.ENOSPC, "No space left on device")

    trainer(tmp_path).fit(1)
    monkeypatch.setattr(folders, "seal", full)
    with pytest.raises(jaxtrain.CheckpointError, match="No space left"):
        trainer(tmp_path, every=1, keep_last=1).fit(steps)
    assert list(tmp_path.glob("checkpoints/*")) == [store.find(tmp_path)]
    assert saved_steps(tmp_path) == [1]


def setting_weights(step, value):
    def action(trainer):
        trainer.state = trainer.state.replace(params={"w": jnp.full(3, value, jnp.float32)})

    return At("on_train_batch_end", step, action)


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_weights_that_overflow_are_never_saved(tmp_path, value):
    with pytest.raises(jaxtrain.NonFiniteError, match="params/w"):
        trainer(tmp_path, setting_weights(2, value), every=1).fit(2)
    assert saved_steps(tmp_path) == [1]


def test_weights_that_give_nan_do_not_push_out_the_checkpoints_before_them(tmp_path):
    with pytest.raises(jaxtrain.NonFiniteError, match="from step 3 to step 7"):
        trainer(tmp_path, setting_weights(2, 1e30), every=1).fit(20)
    assert saved_steps(tmp_path)[0] == 1


def test_save_model_moves_the_weights_alone_and_save_checkpoint_everything(tmp_path):
    def hooks_of(method, name):
        record.events.clear()
        method(tmp_path / name)
        return record.events

    record = RecordEvents(gradient_hooks=False)
    source, target = (trainer(tmp_path / name, record) for name in "ab")
    source.fit(2)
    assert hooks_of(source.save_model, "model") == ["on_save_model"]
    assert hooks_of(source.save_checkpoint, "all") == ["on_save_checkpoint", "on_save_model"]
    moments = arrays(target.state.opt_state)
    assert hooks_of(target.load_model, "model") == ["on_load_model"]
    weights = [arrays((made.state.params, made.state.ema)) for made in (source, target)]
    assert weights[0] == weights[1]
    assert (target.step, arrays(target.state.opt_state)) == (0, moments)
    with pytest.raises(jaxtrain.ConfigError, match="load_model"):
        target.load_checkpoint(tmp_path / "model")
    assert hooks_of(target.load_checkpoint, "all") == ["on_load_model", "on_load_checkpoint"]
    assert (target.step, arrays(target.state)) == (2, arrays(source.state))
    model = jaxtrain.load(tmp_path / "a", model={"w": jnp.zeros(3)})
    assert arrays(model) == arrays(source.state.ema)


def test_twelve_layers_do_not_load_into_sixteen(tmp_path):
    def with_layers(count):
        model = {"layers": [np.zeros(2, np.float32) for _ in range(count)]}
        return toy.trainer(start=jaxtrain.TrainState.create(model, optax.identity()))

    with_layers(12).save_model(tmp_path)
    with pytest.raises(jaxtrain.ConfigError, match="layers/12, layers/13, layers/14, layers/15"):
        with_layers(16).load_model(tmp_path)


def test_random_keys_and_empty_arrays_in_an_optimizer_come_back(tmp_path):
    def with_seed(seed):
        own = (jax.random.key(seed), jnp.zeros(0), jnp.full(2, seed, jnp.bfloat16))
        return toy.trainer(start=toy.state().replace(opt_state=own))

    with_seed(1).save_checkpoint(tmp_path)
    (made := with_seed(2)).load_checkpoint(tmp_path)
    key, empty, half = made.state.opt_state
    assert (key, empty.shape, half.tolist()) == (jax.random.key(1), (0,), [1, 1])


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "checkpoint.json"])
def test_files_of_someone_else_are_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    made = trainer(tmp_path)
    with pytest.raises(jaxtrain.ConfigError, match="Choose"):
        made.save_model(tmp_path) if name == "checkpoint.json" else made.fit(1)
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [(name, '{"mine": 1}')]


def test_a_saved_model_is_replaced_unless_a_file_was_put_into_it(tmp_path):
    made = toy.trainer()
    made.save_model(tmp_path)
    made.save_model(tmp_path)
    (tmp_path / "notes.txt").touch()
    with pytest.raises(jaxtrain.ConfigError, match="would delete"):
        made.save_model(tmp_path)


def test_a_second_trainer_leaves_a_locked_run_alone(tmp_path):
    with run_folder.claim(tmp_path), pytest.raises(jaxtrain.CheckpointError, match="locked"):
        trainer(tmp_path).fit(1)
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["run.json"]


def test_evaluating_a_blank_state_beside_a_trained_run_gets_a_warning(tmp_path, caplog):
    first = toy.trainer(run_dir=tmp_path)
    blank = first.evaluate()
    first.fit(steps=2)
    trained = first.evaluate()
    assert "load_model" not in caplog.text
    second = toy.trainer(run_dir=tmp_path)
    assert second.evaluate() == blank and "load_model" in caplog.text
    caplog.clear()
    second.load_model(second.run_dir)
    assert second.evaluate() == trained != blank and "load_model" not in caplog.text


def test_a_model_of_bare_shapes_is_enough_to_load(tmp_path):
    def build():
        rngs = nnx.Rngs(0)
        return nnx.Sequential(nnx.Linear(3, 1, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))

    def loss(model, batch, key):
        return (model(batch["x"])[:, 0] - batch["y"]) ** 2

    start = jaxtrain.TrainState.create(build(), jaxtrain.optimizer("sgd", 0.1))
    trained = toy.trainer(run_dir=tmp_path, start=start, loss=loss).fit(steps=2).model
    loaded = jaxtrain.load(tmp_path, model=nnx.eval_shape(build))
    np.testing.assert_array_equal(loaded(np.eye(3)), trained(np.eye(3)))
