import importlib.util
import signal
import subprocess
import sys

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from jaxtrain.training.loggers.events import event_record, whole_records

LOG_AND_DIE = """
import signal, sys, types
import jaxtrain

logger = jaxtrain.TensorBoardLogger(sys.argv[1])
trainer = types.SimpleNamespace(is_main_process=True, run_dir=None, progress=object(), step=0)
logger.on_train_begin(trainer)
for trainer.step in (1, 2):
    logger.log(trainer, {"loss": trainer.step / 4})
assert not {"torch", "tensorboard", "tensorboardX"} & sys.modules.keys()
signal.raise_signal(signal.SIGKILL)
"""


def test_events_survive_a_kill_and_writing_them_imports_no_pytorch(tmp_path):
    command = [sys.executable, "-c", LOG_AND_DIE, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(1, 0.25), (2, 0.5)]


def test_the_users_own_tensorboardx_still_works_afterwards(tmp_path):
    event_record({"step": 1})
    from tensorboardX import SummaryWriter

    with SummaryWriter(str(tmp_path)) as writer:
        writer.add_scalar("loss", 0.5, 3)
    (file,) = tmp_path.iterdir()
    assert b"".join(whole_records(file.read_bytes())) == file.read_bytes() != b""


def test_the_closing_summary_names_the_viewers_extra_if_it_is_missing(
    monkeypatch, command, tmp_path
):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "tensorboard" else find_spec(name)
    )
    (tmp_path / "text.txt").write_text("Some words. " * 50)
    keys = ["tokenizer.kind=byte", "data.seq_len=8", "train.steps=1", "samples.every=0"]
    keys += ["model={d_model: 8, num_heads: 1, num_layers: 1}", f"run_dir={tmp_path / 'run'}"]
    assert "jaxtrain[tensorboard]" in command("--data", tmp_path / "text.txt", *keys).out
