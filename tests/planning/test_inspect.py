"""`jaxtrain inspect --card`."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from jaxtrain.cli import gpus
from jaxtrain.tools.planning.cards import CARDS
from tests.planning import programs

CONFIGS = Path(__file__).parents[2] / "configs"
TINY = [
    "model={d_model: 32, num_heads: 2, num_layers: 1}",
    "data.seq_len=32",
    "data.val_fraction=0",
]


@programs.needs_compiler
@pytest.mark.parametrize("name", CARDS)
def test_each_card_gets_its_own_precision_and_kernels(plan, inputs, name):
    card, program = plan("--data", inputs / "tokens.bin", *TINY, card=name)
    has_bfloat16 = name != "t4"
    assert ("bf16[" in program.text, "fmha" in program.text) == (has_bfloat16, has_bfloat16)
    assert card["fits"] and card["host_waits"] == 0 and card["estimated_step_ms"] > 0


@programs.needs_compiler
def test_gpt2s_config_is_fitted_to_a_t4_with_its_evaluation(plan, command, inputs):
    job = ["--config", CONFIGS / "gpt2_124m.yaml", "--data", inputs / "tokens.bin"]
    job += ["model.num_layers=1", "data.val_fraction=0.01"]
    before = sum(x.nbytes for x in jax.live_arrays())
    card, _ = plan(*job, card="t4")
    assert sum(x.nbytes for x in jax.live_arrays()) - before < 2**20
    assert card["fits"] and 1 < card["accumulation"] < 512
    assert 0 < card["eval_bytes"] < card["train_bytes"] <= card["usable_bytes"] < 16e9

    out = command("inspect", *job, "train.accumulation=1", "--card", "t4").out
    assert f"no. It fits with: train.accumulation={card['accumulation']}\n" in out
    assert "an estimate" in out and "activations" not in out


@programs.needs_compiler
def test_the_advice_for_a_model_that_is_too_large_works(command, inputs):
    job = ["--data", inputs / "tokens.bin", "--card", "l4", "data.val_fraction=0"]
    job += ["model={d_model: 16384, num_heads: 128, num_layers: 1, d_ff: 16384}"]
    job += ["data.seq_len=32", "data.batch_size=1"]
    advice = re.search(r"no\. It fits with: (.*)", command("inspect", *job).out)[1]
    assert "--devices" in advice and "mesh.fsdp" in advice
    assert json.loads(command("inspect", *job, *shlex.split(advice), "--json").out)["card"]["fits"]


@programs.needs_compiler
def test_a_users_recipe_is_planned_and_its_waits_are_counted(plan, command, tmp_path, monkeypatch):
    (tmp_path / "waiting.py").write_text(
        "import jax, numpy as np, jaxtrain\n"
        "def loss(model, batch, key):\n"
        "    if batch['doubled'].size == 2: jax.debug.print('Hello')\n"
        "    x = jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: x + 1, batch['doubled'])\n"
        "    return model['w'] * x\n"
        "def make(config):\n"
        "    rows = [{'x': np.float32(1)}] * 64\n"
        "    double = lambda state, batch: {'doubled': 2 * batch['x']}\n"
        "    return jaxtrain.Recipe(lambda key: {'w': 1.0}, loss, rows, batch_fn=double)\n"
    )
    monkeypatch.chdir(tmp_path)
    card, _ = plan("recipe=waiting:make")
    assert (card["host_waits"], card["eval_bytes"], card["fits"]) == (1, 0, True)
    refusal = command("inspect", "recipe=waiting:make", "data.batch_size=2", "--card=l4", status=2)
    assert "calls back to Python" in refusal.err


@programs.needs_compiler
@pytest.mark.parametrize("flags", [[], ["--card", "L4"]])
def test_the_plugin_is_silent_on_a_machine_without_a_card(inputs, monkeypatch, flags):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    words = ["-m", "jaxtrain.main", "inspect", "--data", inputs / "tokens.bin", *TINY, *flags]
    said = subprocess.run([sys.executable, *words], capture_output=True, text=True, check=True)
    assert not re.search("cuda|absl|Traceback", said.stderr, re.IGNORECASE)


def test_without_the_extra_one_line_says_what_to_install(command, monkeypatch):
    monkeypatch.setattr(gpus, "_plugins", list)
    (line,) = command("inspect", "--card", "h100", status=2).err.splitlines()
    assert 'pip install "jaxtrain[plan]"' in line


def test_flags_that_cannot_work_are_refused(command, inputs, tmp_path):
    assert "rtx4090" in command("inspect", "--card", "h1000", status=2).err
    assert "--card h100" in command("inspect", "--out", tmp_path, status=2).err


@pytest.mark.parametrize("share", ["80%", "0", "95", "nan"])
def test_a_memory_fraction_that_is_no_share_is_named(command, monkeypatch, share):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", share)
    assert "MEM_FRACTION is" in command("inspect", "--card", "l4", status=2).err


@programs.needs_compiler
def test_the_report_names_the_rate_that_it_used_and_the_cards_that_it_did_not(command, inputs):
    job = ["inspect", "--data", inputs / "tokens.bin", *TINY, "--card", "h100"]
    said = command(*job, "train.precision=tf32", "--devices", 4, "mesh.data=1")
    assert "in tf32" in said.out and "products at 325 TFLOP/s" in said.out
    assert "uses 1 of the 4 cards" in said.err
    assert "products at 44 TFLOP/s" in command(*job, "train.precision=float32").out
    assert "this device lacks" in command(*job, "model.attention=splash", status=2).err
