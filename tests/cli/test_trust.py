"""A run's folder cannot make a command run code."""

import os
import shutil
import sys
from pathlib import Path

import pytest

import jaxtrain
from jaxtrain.config.sources import read_stored
from jaxtrain.errors import ConfigError

HELPER = """
import pathlib, jaxtrain
pathlib.Path("ran").touch()
def make(config):
    return jaxtrain.lm_recipe(config)
"""
KEYS = ["model={d_model: 16, num_heads: 2, num_layers: 1}", "tokenizer.kind=byte"]
KEYS += ["train.steps=1", "samples.every=0", "data={batch_size: 4, seq_len: 8}"]


def forget():
    sys.modules.pop("helper", None)
    Path("ran").unlink(missing_ok=True)


@pytest.fixture(scope="module")
def project(command, tmp_path_factory):
    folder, before = tmp_path_factory.mktemp("project"), os.getcwd()
    (folder / "helper.py").write_text(HELPER)
    (folder / "a.txt").write_text("Some words. " * 20)
    os.chdir(folder)
    try:
        command("--data", "a.txt", "run_dir=run", "recipe=helper:make", *KEYS)
        forget()
    finally:
        os.chdir(before)
    return folder


@pytest.fixture
def downloaded(project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "downloaded"))
    yield
    forget()


@pytest.mark.parametrize(
    "arguments",
    [
        ["generate", "run", "--max-new-tokens", "1"],
        ["eval", "run"],
        ["export", "run", "--out", "out"],
        ["inspect", "run"],
        ["train", "run_dir=run"],
        ["train", "--config", "run/config.yaml"],
        ["train", "--data", "a.txt", "model.pretrained=run", *KEYS],
    ],
)
def test_a_downloaded_runs_code_is_run_only_on_request(command, downloaded, arguments):
    error = command(*arguments, status=2).err
    assert "helper:make" in error and "--trust-code" in error and not Path("ran").exists()
    command(*arguments, "--trust-code")
    assert Path("ran").exists()


def test_load_asks_too(downloaded, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(ConfigError, match="trust_code=True"):
        jaxtrain.load("run")
    assert not Path("ran").exists()
    assert jaxtrain.load("run", trust_code=True).config.d_model == 16


def test_a_run_that_the_user_made_opens_wherever_it_is(command, project, tmp_path, monkeypatch):
    monkeypatch.chdir(project)
    command("eval", shutil.copytree("run", tmp_path / "moved"))
    forget()


def test_an_installed_function_cannot_be_named(command, downloaded):
    Path("run/run-record.json").unlink()
    text = Path("run/config.yaml").read_text()
    Path("run/config.yaml").write_text(text.replace("helper:make", "builtins:print"))
    assert "builtins:print" in command("generate", "run", status=2).err


def test_a_fine_tune_of_a_users_recipe_gets_the_rate_of_one(
    command, project, tmp_path, monkeypatch
):
    monkeypatch.chdir(project)
    keys = ["recipe=helper:make", "model.pretrained=run", f"run_dir={tmp_path}/tuned"]
    command("--data", "a.txt", *keys, *KEYS)
    forget()
    assert read_stored(tmp_path / "tuned").optimizer.lr == 5e-5
