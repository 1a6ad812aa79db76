import jax
import jax.numpy as jnp
import pytest

from jaxtrain.cli import cpu, runtime
from jaxtrain.config.schema import Config
from jaxtrain.recipes.assembly import compute_dtype


@pytest.mark.parametrize(
    "platform, dtype", [("cpu", None), ("gpu", jnp.bfloat16), ("tpu", jnp.bfloat16)]
)
def test_automatic_precision(monkeypatch, platform, dtype):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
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
    monkeypatch.setattr(cpu, "keep_freed_memory", lambda largest_mb: None)
    monkeypatch.setattr(cpu, "usable_cores", lambda: 4)
    monkeypatch.setattr(jax.config, "update", lambda name, value: None)
    config = Config(model={"lora": lora}, data={"batch_size": 8}, cpu={"devices": stored})
    assert runtime.tune_cpu(config).cpu.devices == devices


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the hint is for JAX on a CPU")
@pytest.mark.parametrize("has_card", [False, True])
def test_an_unused_nvidia_card_gets_the_install_line(monkeypatch, tmp_path, caplog, has_card):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(jax.config, "update", lambda name, value: None)
    monkeypatch.setattr(runtime, "_NVIDIA_SIGNS", [tmp_path if has_card else tmp_path / "none"])
    runtime.start_jax()
    assert ("jax[cuda12]" in caplog.text) == has_card
