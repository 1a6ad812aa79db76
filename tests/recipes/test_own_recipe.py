import json
import sys

import numpy as np
import pytest

import jaxtrain

MODULE = """
import jax, numpy as np, jaxtrain

def make(config, slope, validate=True):
    rows = [{"x": x, "y": slope * x} for x in np.linspace(-1, 1, 32, dtype="float32")]
    return jaxtrain.Recipe(
        lambda key: {"w": jax.random.normal(key, ())},
        lambda model, batch, key: (model["w"] * batch["x"] - batch["y"]) ** 2,
        {"line": rows},
        {"line": rows[:5]} if validate else None,
        lambda model, prompts, key: [f"{p if isinstance(p, str) else p['x']}: {model['w']:.1f}"
                                     for p in prompts],
    )
"""


@pytest.fixture
def train(command, tmp_path, monkeypatch):
    (tmp_path / "fit_line.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    keys = ["recipe=fit_line:make", "run_dir=run", "train={log_every: 1, tensorboard: false}"]
    keys += ["optimizer={name: sgd, lr: 0.9, weight_decay: 0}", "train.eval_every=0"]
    keys += ["checkpoint={every: 0, keep_best: 0}"]
    yield lambda *more, status=0: command(*keys, *more, status=status)
    sys.modules.pop("fit_line", None)


def test_a_users_recipe_trains_evaluates_generates_and_loads(command, train):
    train("recipe_args.slope=3", "train.steps=30")
    weight = float(jaxtrain.load("run")["w"])
    assert weight == pytest.approx(3, abs=0.01)
    expected = np.mean(((weight - 3) * np.linspace(-1, 1, 32)[:5]) ** 2)
    results = json.loads(command("eval", "run", "--json").out)
    assert results["val/loss"] == pytest.approx(expected, abs=1e-7)
    assert command("generate", "run", "--prompt", "w", "--num-samples", 2).out == "w: 3.0\n" * 2
    assert command("generate", "run").out == "-1.0: 3.0\n"


def test_a_misspelt_recipe_argument_is_named(train):
    assert "mean slope" in train("recipe_args.slop=3", status=2).err


def test_a_warm_up_longer_than_the_run_is_the_same_whatever_the_accumulation(
    command, train, logged, tmp_path
):
    keys = ["recipe_args={slope: 3, validate: false}", "optimizer.warmup_steps=100"]
    for count in (1, 2):
        train(*keys, "train.steps=5", f"train.accumulation={count}", f"run_dir={count}")
        rates = logged(tmp_path / str(count), "train/lr")
        assert rates == pytest.approx({step: 0.009 * step for step in range(1, 6)})
    assert "no validation data" in command("eval", "1", status=2).err
