"""W&B runs offline and MLflow on a SQLite file. Both are read back without jaxtrain's code."""

import contextlib
import fcntl
import json
import os
import shutil
import socket
import sqlite3
import struct
import sys
import tempfile
import threading
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import jaxtrain
from jaxtrain.training.trackers import logger, relay
from jaxtrain.training.trackers.tracker import TRACKERS, StepLog, TrackedRun
from tests import processes
from tests.training import toy

ROOT = Path(__file__).parents[2]
CONFIG = {"optimizer": {"lr": 0.05}, "note": "<b>"}

installed = pytest.mark.skipif(not all(map(find_spec, TRACKERS)), reason="needs the trackers")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "MLFLOW_"))]:
        monkeypatch.delenv(name)
    settings = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "DO_NOT_TRACK": "true",
        "PYTHONPATH": str(ROOT),
    } | {f"WANDB_{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logger, "_PATIENCE_S", 300)  # For a machine that is busy.


class Shows(jaxtrain.Callback):
    def __init__(self, dies_at=None):
        self.dies_at = dies_at

    def on_train_batch_end(self, trainer, metrics):
        trainer.log({"train/loss/问 (a)": trainer.step})
        if trainer.step in (2, 11):
            trainer.log_text("samples/0", f"<i>{trainer.step}")
            trainer.log_image("samples/grid", np.full((2, 3, 1), trainer.step, np.uint8))
        if trainer.step == self.dies_at:
            trainer.saver.wait()
            threading.Event().wait(0.5)  # Lets the rows reach the pipe.
            os.killpg(0, 9)


def train(run_dir, trackers, steps=12, dies_at=None, config=CONFIG):
    callbacks = [Shows(dies_at), *map(jaxtrain.TrackerLogger, trackers)]
    toy.trainer(callbacks, run_dir, log_every=1, config=config).fit(steps)


def train_and_die(run_dir, trackers):
    os.setsid()  # So that the trackers' processes die with it.
    train(run_dir, trackers, dies_at=8)


def wandb_records(file):
    """The file is a header of 7 bytes, and then records in LevelDB's log format."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = file.read_bytes(), 7, b""
    while at < len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        whole += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def wandb_run(run_dir):
    """The ids, the history's rows and the config, of all segments together."""
    ids, rows, config = set(), [], {}
    for file in sorted(run_dir.glob("wandb/offline-run-*/*.wandb")):
        for record in wandb_records(file):
            if record.HasField("run"):
                ids.add(record.run.run_id)
            if record.HasField("history"):
                items = record.history.item
                rows.append(
                    {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}
                )
            config |= {item.key: json.loads(item.value_json) for item in record.config.update}
    return ids, rows, config


def mlflow_table(query):
    with contextlib.closing(sqlite3.connect("mlflow.db")) as database:
        return database.execute(query).fetchall()


@installed
def test_a_killed_and_resumed_run_has_each_step_once_under_one_id(tmp_path):
    run, both = tmp_path / "run", ["wandb", "mlflow"]
    status, output = processes.run(train_and_die, run, both, folder=tmp_path)
    assert status == -9, output
    assert max(toy.logged(run, "train/loss")) == 7  # Past the checkpoint of step 6.
    tracked_id = json.loads((run / "tracked.json").read_text())["id"]
    train(run, both, config=CONFIG | {"note": "new"})
    curves = {key: toy.logged(run, key) for key in ("train/loss", "val/loss")}
    assert list(curves["train/loss"]) == list(range(1, 13))

    ids, rows, config = wandb_run(run)
    assert ids == {tracked_id}
    assert len(list(run.glob("wandb/offline-run-*/*.wandb"))) == 2
    assert [row["_step"] for row in rows] == list(range(1, 13))
    for key, curve in curves.items():
        assert {row["_step"]: row[key] for row in rows if key in row} == curve
    assert config["optimizer"] == {"lr": 0.05}
    pages = sorted(page.read_text() for page in run.glob("wandb/offline-run-*/**/*.html"))
    assert [f"<pre>&lt;i&gt;{n}</pre>" in p for n, p in zip((11, 2), pages, strict=True)] == [1, 1]
    assert len(list(run.glob("wandb/offline-run-*/**/*.png"))) == 2

    assert mlflow_table("select name, status from runs") == [("run", "FINISHED")]
    points = mlflow_table("select key, step, value from metrics")
    assert set(Counter((key, step) for key, step, _ in points).values()) == {1}
    for key, curve in curves.items():
        assert {step: value for name, step, value in points if name == key} == curve
    assert sum(key.startswith("train/loss/问 _a_-") for key, _, _ in points) == 12
    assert dict(mlflow_table("select key, value from params"))["optimizer.lr"] == "0.05"
    assert dict(mlflow_table("select key, value from tags"))["from step 6/note"] == "new"
    texts = sorted(tmp_path.glob("mlruns/**/samples/0/*.txt"))
    assert [text.read_text() for text in texts] == ["<i>2", "<i>11"]
    assert len(list(tmp_path.glob("mlruns/**/samples/grid/*.png"))) == 2

    # A machine that is lost leaves a segment that was never closed.
    max(run.glob("wandb/offline-run-*/jaxtrain-next-step")).unlink()
    train(run, ["wandb"])
    assert [row["_step"] for row in wandb_run(run)[1]] == list(range(1, 13))
    assert len(list(run.glob("wandb/offline-run-*/*.cut-off"))) == 1


@installed
def test_a_tracker_that_is_down_is_named_and_the_run_is_whole(command, monkeypatch, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{closed.getsockname()[1]}")
        (text := tmp_path / "text.txt").write_text("abcdefgh" * 100)
        arguments = [
            *("--data", text, "run_dir=run", "tokenizer.kind=char", "data.seq_len=8"),
            *("model={d_model: 8, num_heads: 2, num_layers: 1}", "data.val_fraction=0"),
            *("train.steps=2", "samples.every=0"),
        ]
        result = command(*arguments, "train.trackers=[mlflow]")
    assert "nothing was trained" not in command(*arguments, "train.trackers=[]").err
    assert "mlflow cannot take this run" in result.err
    assert list(toy.logged(tmp_path / "run", "train/loss")) == [2]
    config = json.loads((tmp_path / "run/tracked.json").read_text())["config"]
    assert config["model"]["vocab_size"] >= 8  # Callbacks get what the recipe has worked out.


@installed
def test_a_run_whose_artifacts_cannot_be_written_still_ends(tmp_path):
    (tmp_path / "mlruns").write_text("A file, where the artifacts' folder would be.")
    train(tmp_path / "run", ["mlflow"], steps=3)
    assert mlflow_table("select status from runs") == [("FINISHED",)]
    assert mlflow_table("select max(step) from metrics") == [(3,)]


@installed
def test_a_relay_that_is_stuck_holds_up_no_step(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(logger, "_PATIENCE_S", 0.01)
    (run := tmp_path / "run").mkdir()
    stored = {"id": f"stuck{os.getpid()}", "folder": str(run), "config": CONFIG}
    (run / "tracked.json").write_text(json.dumps(stored))
    tracker, relays = jaxtrain.TrackerLogger("wandb"), []

    @jaxtrain.on("on_train_batch_end")
    def flood(trainer, metrics):
        trainer.log_text("more than a pipe holds", "x" * 200_000)
        relays.append(tracker._relay._process)

    with Path(tempfile.gettempdir(), f"jaxtrain-wandb-{stored['id']}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        toy.trainer([tracker, flood], run, config=CONFIG).fit(6)
        relays[0].kill()
    assert len(relays) == 6
    assert "wandb has not taken all of this run yet" in caplog.text


class Flaky:
    """Fails at seeded moments, some of them after it has taken part of the rows."""

    def __init__(self, run):
        self.fail()

    def fail(self):
        if not self.is_last() and self.random.random() < 0.3:
            raise OSError("down")

    def send(self, rows):
        for row in rows:
            self.fail()
            if row.step not in self.steps:
                self.steps.append(row.step)
        self.feed()

    def finish(self, outcome):
        self.steps.append(outcome)


@pytest.mark.parametrize("seed", range(5))
def test_rows_wait_through_outages_and_arrive_in_order(seed, monkeypatch, tmp_path):
    monkeypatch.setitem(TRACKERS, "flaky", f"{__name__}:Flaky")
    monkeypatch.setattr(relay, "_SEND_EVERY_S", 0)
    coming = [StepLog(step) for step in range(30)]

    def feed():
        passing._rows.extend(coming[:3])
        del coming[:3]
        if not coming:
            passing._is_over.set()

    with (tmp_path / "notices").open("w") as notices:
        passing = relay.Relay("flaky", TrackedRun("id", None, {}, None, 0), notices.fileno())
        Flaky.random, Flaky.steps = np.random.default_rng(seed), []
        Flaky.feed, Flaky.is_last = staticmethod(feed), staticmethod(passing._is_over.is_set)
        passing.deliver()
    assert Flaky.steps == [*range(30), "killed"]
    assert "is back, and has caught up" in (tmp_path / "notices").read_text()


def test_the_id_stays_with_a_moved_run_but_not_with_a_copy_or_another_run(tmp_path):
    (first := tmp_path / "first").mkdir()
    tracked_id = logger._tracked_id(first, CONFIG, is_resume=False)
    assert logger._tracked_id(first, CONFIG, is_resume=False) == tracked_id
    copy = shutil.copytree(first, tmp_path / "copy")
    assert logger._tracked_id(first, {"longer": True}, is_resume=True) == tracked_id
    assert logger._tracked_id(copy, CONFIG, is_resume=True) != tracked_id
    moved = first.rename(tmp_path / "moved")
    assert logger._tracked_id(moved, {"other": 1}, is_resume=True) == tracked_id
    assert logger._tracked_id(moved, CONFIG, is_resume=False) != tracked_id


def test_a_tracker_that_is_unknown_or_not_installed_is_refused(monkeypatch):
    with pytest.raises(jaxtrain.ConfigError, match="one of: wandb, mlflow"):
        jaxtrain.TrackerLogger("comet")
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(jaxtrain.ConfigError, match=r"pip install 'jaxtrain\[mlflow\]'"):
        jaxtrain.TrackerLogger("mlflow")
