import importlib.metadata
import os
import re
import tomllib
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

from jaxtrain.cli import cpu, gpus, runtime
from jaxtrain.config.schema import Config
from jaxtrain.core.target import building_for
from jaxtrain.recipes.assembly import compute_dtype
from tests.targets import CPU, H100, T4, TPU


@pytest.mark.parametrize(
    "target, dtype", [(CPU, None), (T4, None), (H100, jnp.bfloat16), (TPU, jnp.bfloat16)]
)
def test_automatic_precision(target, dtype):
    with building_for(target):
        assert compute_dtype(Config()) is dtype


def test_cpu_tuning_never_applies_to_an_accelerator(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cuda,cpu")
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    monkeypatch.setattr(cpu, "keep_freed_memory", pytest.fail)
    assert runtime.tune_cpu(Config()).cpu.devices is None


@pytest.mark.parametrize("lora, stored, devices", [(None, None, 4), ({}, None, 1), ({}, 2, 2)])
def test_a_new_lora_run_takes_one_cpu_device(monkeypatch, lora, stored, devices):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    monkeypatch.setattr(cpu, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(cpu, "usable_cores", lambda: 4)
    monkeypatch.setattr(jax.config, "update", lambda name, value: None)
    config = Config(model={"lora": lora}, data={"batch_size": 8}, cpu={"devices": stored})
    assert runtime.tune_cpu(config).cpu.devices == devices


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the hint is for JAX on a CPU")
@pytest.mark.parametrize("has_card", [False, True])
def test_an_unused_nvidia_card_gets_the_install_line(monkeypatch, tmp_path, caplog, has_card):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(jax.config, "update", lambda name, value: None)
    monkeypatch.setattr(gpus, "_NVIDIA_SIGNS", [tmp_path if has_card else tmp_path / "none"])
    runtime.start_jax()
    assert (f'pip install "jax[cuda12]=={jax.__version__}"' in caplog.text) == has_card


@pytest.mark.parametrize(
    "cudnns, platform, said",
    [([13], "cpu", '"jax[cuda13]==1"'), ([12, 13], "gpu", "jaxtrain[cuda13]"), ([12], "gpu", "")],
)
def test_the_advice_goes_with_pytorchs_cuda(monkeypatch, caplog, cudnns, platform, said):
    installed = {"jax": "1", **{f"nvidia-cudnn-cu{major}": "9" for major in cudnns}}
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(gpus, "has_card", lambda: True)
    monkeypatch.setattr(gpus, "_version", installed.get)
    gpus.warn_of_a_wrong_installation(platform)
    assert said in caplog.text and bool(said) == bool(caplog.text)


def test_there_is_an_extra_for_each_cuda_and_it_keeps_the_cap_on_jax():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for name in ("cuda12", "cuda13"):
        assert project["optional-dependencies"][name] == [f"jax[{name}]"]
        assert name in importlib.metadata.metadata("jax").get_all("Provides-Extra")
    assert any(re.fullmatch(r"jax>=.*,<.*", line) for line in project["dependencies"])


@pytest.mark.parametrize("has_card, platforms", [(False, "cpu"), (True, None)])
def test_a_cuda_plugin_without_a_card_leaves_the_cpu_tuned(monkeypatch, has_card, platforms):
    monkeypatch.setenv("JAX_PLATFORMS", "")
    monkeypatch.setattr(gpus, "_plugins", lambda: ["jax_plugins.xla_cuda12"])
    monkeypatch.setattr(gpus, "has_card", lambda: has_card)
    gpus.choose_cpu_without_a_card()
    assert (os.environ["JAX_PLATFORMS"] or None) == platforms
