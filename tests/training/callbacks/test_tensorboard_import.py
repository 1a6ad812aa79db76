import signal
import subprocess
import sys

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

LOG_AND_DIE = """
import signal, sys, types
import jaxtrain

logger = jaxtrain.TensorBoardLogger(sys.argv[1])
trainer = types.SimpleNamespace(is_main_process=True, run_dir=None, progress=object(), step=0)
logger.on_train_begin(trainer)
for trainer.step in (1, 2):
    logger.log(trainer, {"loss": trainer.step / 4})
assert "torch" not in sys.modules
signal.raise_signal(signal.SIGKILL)
"""


def test_events_survive_a_kill_and_writing_them_imports_no_pytorch(tmp_path):
    command = [sys.executable, "-c", LOG_AND_DIE, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == -signal.SIGKILL, done.stderr
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(1, 0.25), (2, 0.5)]
