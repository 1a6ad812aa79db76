"""Preference tuning after a LoRA run, from end to end."""

import json
import math
import shutil

import jax
import numpy as np
import pytest

import jaxtrain

TOKENS = np.arange(12).reshape(2, 6)
QUIET = ["samples.every=0", "train={tensorboard: false, log_every: 1, eval_every: 0}"]


def logits(model):
    return jax.jit(lambda model: model(TOKENS))(model)


@pytest.mark.parametrize("tuning", ["model.lora.rank=2", "model.freeze=[embed_tokens]"])
def test_the_reference_is_the_lora_run_even_after_a_resume(command, logged, tmp_path, tuning):
    rows = [
        {"prompt": str(n), "chosen": "yes", "rejected": "no", "kind": "ab"[n % 2]}
        for n in range(40)
    ]
    (data := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    first, whole, resumed = (tmp_path / name for name in ("first", "whole", "resumed"))
    usual = [f"data.tasks.t={{path: {data}, task_field: kind}}", "data.pack=false", *QUIET]
    tiny = "model={d_model: 8, num_heads: 1, num_layers: 1, d_ff: 8, lora: {rank: 2}}"
    keys = ["tokenizer.kind=byte", "data.seq_len=8", "train.steps=3", "optimizer.lr=0.1"]
    command(*usual, tiny, *keys, f"run_dir={first}")
    start = logits(jaxtrain.load(first))

    usual += ["recipe=dpo", f"model.pretrained={first}", tuning, "train.accumulation=2"]
    usual += ["optimizer={lr: 0.01, schedule: constant}"]
    command(*usual, f"run_dir={whole}", "train.steps=6")
    command(*usual, f"run_dir={resumed}", "train.steps=3")
    shutil.rmtree(first)
    command(*usual, f"run_dir={resumed}", "train.steps=6")

    assert logged(whole, "train/loss")[1] == pytest.approx(math.log(2), abs=1e-6)
    assert logged(resumed, "train/margin/a") == logged(whole, "train/margin/a")
    assert logged(resumed, "val/accuracy/b")[6] == 1 and logged(resumed, "val/margin/a")[6] > 1e-3
    model = jaxtrain.load(resumed)
    np.testing.assert_allclose(logits(jaxtrain.reference_of(model)), start, atol=1e-6)
    assert np.abs(logits(model) - start).max() > 1e-3

    command("export", resumed, "--out", tmp_path / "out")
    np.testing.assert_allclose(logits(jaxtrain.load(tmp_path / "out")), logits(model), atol=1e-6)
    if "lora" in tuning:
        scores = json.loads(command("eval", resumed, "--data", data, "--json").out)
        assert (scores["val/tokens"], scores["val/accuracy"]) == (40, 1)
        said = command("generate", resumed, "--prompt", "7", "--max-new-tokens", 2).out
        assert said.startswith("7\n")
        assert "dpo.beta" in command(*usual, f"run_dir={resumed}", "dpo.beta=1", status=2).err
