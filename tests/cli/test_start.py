"""What a new run compiles, and when."""

import importlib
import threading

import jax
import pytest

MODULE = """
import jax, numpy as np, jaxtrain

class Peek(jaxtrain.Callback):
    def on_after_backward(self, trainer):
        pass

def load(state, name):
    frozen = jax.tree.map(lambda x: jax.device_put(np.float32(3), x.sharding), state.frozen)
    return state.replace(frozen=frozen)

def make(config, peeks=False, is_wrong=False):
    def loss_fn(model, batch, key, train):
        if is_wrong and train:
            raise ZeroDivisionError
        return (model["w"] + model["fixed"] - batch["x"]) ** 2

    @jaxtrain.on("on_exception")
    def note(trainer, error):
        errors.append(error)

    rows = {"points": [{"x": np.float32(1)}] * 8}
    return jaxtrain.Recipe(
        lambda key: {"w": np.float32(0), "fixed": np.float32(0)}, loss_fn, rows, rows,
        trainable="w", pretrained_fn=load, callbacks=[note, *[Peek()] * peeks],
    )

errors = []
"""


@pytest.fixture
def train(command, tmp_path, monkeypatch):
    """Gives the programs that the run compiled, each with whether the main thread did."""
    (tmp_path / "starter.py").write_text(MODULE)
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights" / "config.json").write_text("{}")
    monkeypatch.chdir(tmp_path)
    compiled = []

    def note(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration"):
            compiled.append((fun_name, threading.current_thread() is threading.main_thread()))

    def run(*keys):
        usual = "recipe=starter:make", "run_dir=run", "train.steps=2", "train.log_every=1"
        command(*usual, "data.batch_size=4", *keys)
        return compiled

    jax.monitoring.register_event_duration_secs_listener(note)
    yield run
    jax.monitoring.unregister_event_duration_listener(note)


@pytest.mark.parametrize(("keys", "first_loss"), [((), 1), (("model.pretrained=weights",), 4)])
def test_the_step_is_compiled_once_beside_the_rest_of_the_start(
    train, logged, tmp_path, keys, first_loss
):
    assert [main for name, main in train(*keys) if "train_step" in name] == [False]
    assert logged(tmp_path / "run", "train/loss")[1] == first_loss


def test_a_run_that_steps_in_halves_never_compiles_the_whole(train):
    names = " ".join(name for name, _ in train("recipe_args.peeks=true"))
    assert "compute_gradients" in names and "train_step" not in names


def test_an_error_in_the_step_is_raised_where_the_hooks_see_it(train):
    with pytest.raises(ZeroDivisionError):
        train("recipe_args.is_wrong=true")
    assert [type(error) for error in importlib.import_module("starter").errors] == [
        ZeroDivisionError
    ]
