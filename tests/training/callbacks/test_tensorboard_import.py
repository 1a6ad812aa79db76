import subprocess
import sys


def test_writing_events_imports_no_pytorch_and_leaves_tensorboardx_usable():
    script = """
import sys
from jaxtrain.training.loggers.tensorboard import _record

assert b"loss" in _record({"step": 1, "summary": {"value": [{"tag": "loss", "simple_value": 1}]}})
assert "torch" not in sys.modules
sys.modules["torch"] = None  # Spares this test the import.
from tensorboardX import SummaryWriter
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
