"""Two real processes on loopback, each with two devices."""

import json
import random
import shutil

import jax
import numpy as np
import pytest

import jaxtrain
from jaxtrain.storage.paths import as_path
from jaxtrain.training.checkpoints.layout import saved_steps
from tests.cli import peers
from tests.processes import IMPATIENT, ROOT, fresh_interpreter, launch

SETTINGS = [
    *("tokenizer.kind=byte", "data.seq_len=16", "data.batch_size=8", "model.dropout=0.1"),
    *("model.d_model=16", "model.num_heads=2", "model.num_layers=1", "train.accumulation=1"),
    *("train.steps=12", "train.log_every=1", "train.eval_every=4", "train.tensorboard=false"),
    *("checkpoint.every=2", "samples.every=12", "samples.max_new_tokens=4", "samples.count=1"),
    "callbacks=[{target: 'tests.cli.peers:SignalLastProcess'}]",
]


def figures(run_dir):
    lines = map(json.loads, (run_dir / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if "perf/" not in key} for line in lines]


def test_two_processes_train_stop_die_and_resume_like_one(tmp_path, command, logged):
    text = tmp_path / "text.txt"
    text.write_text(" ".join(random.Random(0).choices(["to", "be", "or", "not"], k=600)))

    def train(name, **options):
        own = ["--data", str(text), f"run_dir={tmp_path / name}", "mesh.fsdp=4"]
        return launch("jaxtrain.main", *own, *SETTINGS, **options)

    def in_one_process(name):
        command("--data", str(text), f"run_dir={tmp_path / name}", "mesh.fsdp=1", *SETTINGS)

    statuses, outputs = train("whole", target=fresh_interpreter)
    assert statuses == [0, 0], outputs
    assert "sample at step 12" in outputs[0] and "loss" not in outputs[1]
    assert "".join(outputs).count("Tokenizing") <= 2  # The training and the validation part.
    in_one_process("alone")

    statuses, outputs = train("broken", SIGNAL_AT="SIGTERM:4")
    assert statuses == [143, 143], outputs
    saved = saved_steps(tmp_path / "broken")[-1]
    assert saved in (4, 5)
    assert all(f"SIGTERM ended the run at step {saved};" in output for output in outputs)
    shutil.copytree(tmp_path / "broken", tmp_path / "moved")
    in_one_process("moved")
    for name in ("alone", "moved"):
        for key in ("train/loss", "val/loss", "val/tokens"):
            expected = logged(tmp_path / "whole", key)
            assert logged(tmp_path / name, key) == pytest.approx(expected, abs=1e-4)

    statuses, outputs = train("broken", SIGNAL_AT="SIGKILL:9", **IMPATIENT)
    assert statuses[0] != 0 and statuses[1] == -9, outputs
    statuses, outputs = train("broken")
    assert statuses == [0, 0], outputs
    assert figures(tmp_path / "broken") == figures(tmp_path / "whole")
    weights = (jax.tree.leaves(jaxtrain.load(tmp_path / name)) for name in ("broken", "whole"))
    for a, b in zip(*weights, strict=True):
        np.testing.assert_array_equal(a, b)


def test_two_processes_die_and_resume_in_a_bucket(tmp_path, bucket):
    text, run = ROOT / "tests/fixtures/format_1/cats.txt", as_path(bucket) / "run"
    own = ["--data", str(text), f"run_dir={run}", "mesh.fsdp=4", *SETTINGS, "samples.every=0"]
    own += ["train.steps=6", "data.seq_len=8", "checkpoint.every=2", "train.eval_every=0"]
    patient = {"JAXTRAIN_BUCKET_PATIENCE": "60"}
    statuses, outputs = launch("jaxtrain.main", *own, SIGNAL_AT="SIGKILL:5", **patient, **IMPATIENT)
    assert statuses[0] != 0 and statuses[1] == -9, outputs
    before = figures(run)
    statuses, outputs = launch("jaxtrain.main", *own, **patient)
    assert statuses == [0, 0] and "Resuming" in outputs[0], outputs
    assert before and figures(run)[: len(before)] == before
    assert [line["step"] for line in figures(run) if "train/loss" in line] == [1, 2, 3, 4, 5, 6]


def test_python_users_get_the_results_of_one_process():
    statuses, outputs = launch("tests.cli.peers")
    assert statuses == [0, 0], outputs
    step, names, results = peers.from_python(data=1)
    assert (step, names) == (6, [[f"row {i}", i] for i in range(7)])
    for output in outputs:
        for found in json.loads(output.partition("RESULT ")[2].splitlines()[0]):
            assert found == [step, names, pytest.approx(results, rel=1e-5)]
