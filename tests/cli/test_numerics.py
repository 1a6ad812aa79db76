"""`train.precision` and `train.deterministic`, as far as a machine without a GPU can show them."""

import os
import subprocess
import sys

import jax
import pytest

from jaxtrain.core import tuning
from jaxtrain.core.target import building_for
from jaxtrain.errors import ConfigError
from jaxtrain.training import determinism, distributed
from tests.targets import H100

FIXED_ORDER, AUTOTUNING = "--xla_gpu_exclude_nondeterministic_ops", "--xla_gpu_autotune_level"
SHARING = "--xla_gpu_shard_autotuning"
MODULE = """
import os, re, jax, numpy as np, jaxtrain

precisions, flags, caches = set(), [], []

def note_precisions():
    '''Those that a product traced at this point would have on a GPU and on a TPU.'''
    for platform in ("cuda", "tpu"):
        lowered = jax.jit(lambda x: x @ x).trace(np.eye(2)).lower(lowering_platforms=(platform,))
        precisions.update(re.findall(r"precision = \\[(\\w+)", lowered.as_text()) or ["DEFAULT"])

def loss_fn(model, batch, key):
    note_precisions()
    return (model["w"] - batch["x"]) ** 2

def sample_fn(model, prompts, key):
    note_precisions()
    return prompts

def make(config):
    flags.append(os.environ.get("XLA_FLAGS", ""))
    caches.append(jax.config.jax_persistent_cache_enable_xla_caches)
    rows = {"points": [{"x": np.float32(1)}] * 8}
    return jaxtrain.Recipe(lambda key: {"w": np.float32(0)}, loss_fn, rows, rows, sample_fn)
"""


@pytest.fixture
def train(command, tmp_path, monkeypatch):
    (tmp_path / "watcher.py").write_text(MODULE)
    monkeypatch.chdir(tmp_path)
    jax.devices()  # XLA reads the suite's own flags, and not those that a test sets.
    keys = ["recipe=watcher:make", "run_dir=run", "optimizer={name: sgd, schedule: constant}"]
    keys += ["train={steps: 1, tensorboard: false}", "samples.every=0"]
    yield lambda *more, status=0: command(*keys, *more, status=status)
    sys.modules.pop("watcher", None)


@pytest.mark.parametrize(
    "precision, expected", [("float32", "HIGHEST"), ("tf32", "HIGH"), ("bfloat16", "DEFAULT")]
)
def test_each_command_lowers_products_in_the_runs_precision(command, train, precision, expected):
    train(f"train.precision={precision}")
    seen = sys.modules["watcher"].precisions
    assert seen == {expected}
    for arguments in (["eval", "run"], ["generate", "run", "--prompt", "a"]):
        seen.clear()
        command(*arguments)
        assert seen == {expected}


def test_an_overruled_precision_in_the_environment_is_named(train, monkeypatch):
    monkeypatch.setenv("JAX_DEFAULT_MATMUL_PRECISION", "bfloat16")
    assert "PRECISION=bfloat16 is not used" in train("train.precision=fp32").err


def test_a_resume_on_a_gpu_promises_no_more_than_holds(train, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")
    train()
    assert "rounding" not in train("train.steps=2").err
    train("train.steps=3", "train.deterministic=true")
    *before, flags = sys.modules["watcher"].flags
    assert before == ["", ""] and flags == f"{FIXED_ORDER}=true {AUTOTUNING}=0"

    monkeypatch.setattr(determinism, "_gpu_has_started", lambda: True)
    assert "too late" in train("train.steps=4", status=2).err
    assert "rounding varies" in train("train.steps=4", "train.deterministic=false").err
    monkeypatch.setenv("XLA_FLAGS", flags)
    said = train("train.steps=5", "train.deterministic=true").err
    assert "Resuming" in said and "rounding" not in said


def test_a_deterministic_run_takes_no_kernel_that_another_run_has_timed(train, monkeypatch):
    train()
    train("train.steps=2", "train.deterministic=true")
    assert ["autotune" in caches for caches in sys.modules["watcher"].caches] == [True, False]
    monkeypatch.setenv("XLA_FLAGS", FIXED_ORDER)  # From Python, there is only this.
    with building_for(H100):
        assert tuning.compiler_options()["xla_gpu_per_fusion_autotune_cache_dir"] == ""


@pytest.mark.parametrize(
    "given, flags, is_cached",
    [
        ("", f"{SHARING}=false", True),
        ("--xla_dump_to=dump", f"--xla_dump_to=dump {SHARING}=false", True),
        (f"{SHARING}=true", f"{SHARING}=true", False),
        ("flags.txt", "flags.txt", False),
    ],
)
def test_no_process_waits_for_one_that_has_its_program_cached(monkeypatch, given, flags, is_cached):
    settings, at_joining = {"jax_enable_compilation_cache": True}, []
    launch = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    for name, value in (launch | {"XLA_FLAGS": given}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax.config, "update", settings.__setitem__)
    monkeypatch.setattr(distributed, "_keep_cpu_traffic_on", lambda host: None)
    monkeypatch.setattr(
        jax.distributed, "initialize", lambda **_: at_joining.append(os.environ["XLA_FLAGS"])
    )
    distributed.init_distributed()
    assert (at_joining, settings["jax_enable_compilation_cache"]) == ([flags], is_cached)


@pytest.mark.parametrize(
    "given, added",
    [
        ("--xla_dump_to=dump", f" {FIXED_ORDER}=true {AUTOTUNING}=0"),
        (f"{FIXED_ORDER} {AUTOTUNING}=4 {AUTOTUNING}=0", ""),
        (f"--xla_gpu_load_autotune_results_from=tuned {AUTOTUNING}=4", f" {FIXED_ORDER}=true"),
    ],
)
def test_the_users_flags_are_kept(monkeypatch, given, added):
    monkeypatch.setenv("XLA_FLAGS", given)
    monkeypatch.setattr(determinism, "_gpu_has_started", lambda: False)
    determinism.make_repeatable()
    assert os.environ["XLA_FLAGS"] == given + added


@pytest.mark.parametrize("given", [f"{FIXED_ORDER}=false", f"{AUTOTUNING}=4", "flags.txt"])
def test_flags_that_conflict_are_named(monkeypatch, given):
    monkeypatch.setenv("XLA_FLAGS", given)
    with pytest.raises(ConfigError, match=given):
        determinism.make_repeatable()


def test_this_jaxlib_knows_the_flags():
    """XLA ends a process that starts with an unknown one."""
    code = "from jaxtrain.training.determinism import make_repeatable\nmake_repeatable()\n"
    code += "import jax\njax.jit(lambda: 1)()"
    subprocess.run([sys.executable, "-c", code], check=True)
