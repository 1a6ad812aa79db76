"""`train.accumulation: null`. A CPU's compiler and devices stand in for a card's."""

import dataclasses
import json
import math
import re

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxtrain
from jaxtrain.config.sources import read_settings, resolve
from jaxtrain.core.target import building_for
from jaxtrain.models.attention import trial
from jaxtrain.models.attention.attend import attention
from jaxtrain.models.attention.kernels import Kernel
from jaxtrain.recipes import assembly, fitting
from jaxtrain.recipes.bare_steps import BareSteps
from jaxtrain.recipes.building import make_recipe
from tests.targets import T4

SETTINGS = [
    *("tokenizer.kind=byte", "data.seq_len=64", "data.batch_size=16", "data.val_fraction=0.1"),
    *("model={d_model: 16, num_heads: 2, num_layers: 1}", "mesh.data=1", "samples.every=0"),
    *("train={tensorboard: false, log_every: 1}", "optimizer.schedule=constant"),
]


@given(
    rows=st.integers(1, 2048),
    fixed=st.integers(0, 500),
    per_row=st.floats(0.01, 200),
    power=st.sampled_from([0.5, 1, 2]),
    refused_from=st.sampled_from([1000.5, 5000, math.inf]),
)
def test_the_search_finds_the_first_count_that_fits(rows, fixed, per_row, power, refused_from):
    counts, asked = [count for count in range(1, rows + 1) if rows % count == 0], []

    def need(count):
        asked.append(count)
        size = 100 + fixed + per_row * (rows / count) ** power
        return size if size < refused_from else math.inf

    found, calls = fitting.fewest_that_fit(counts, need, 1000, 100), len(asked)
    assert len(set(asked)) == calls
    assert found == next((count for count in counts if need(count) <= 1000), None)
    assert calls <= 5 or power != 1 or refused_from < math.inf


@pytest.fixture
def text(tmp_path):
    words = np.random.default_rng(0).choice(["one", "two", "three", "four"], 3000)
    (file := tmp_path / "text.txt").write_text(" ".join(words))
    return file


def job(text, *more):
    return make_recipe(resolve(read_settings(None, str(text), [*SETTINGS, *more])))


def card_that_holds(text, count):
    """A card with just enough memory for `count` microbatches."""
    with building_for(T4):
        size = BareSteps(*job(text), jaxtrain.make_mesh(1)).peak_bytes(count)
    return dataclasses.replace(T4, memory=math.ceil(size / fitting.USABLE_SHARE) + 1)


def microbatches(result):
    return int(re.search(r"in (\d+) microbatch", result.err)[1])


def test_a_run_takes_the_fewest_that_fit_and_keeps_them_on_the_same_card(
    command, logged, text, tmp_path, monkeypatch
):
    run, on_cpu = tmp_path / "run", tmp_path / "on_cpu"
    usual = ["--data", text, *SETTINGS]
    small, tried = card_that_holds(text, 4), []
    real_trial = trial.try_kernel

    def noting(kernel, shape, *, timed):
        tried.append(shape.rows)
        return real_trial(kernel, shape, timed=False)

    monkeypatch.setitem(trial.FUSED, "gpu", {"fused": Kernel(attention)})
    monkeypatch.setattr(trial, "try_kernel", noting)
    monkeypatch.setattr("jaxtrain.core.kernel_choices.may_time", lambda: False)
    with building_for(small):
        assert microbatches(command(*usual, f"run_dir={run}", "train.steps=2")) == 4
        assert tried == [4]
    with building_for(dataclasses.replace(small, memory=2 * small.memory)):
        resumed = command(*usual, f"run_dir={run}", "train.steps=3")
        assert microbatches(resumed) == 4 and "Compiling" not in resumed.err
        scores = json.loads(command("eval", run, "--json").out)
    assert scores["val/loss"] == pytest.approx(logged(run, "val/loss")[3], abs=1e-5)
    with building_for(dataclasses.replace(T4, kind="Larger", memory=2**34)):
        assert microbatches(command(*usual, f"run_dir={run}", "train.steps=4")) == 1

    command(*usual, f"run_dir={on_cpu}", "train.steps=4")
    assert logged(run, "train/loss") == pytest.approx(logged(on_cpu, "train/loss"), abs=1e-4)


def test_a_kept_choice_holds_only_for_the_settings_that_it_was_made_for(text, monkeypatch):
    mesh, (config, recipe) = jaxtrain.make_mesh(1), job(text)
    monkeypatch.setattr(fitting, "has_own_weights", lambda config: True)
    with building_for(dataclasses.replace(T4, memory=1000)):
        count, kept = fitting.choose_accumulation(config, recipe, mesh)
        monkeypatch.setattr(fitting.run_files, "read_record", lambda *_, **__: kept)
        assert fitting.kept_accumulation(config, mesh) == count == 16
        assert fitting.kept_accumulation(config.changed(model={"remat": True}), mesh) is None
        assert fitting.kept_accumulation(config, jaxtrain.make_mesh(2)) is None


@pytest.mark.parametrize("error", [ValueError("No."), RuntimeError("RESOURCE_EXHAUSTED in vmem")])
def test_a_kernel_that_does_not_compile_is_passed_over_while_fitting(text, monkeypatch, error):
    def broken(q, k, v, **options):
        raise error

    monkeypatch.setitem(trial.FUSED, "gpu", {"broken": Kernel(broken)})
    monkeypatch.setattr("jaxtrain.core.kernel_choices.kept", {})
    with building_for(dataclasses.replace(T4, memory=2**34)):
        assert fitting.choose_accumulation(*job(text), jaxtrain.make_mesh(1))[0] == 1


def test_a_job_that_cannot_fit_is_tried_with_one_row_and_a_warning(text, caplog):
    with building_for(dataclasses.replace(T4, memory=1000)):
        assert fitting.choose_accumulation(*job(text), jaxtrain.make_mesh(2))[0] == 8
    assert "even 8 microbatches may not fit" in caplog.text


def test_a_batch_fn_never_gets_a_bare_state_in_a_run(text):
    config, recipe = job(text)
    recipe = dataclasses.replace(recipe, batch_fn=pytest.fail)
    with building_for(dataclasses.replace(T4, memory=1000)):
        assert fitting.choose_accumulation(config, recipe, jaxtrain.make_mesh(1))[0] == 1


@pytest.mark.parametrize("sizes", [(2, 1, 1), (1, 2, 2)])
def test_the_planned_step_is_the_trainers_own(text, tmp_path, sizes):
    config, recipe = job(text, f"run_dir={tmp_path / 'run'}", "optimizer.schedule=cosine")
    mesh = jaxtrain.make_mesh(*sizes)
    with building_for(T4):
        steps = BareSteps(config, recipe, mesh)
        steps.compiled(2)
        trainer = assembly.make_trainer(config, recipe, mesh, 2)
        real = trainer.train_step.trace(trainer.state, trainer.loader.batch(0)).lower().as_text()
    assert list(steps._compiled) == [real]
    held = (x.addressable_shards[0].data.nbytes for x in jax.tree.leaves(trainer.state))
    assert steps.state_bytes == sum(held)
