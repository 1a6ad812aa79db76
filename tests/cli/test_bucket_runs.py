"""A run in a bucket, through the commands, against the same run on a disk."""

import io
import json
import os
import signal
from pathlib import Path
from unittest import mock

import pytest

import jaxtrain
from jaxtrain.storage.paths import as_path
from jaxtrain.training.checkpoints.layout import saved_steps
from tests import processes
from tests.training import resumable

ROOT = Path(__file__).parents[2]
SETTINGS = [
    *("--data", str(ROOT / "tests/fixtures/format_1/cats.txt"), "tokenizer.kind=byte"),
    *("data.seq_len=8", "data.batch_size=4", "model.dropout=0.1", "cpu.tune=false"),
    *("model.d_model=8", "model.num_heads=2", "model.num_layers=1", "train.accumulation=1"),
    *("train.steps=9", "train.log_every=1", "train.eval_every=3", "checkpoint.every=3"),
    *("samples.every=9", "samples.max_new_tokens=4", "samples.count=1"),
    "callbacks=[{target: 'tests.cli.test_bucket_runs:Kill'}]",
]


class Kill(jaxtrain.Callback):
    """Obeys `KILL_AT=STEP`, at a moment when the logs in the bucket are past the checkpoint."""

    def on_train_batch_end(self, trainer, metrics):
        if os.environ.get("KILL_AT") == str(trainer.step):
            trainer.saver.wait()
            trainer.callbacks.fire("on_save_model")
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture(scope="module")
def runs(command, emulator, tmp_path_factory):
    """An unbroken run on a disk, and one in a bucket whose first machine was lost."""
    local, remote = tmp_path_factory.mktemp("local") / "run", f"{emulator.new_bucket()}/a/run"
    command(*SETTINGS, f"run_dir={local}")
    first, second = tmp_path_factory.mktemp("first"), tmp_path_factory.mktemp("second")
    arguments = ("jaxtrain.main", *SETTINGS, f"run_dir={remote}")
    status, output = processes.run(
        processes.run_module, *arguments, folder=first, KILL_AT="6", JAXTRAIN_CACHE=f"{first}/cache"
    )
    assert status == -signal.SIGKILL, output
    assert resumable.lines(as_path(remote))[-1][0] > saved_steps(as_path(remote))[-1] == 3
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(second)
        patch.setenv("JAXTRAIN_CACHE", str(second / "cache"))
        said = command("--config", f"{remote}/config.yaml").err
    assert "from step 3" in said and "damaged" not in said
    assert [path.name for folder in (first, second) for path in folder.iterdir()] == ["cache"] * 2
    return local, as_path(remote)


def test_a_killed_run_goes_on_from_the_bucket_alone_and_equals_a_local_one(runs):
    def outcome(run):
        return (
            resumable.arrays(jaxtrain.load(str(run))),
            resumable.lines(run),
            resumable.events(run),
            (run / "samples/step_00000009.txt").read_bytes(),
            sorted(path.name for path in run.glob("[!.]*")),
            saved_steps(run),
        )

    assert outcome(runs[1]) == outcome(runs[0])


def test_every_command_reads_a_run_in_a_bucket(runs, command, tmp_path):
    def answers(run, out):
        command("export", run, "--out", out)
        with mock.patch("sys.stdin", io.StringIO("Hello\n")):
            chat = command("chat", run, "--max-new-tokens", 4).out
        report = json.loads(command("inspect", run, "--json").out)["run"]
        return (
            command("eval", run, "--json", "--checkpoint", "best").out,
            command("generate", run, "--prompt", "The", "--max-new-tokens", 4).out,
            chat,
            (out / "model.safetensors").read_bytes(),
            (report["checkpoints"], report["best"], report["last"]["val/loss"]),
        )

    assert answers(runs[1], tmp_path / "remote") == answers(runs[0], tmp_path / "local")


def test_a_run_starts_from_one_in_a_bucket(runs, command, tmp_path):
    for name, run in zip("ab", runs, strict=True):
        new = [f"run_dir={tmp_path / name}", f"model.pretrained={run}", "samples.every=0"]
        command(*SETTINGS, *new, "train.steps=1")
    assert resumable.lines(tmp_path / "b") == resumable.lines(tmp_path / "a")
    assert resumable.lines(tmp_path / "b")[0] != resumable.lines(runs[0])[0]


@pytest.mark.parametrize("arguments", ["run_dir={}", "eval {}", "inspect {}"])
def test_an_outage_is_one_line_from_any_command(bucket, emulator, command, monkeypatch, arguments):
    monkeypatch.setenv("JAXTRAIN_BUCKET_PATIENCE", "0")
    with emulator.down():
        said = command(*arguments.format(f"{bucket}/run").split(), status=1).err
    assert "cannot be reached" in said and said.count("\n") == 1


@pytest.mark.parametrize("arguments", ["run_dir={}", "eval {}", "inspect {}", "--config {}"])
def test_another_scheme_is_refused_by_name(command, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    assert "scheme s3://" in command(*arguments.format("s3://bucket/run").split(), status=2).err
    assert not list(tmp_path.iterdir())
