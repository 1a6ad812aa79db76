"""`jaxtrain compare`, and the summary at the end of training."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.tools.compare.logs import open_log
from jaxtrain.tools.compare.report import compare

RELEASED = Path(__file__).parents[1] / "fixtures/format_1/run"
WANTED = {"train/loss": {10: 3.0, 20: 2.0, 30: 2.5}, "val/accuracy": {20: 0.5, 30: 0.25}}


def run_with(folder, lines):
    shutil.copytree(RELEASED, folder)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


@pytest.fixture
def runs(tmp_path):
    """The second is live, with half a line written."""
    first = [
        {"step": step, "val/loss": loss, "perf/step_ms": ms}
        for step, loss, ms in [(1, 3.0, 900), (2, 1.0, 10), (3, 2.0, 20), (4, None, 60)]
    ]
    a = run_with(tmp_path / "a", first)
    b = run_with(tmp_path / "b", [{"step": 1, "val/loss": 4}])
    config = b / "config.yaml"
    config.write_text(config.read_text().replace("remat: false", "remat: true"))
    with (b / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "val/lo')
    (tmp_path / "torch.csv").write_text("epoch,val_loss,$_a^{\n1,5,1\n2,6,2\n")
    return a, b, tmp_path / "torch.csv"


def test_keys_that_differ_the_best_the_last_and_the_speed(command, runs):
    before = {file: file.read_bytes() for file in runs[1].rglob("*") if file.is_file()}
    result = command("compare", *runs, "--json")
    report = json.loads(result.out)
    assert report["config"] == {"model.remat": [False, True, None]} and not result.err
    figures = [run["figures"]["val/loss"] for run in report["runs"]]
    found = [[tuple(one[which].values()) for which in ("best", "last")] for one in figures]
    assert found == [[(2, 1), (4, None)], [(1, 4), (1, 4)], [(1, 5), (2, 6)]]
    assert [run["speed"]["step_ms"] for run in report["runs"]] == [20, None, None]
    assert before == {file: file.read_bytes() for file in runs[1].rglob("*") if file.is_file()}

    rows = [" ".join(line.split()) for line in command("compare", *runs).out.splitlines()]
    assert "model.remat false true" in rows
    assert "val/loss, last not finite at step 4 4 at step 1 6 at epoch 2" in rows


def test_the_plot_keeps_names_as_text(command, runs, tmp_path):
    pytest.importorskip("matplotlib")
    command("compare", *runs, "--plot", tmp_path / "new/curves.svg")
    drawn = (tmp_path / "new/curves.svg").read_text()
    assert all(f"<!-- {text} -->" in drawn for text in ("$_a^{", "val/loss", "epoch", runs[1]))
    assert "must end in" in command("compare", *runs, "--plot", runs[2], status=2).err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "step,loss,val_acc\n10,3,\n20,2,0.5\n30,2.5,.25\n"),
        ("a.csv", "My run\r\nEpoch;Iter;Loss/train;Valid Acc\r\n"
         "0;10;3\r\n0;20;2;0.5\r\n1;30;2.5;0.25"),
        ("a.csv", ',step,train_loss,eval_accuracy\n0,10,"tensor(3., grad_fn=<A>)"\n'
         "1,20,2\n1,20,,0.5\n3,30,tensor(2.5),2.5e-1\n"),
        ("a.jsonl", '{"step": 20, "loss": 2, "val/accuracy": 0.5}\n{"step": 10, "loss": 3.0}\n'
         '{"step": 30, "loss": 2.5, "val/accuracy": 0.25}\n{"step": 4'),
    ],
)  # fmt: skip
def test_logs_as_people_write_them_give_the_same_curves(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert open_log(str(tmp_path / name)).curves == WANTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step;loss\n1;2,5\n", "line 2 has '2,5' for 'loss'"),
        ("step,loss\n1.500,2\n", "line 2 has the step '1.500'"),
        ("step,loss,train_loss\n1,2,3\n", "both 'loss' and 'train_loss'"),
        ("step,loss\n1,2,3\n2,1\n", "line 2 has 3 cells"),
        ("time,loss\n1,2\n", "Name the columns"),
    ],
)
def test_a_log_that_is_in_doubt_is_refused(command, tmp_path, text, message):
    (tmp_path / "a.csv").write_text(text)
    assert message in command("compare", tmp_path / "a.csv", status=2).err


def test_text_columns_and_repeated_steps_are_named(command, tmp_path):
    (tmp_path / "a.csv").write_text("step,loss,note\n1,2,hm\n1,3,7\n")
    result = command("compare", tmp_path / "a.csv")
    assert "unused: note" in result.err and "repeats a step 1 time" in result.err
    assert "3 at step 1" in result.out and "note" not in result.out


@given(st.dictionaries(st.integers(0, 10**9), st.floats(-1e9, 1e9), min_size=1))
def test_the_best_and_last_of_any_log(tmp_path_factory, losses):
    file = tmp_path_factory.getbasetemp() / "any.csv"
    file.write_text("step,loss\n" + "".join(f"{step},{x!r}\n" for step, x in losses.items()))
    found = compare([open_log(str(file))])["runs"][0]["figures"]["train/loss"]
    assert found["best"]["value"] == min(losses.values()) == losses[found["best"]["step"]]
    assert found["last"] == {"step": max(losses), "value": losses[max(losses)]}


OVERFITTING = """
import jax.numpy as jnp, numpy as np, jaxtrain

def make(config, val):
    rows = ([{"y": np.float32(y)}] * 8 for y in (1, val))
    loss = lambda model, batch, key: (model["w"] - batch["y"]) ** 2
    return jaxtrain.Recipe(lambda key: {"w": jnp.zeros(())}, loss, *rows)
"""


@pytest.mark.parametrize(("val", "verdict", "best"), [(0.4, "likely", 2), (2, "no sign", 6)])
def test_the_summary_names_the_best_and_a_command_that_works(
    command, tmp_path, monkeypatch, val, verdict, best
):
    monkeypatch.chdir(tmp_path)
    Path("overfitting.py").write_text(OVERFITTING)
    keys = ["recipe=overfitting:make", f"recipe_args.val={val}", "train.steps=6", "run_dir=my run"]
    rate = "optimizer={name: sgd, lr: 0.1, schedule: constant, clip_norm: null, weight_decay: 0}"
    out = command(*keys, rate).out
    assert f"Best: step {best}, " in out and f"Overfitting: {verdict}" in out
    # Each step closes a fifth of the way from w to 1.
    found = json.loads(command(*shlex.split(out.partition("Next: jaxtrain")[2]), "--json").out)
    assert found["val/loss"] == pytest.approx((1 - 0.8**best - val) ** 2, abs=1e-5)
