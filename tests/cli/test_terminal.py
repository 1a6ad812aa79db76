"""What the command says, and exits with, when its reader or its disk fails or a name is odd."""

import io
import json
import os
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

import jaxtrain
from jaxtrain.data.files.arrays import read_arrays
from jaxtrain.errors import DataError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")

ROOT = Path(__file__).parents[2]
ODD = "x\nerror: forged\u202e"
SPELLED = r"x\nerror: forged\u202e"
TINY = [
    *("tokenizer.kind=byte", "data.seq_len=8", "data.batch_size=4", "model.d_model=8"),
    *("model.num_heads=2", "model.num_layers=1", "train.log_every=1", "train.tensorboard=false"),
    "samples.every=0",
]


def config(folder, **odd_task):
    (folder / "a.txt").write_text("to be or not to be\n" * 50)
    tasks = {"plain": {"path": str(folder / "a.txt")}, ODD: {"path": str(folder / "a.txt")}}
    tasks[ODD] |= odd_task
    (folder / "c.yaml").write_text(json.dumps({"data": {"tasks": tasks}}))
    return ["--config", str(folder / "c.yaml"), f"run_dir={folder / 'run'}", *TINY]


def assert_stays_text(result):
    text = result.out + result.err
    assert SPELLED in text
    assert "\nerror: forged" not in text and "\u202e" not in text


def test_a_tasks_name_stays_text_in_every_command(tmp_path, command):
    assert_stays_text(command("inspect", *config(tmp_path)))
    assert_stays_text(command(*config(tmp_path), "train.steps=1"))
    assert_stays_text(command("inspect", tmp_path / "run"))
    assert_stays_text(command("eval", tmp_path / "run"))
    unknown_task = ["--data", tmp_path / "a.txt", "--task", "other"]
    assert_stays_text(command("eval", tmp_path / "run", *unknown_task, status=2))
    (tmp_path / "b.txt").write_text("something else\n" * 50)
    changed = config(tmp_path, path=str(tmp_path / "b.txt"))
    assert_stays_text(command(*changed, "train.steps=2", status=2))


@pytest.mark.parametrize(
    "mistake",
    [{"path": "missing.txt"}, {"wieght": 1}, {"weight": "x"}, {"task_weights": {"a": 1}}],
    ids=str,
)
def test_a_tasks_name_stays_text_in_errors(tmp_path, command, mistake):
    assert_stays_text(command("inspect", *config(tmp_path, **mistake), status=2))


def test_ctrl_c_on_a_pipeline_saves_though_the_reader_dies_of_it_too(tmp_path):
    arguments = [sys.executable, "-m", "jaxtrain.main", *config(tmp_path), "train.steps=100000"]
    quick = {"JAX_NUM_CPU_DEVICES": "1"}
    pipe = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(arguments, cwd=ROOT, env=os.environ | quick, **pipe) as child:
        try:
            assert any(b"step 2/" in line for line in child.stdout)
            child.stdout.close()
            child.send_signal(signal.SIGINT)
            assert child.wait(timeout=120) == 130
        finally:
            child.kill()
    last = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])
    assert (tmp_path / "run/checkpoints" / str(last["step"])).is_dir()


@pytest.mark.parametrize("streams", [">&- 2>&-", ">/dev/full 2>&1"])
@pytest.mark.parametrize(("arguments", "status"), [("init new.yaml", 0), ("--no-such-flag", 2)])
def test_the_status_is_true_with_nowhere_to_print(tmp_path, streams, arguments, status):
    line = f'"$0" -m jaxtrain.main {arguments} {streams}'
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}}
    assert subprocess.run(["sh", "-c", line, sys.executable], **options).returncode == status
    assert (tmp_path / "new.yaml").exists() == (status == 0)


@pytest.mark.parametrize("is_pipe", [True, False])
def test_an_answer_that_is_lost_is_a_failure(command, monkeypatch, is_pipe):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, open("/dev/full", "w") as full:
        monkeypatch.setattr("jaxtrain.cli.inspect.run", lambda _: print("the answer"))
        result = command("inspect", status=1, stdout=pipe if is_pipe else full)
    said = "error: Cannot write to standard output: No space left on device.\n"
    assert result.err == ("" if is_pipe else said)


def fill_disk():
    """A callback that leaves metrics.jsonl no room from the second step on."""

    def fill(trainer, metrics):
        (trainer.run_dir / "metrics.jsonl").unlink()
        (trainer.run_dir / "metrics.jsonl").symlink_to("/dev/full")

    return jaxtrain.on("on_train_batch_end", once=2)(fill)


def test_a_full_disk_under_the_metrics_is_one_message(tmp_path, command):
    filling = "callbacks=[{target: 'tests.cli.test_terminal:fill_disk'}]"
    err = command(*config(tmp_path), "train.steps=3", filling, status=1).err
    (message,) = (line for line in err.splitlines() if "metrics.jsonl" in line)
    assert "No space" in message
    assert message.startswith("error: ") and str(tmp_path / "run/metrics.jsonl") in message


def test_a_full_disk_under_a_file_of_unknown_name_names_its_writer(command, monkeypatch):
    def write(arguments):
        with open("/dev/full", "wb", buffering=0) as file:
            file.write(b"x")

    monkeypatch.setattr("jaxtrain.cli.init.run", write)
    (message,) = command("init", status=1).err.splitlines()
    assert __file__ in message and "No space left" in message


def test_a_whole_npz_that_does_not_fit_in_memory_is_not_called_damaged(tmp_path):
    np.savez_compressed(tmp_path / "big.npz", x=np.zeros(2**26, np.uint8))
    program = """
import pathlib, resource, sys
import jaxtrain
from jaxtrain.data.files.arrays import read_arrays
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**25,) * 2)
read_arrays(pathlib.Path(sys.argv[1]))
"""
    arguments = [sys.executable, "-c", program, tmp_path / "big.npz"]
    done = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert "big.npz does not fit in memory" in done.stderr.splitlines()[-1]


def test_a_header_that_asks_for_more_than_the_npz_holds_is_damage(tmp_path):
    header = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": (2**58,)}
    np.lib.format.write_array_header_1_0(header, fields)
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    with pytest.raises(DataError, match="damaged"):
        read_arrays(tmp_path / "a.npz")
