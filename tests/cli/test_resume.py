"""Resumes through the command line, each from a copy of the stored run of format 1."""

import contextlib
import json
import os
import re
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest

import jaxtrain
from jaxtrain.training.checkpoints import store
from jaxtrain.training.checkpoints.layout import saved_steps
from tests import processes
from tests.training import resumable

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format_1"
RUN = Path("run")
GO_ON = ["run_dir=run", "train.steps=10"]


@pytest.fixture(autouse=True)
def inside_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "copy"))


def test_the_stored_run_names_no_absolute_path():
    for content in files().values():
        assert not re.search(rb"/\w+/[\w/.-]*format_1", content)


def outcome():
    weights = resumable.arrays([jaxtrain.load(RUN, ema=ema) for ema in (False, True)])
    return weights, resumable.lines(RUN), resumable.events(RUN)


@pytest.fixture(scope="module")
def unbroken(command, tmp_path_factory):
    with contextlib.chdir(shutil.copytree(FIXTURE, tmp_path_factory.mktemp("whole") / "copy")):
        assert "from step 4" in command(*GO_ON).err
        return outcome()


def test_a_run_of_format_1_opens_and_goes_on(command, unbroken):
    stored = resumable.lines(RUN)
    assert unbroken[1][: len(stored)] == stored
    losses = {step: value for step, key, value in unbroken[1] if key == "val/loss"}
    assert list(losses) == [4, 8, 10] and losses[10] < losses[8] < losses[4]
    assert [step for step, key, _ in unbroken[2] if key == "train/loss"] == [2, 4, 6, 8, 10]
    results = json.loads(command("eval", RUN, "--json").out)
    assert results["val/loss"] == pytest.approx(losses[4], rel=1e-4)


def test_harmless_changes_are_printed_and_honoured(command, logged):
    changes = ["optimizer.lr=0.5", "train.log_every=1", "data.tasks.dogs.weight={0: 1, 5: 0}"]
    said = command("run_dir=run", "train.steps=6", *changes).err
    assert "optimizer.lr: 0.02 -> 0.5" in said and "data.tasks.dogs.weight" in said
    assert logged(RUN, "train/lr") == pytest.approx({2: 0.02, 4: 0.02, 5: 0.5, 6: 0.5})
    assert logged(RUN, "train/examples/dogs") == {2: 4, 4: 4, 5: 2, 6: 0}


def files():
    return {path: path.read_bytes() for path in RUN.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("model.d_model=16", "model.d_model"),
        ("tokenizer.kind=byte", "tokenizer.kind"),
        ("seed=1", "seed"),
        ("data.batch_size=8", "data.batch_size"),
        ("data.seq_len=4", "data.seq_len"),
        ("data.strategy=random", "data.strategy"),
        ("data.tasks.more.path=cats.txt", "data.tasks"),
        ("train.ema_decay=null", "train.ema_decay"),
        ("data.tasks.dogs.weight={0: 1, 3: 2}", "weights"),
        ("data.tasks.dogs.path=cats.txt", "dogs"),
        ("data.tasks.dogs.val_path=cats.txt", "dogs"),
    ],
)
def test_a_change_that_would_corrupt_the_run_is_refused(command, change, named):
    before = files()
    refusal = command(*GO_ON, change, status=2).err.partition("error: ")[2]
    assert named in refusal and "model.pretrained" in refusal
    assert files() == before


def test_an_edited_data_file_of_the_same_length_is_refused(command):
    Path("cats.txt").write_text(Path("cats.txt").read_text().replace("cat", "act", 1))
    assert "data.tasks.cats.path" in command(*GO_ON, status=2).err


def test_a_folder_of_someone_else_is_left_alone(command):
    (RUN / "run.json").unlink()
    shutil.rmtree(RUN / "checkpoints")  # With them it would be a run that has lost a file.
    before = files()
    said = command("--config", RUN / "config.yaml", *GO_ON, status=2).err
    assert "no jaxtrain run" in said and files() == before


class Pause(jaxtrain.Callback):
    """Holds the run in step 7 until the test lets it go."""

    def on_train_batch_end(self, trainer, metrics):
        if trainer.step == 7:
            Path("paused").touch()
            wait_until(Path("go").exists)


class FillDisk(jaxtrain.Callback):
    """From the next save on, no file can grow past 2 KB."""

    def on_save_model(self, trainer):
        self.limits = getattr(self, "limits", resource.getrlimit(resource.RLIMIT_FSIZE))
        resource.setrlimit(resource.RLIMIT_FSIZE, (2048, self.limits[1]))

    def on_train_end(self, trainer):
        resource.setrlimit(resource.RLIMIT_FSIZE, self.limits)  # The message goes to a file too.


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def start(unbroken):
    """Starts a real process that goes on with one of the callbacks above."""
    started = []

    def begin(callback):
        callbacks = f"callbacks=[{{target: 'tests.cli.test_resume:{callback}'}}]"
        process = processes.start(
            processes.run_module, "jaxtrain.main", *GO_ON, callbacks, log="err", folder=Path.cwd()
        )
        started.append(process)
        wait_until(lambda: Path("paused").exists() or not process.is_alive())
        return process

    yield begin
    for process in started:
        process.kill()


@pytest.mark.parametrize(
    ("number", "status", "saved"),
    [(signal.SIGTERM, 143, 7), (signal.SIGINT, 130, 7), (signal.SIGKILL, -9, 4)],
)
def test_after_a_real_signal_the_run_ends_as_the_unbroken_one(
    command, start, unbroken, number, status, saved
):
    process = start("Pause")
    if number == signal.SIGKILL:
        assert "locked" in command(*GO_ON, "callbacks=[]", status=1).err
    os.kill(process.pid, number)
    Path("go").touch()
    process.join(300)
    assert (process.exitcode, saved_steps(RUN)[-1]) == (status, saved)
    assert "Traceback" not in Path("err").read_text()
    command(*GO_ON, "callbacks=[]")
    assert outcome() == unbroken


def test_a_second_ctrl_c_exits_at_once(start):
    process = start("Pause")
    os.kill(process.pid, signal.SIGINT)
    wait_until(lambda: "Ctrl-C again" in Path("err").read_text())
    os.kill(process.pid, signal.SIGINT)
    process.join(100)
    assert (process.exitcode, saved_steps(RUN)) == (130, [4])


def test_a_full_disk_fails_the_run_and_leaves_the_older_checkpoint_whole(start):
    assert start("FillDisk").exitcode == 1
    assert store.find(RUN).name == "4"
    said = Path("err").read_text()
    assert said.count("checkpoints/8 failed") == 1 and "Traceback" not in said
