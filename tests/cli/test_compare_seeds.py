"""`compare` sums up seeds, reads the results of `eval`, and knows a run's monitor and unit."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxtrain.tools.compare.logs import Log
from jaxtrain.tools.compare.report import compare

CONFIG = Path(__file__).parents[1] / "fixtures/format_1/run/config.yaml"


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_run(name, seed, curves, *edits):
    """A run with no checkpoint yet. `curves` has each key's values from step 1 on."""
    (folder := Path(name)).mkdir()
    shutil.copy(CONFIG.with_name("run.json"), folder)
    text = CONFIG.read_text()
    for old, new in [("seed: 0", f"seed: {seed}"), ("  dir: null", f"  dir: {name}-out"), *edits]:
        assert old in text
        text = text.replace(old, new, 1)
    (folder / "config.yaml").write_text(text)
    lines = [{"step": n, key: x} for key in curves for n, x in enumerate(curves[key], 1)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return name


def table(command, *arguments):
    return [" ".join(line.split()) for line in command("compare", *arguments).out.splitlines()]


@pytest.fixture
def sweep():
    losses = {9: [4, 1, 2], 10: [6, 3, 2], 11: [8, 5, 8, 9, 11]}
    return [write_run(f"s{seed}", seed, {"val/loss": x}) for seed, x in losses.items()]


def test_only_other_seeds_of_one_config_share_a_column(command, sweep):
    faster = write_run("faster", 3, {"val/loss": [7]}, ("lr: 0.02", "lr: 0.5"))
    again = write_run("again", 9, {"val/loss": [4]})
    names = [sweep[0], faster, *sweep[1:], again]
    report = json.loads(command("compare", *names, "--json").out)
    assert [group["runs"] for group in report["groups"]] == [[0, 2, 3], [1], [4]]
    assert [run["name"] for run in report["runs"]] == names
    rows = table(command, *names)
    assert rows[:3] == ["s{9,10,11} faster again", "runs 3 1 1", "seed 9, 10, 11 3 9"]
    assert "val/loss, best 2.6667 ± 2.1 at steps 2 to 3 7 at step 1 4 at step 1" in rows
    assert "val/loss, last 5 ± 5.2 at steps 3 to 5 7 at step 1 4 at step 1" in rows


def test_a_seed_that_diverged_or_lacks_a_figure_is_not_hidden(command):
    write_run("a", 0, {"val/loss": [1, None]})
    write_run("b", 1, {"val/loss": [1, 2], "val/f1": [0.5]})
    rows = table(command, "a", "b")
    assert "val/loss, last not finite in 1 of 2 at step 2" in rows
    assert "val/f1, best 0.5 (1 of 2) at step 1" in rows


@given(st.lists(st.lists(st.floats(-1e6, 1e6), min_size=1, max_size=4), min_size=2, max_size=5))
def test_the_mean_and_deviation_are_numpys(losses):
    logs = [
        Log(f"r{seed}", {"val/loss": dict(enumerate(curve))}, config={"seed": seed})
        for seed, curve in enumerate(losses)
    ]
    [group] = compare(logs)["groups"]
    for which, values in [("best", list(map(min, losses))), ("last", [x[-1] for x in losses])]:
        found = group["figures"]["val/loss"][which]
        wanted = np.mean(values), np.std(values, ddof=1), len(losses)
        assert (found["mean"], found["std"], found["count"]) == pytest.approx(wanted, abs=1e-6)


def test_the_band_is_one_deviation_where_all_seeds_ran(command, sweep, monkeypatch):
    figure = pytest.importorskip("matplotlib.figure").Figure
    panels = []
    monkeypatch.setattr(figure, "savefig", lambda self, *_, **__: panels.extend(self.axes))
    Path("base.json").write_text('{"val/loss": 12, "val/f1": null}')
    command("compare", *sweep, "base.json", "--plot", "a.png")
    mean, longest, level = panels[0].lines
    assert mean.get_xydata().tolist() == [[1, 6], [2, 3], [3, 4]]
    corners = np.unique(panels[0].collections[0].get_paths()[0].vertices, axis=0)
    assert corners[:, 1] == pytest.approx([4, 8, 1, 5, 4 - 12**0.5, 4 + 12**0.5])
    assert list(longest.get_ydata()[2:]) == [8, 9, 11] and list(level.get_ydata()) == [12, 12]


def test_results_of_eval_are_grouped_by_their_runs_and_their_name(command, sweep):
    def results(file, match):
        Path(file).write_text(json.dumps({"val/exact_match": match, "val/answered": 123456}))
        return file

    files = [results(f"{run}/test.json", x) for run, x in zip(sweep, [0.8, 0.85, 0.9], strict=True)]
    rows = table(command, results("baseline.json", 0.01), *files)
    assert rows[:2] == ["baseline.json s{9,10,11}/test.json", "runs 1 3"]
    assert rows[-2:] == ["val/answered 123456 123456 ± 0", "val/exact_match 0.01 0.85 ± 0.050"]
    mixed = command("compare", files[0], results("s10/dev.json", None), "s11", "--json")
    assert [group["count"] for group in json.loads(mixed.out)["groups"]] == [1, 1, 1]


def test_a_monitor_is_known_before_the_first_checkpoint(command):
    edit = ("monitor: null\n  mode: min", "monitor: val/loss/cats\n  mode: max")
    write_run("a", 0, {"val/loss/cats": [1, 3, 2]}, edit)
    assert "val/loss/cats, best 3 at step 2" in table(command, "a")


@pytest.mark.parametrize(
    ("weight", "speed"),
    [(80, "tokens a second 160"), (8, "rows a second 16.00"), (9.5, "rows a second 16.00")],
)
def test_rows_are_not_called_tokens(command, weight, speed):
    curves = {"train/examples/a": [5], "train/examples/b": [3], "train/tokens": [weight]}
    write_run("a", 0, curves | {"perf/tokens_per_second": [2 * weight]})
    assert table(command, "a")[1:] == [speed]


def test_a_classifier_trained_from_python_has_its_monitor_and_its_rows(command):
    import jaxtrain

    def loss_fn(model, batch, key):
        return (model["w"] - batch["y"]) ** 2

    class Oddity(jaxtrain.Callback):
        logs = ("train/oddity",)

        def on_train_batch_end(self, trainer, *_):
            trainer.log({"train/oddity": [5, 9, 7][trainer.step - 1]})

    state = jaxtrain.TrainState.create({"w": np.zeros((), "f4")}, jaxtrain.optimizer("sgd", 0.1))
    loader = jaxtrain.TaskLoader([{"y": 1.0}] * 16, batch_size=8)
    callbacks = [Oddity(), jaxtrain.ModelCheckpoint(monitor="train/oddity", mode="max")]
    jaxtrain.Trainer(state, loss_fn, loader, run_dir="run", callbacks=callbacks).fit(steps=3)
    rows = table(command, "run")
    assert "train/oddity, best 9 at step 2" in rows
    assert rows[-1].startswith("rows a second") and "tokens" not in " ".join(rows)


def test_the_empty_file_of_a_failed_eval_is_refused(command):
    Path("test.json").touch()
    assert "If `eval` failed" in command("compare", "test.json", status=2).err
