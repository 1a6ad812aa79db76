"""The short examples, each against something that it does not compute itself."""

import json
import shutil
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxtrain
from examples import (
    linen_loop,
    nnx_classifier,
    pmap_step,
    scan_steps,
    stateful_callback,
    vmap_seeds,
)


def test_the_classifier_is_as_accurate_as_it_logs_and_predicts_row_by_row(tmp_path, logged):
    model = nnx_classifier.main(tmp_path)
    rows = nnx_classifier.rings(200, seed=1)
    x, labels = (np.array([row[key] for row in rows]) for key in ("x", "label"))
    forward = jax.jit(lambda model, x: model(x))
    logits = np.asarray(forward(model, x))
    accuracy = (logits.argmax(-1) == labels).mean()
    assert accuracy > 0.9
    assert logged(tmp_path, "val/accuracy")[128] == pytest.approx(accuracy)
    # Dropout, or the statistics of the batch at hand, would make these differ.
    np.testing.assert_allclose(forward(model, x[:1]), logits[:1], atol=1e-4)


def test_the_linen_model_learns_its_function_and_its_inputs_statistics():
    variables = linen_loop.main(steps=150)
    assert variables["batch_stats"]["BatchNorm_0"]["mean"] == pytest.approx(10, abs=0.15)
    said = linen_loop.Regressor().apply(variables, np.array([[9.0], [10.0], [11.0]]), train=False)
    np.testing.assert_allclose(said, [1, 0, 1], atol=0.2)


def test_each_seed_under_vmap_is_the_run_of_that_seed_alone():
    losses = vmap_seeds.main(seeds=3, steps=10)
    assert len(set(losses[-1])) == 3
    state, step = vmap_seeds.create(2), jaxtrain.make_train_step(vmap_seeds.loss_fn)
    for expected in losses[:, 2]:
        state, metrics = step(state, vmap_seeds.BATCH)
        assert metrics["loss"] == pytest.approx(expected, rel=1e-3)


def test_scanned_epochs_are_plain_gradient_descent():
    loader, weights = scan_steps.make_loader(), np.zeros(3)
    for batch in map(loader.batch, range(2 * len(loader))):
        weights -= 0.02 * 2 * (batch["x"] @ weights - batch["y"]) @ batch["x"] / 16
    np.testing.assert_allclose(scan_steps.main(epochs=2).model["w"], weights, rtol=1e-5)


def test_pmap_learns_to_add():
    np.testing.assert_allclose(pmap_step.main().kernel[...], np.ones((4, 1)), atol=1e-2)


def test_the_callbacks_mean_covers_the_epochs_before_a_restart(tmp_path):
    ends = []
    for epochs in (1, 2):
        state, mean = stateful_callback.main(epochs, tmp_path)
        ends.append(float(state.params["centre"]))
    assert mean["centre"] == pytest.approx(np.mean(ends)) != ends[-1]


def test_the_recipe_takes_its_own_keys_from_the_folder_that_holds_it(
    command, tmp_path, monkeypatch
):
    for file in Path(scan_steps.__file__).parent.glob("own_recipe.*"):
        shutil.copy(file, tmp_path)
    monkeypatch.chdir(tmp_path)
    # Like the installed command, and unlike `python -m`, without the working directory.
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    keys = ["recipe_args.frequency=2", "train={steps: 120, tensorboard: false}", "mesh.data=1"]
    command("--config", "own_recipe.yaml", *keys)
    assert json.loads(command("eval", "runs/own_recipe", "--json").out)["val/loss"] < 0.01
    said = command("generate", "runs/own_recipe", "--prompt", 0.25).out
    assert float(said.removeprefix("f(0.25) = ")) == pytest.approx(np.sin(2 * 0.25), abs=0.1)
