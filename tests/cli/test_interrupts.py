import subprocess
import sys

import pytest

PLACES = {
    "the garbage collector": "gc.callbacks.append(lambda *_: press()); gc.collect()",
    "an import that hides it": "import hiding",
    "an exit handler": "atexit.register(press); sys.exit()",
}
PROGRAM = """
import atexit, gc, signal, sys
from jaxtrain.cli import interrupts

def press():
    signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
interrupts.never_lose_interrupt()
"""


def run(line, folder):
    hiding = "import __main__\ntry: __main__.press()\nexcept BaseException: raise ImportError\n"
    (folder / "hiding.py").write_text(hiding)
    arguments = [sys.executable, "-c", f"{PROGRAM}\n{line}\nprint('went on')"]
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("line", PLACES.values(), ids=PLACES)
def test_ctrl_c_exits_quietly_where_python_would_lose_it(line, tmp_path):
    assert run(line, tmp_path) == (130, "", "")


def test_elsewhere_it_can_be_caught_to_clean_up(tmp_path):
    assert run("try: press()\nexcept KeyboardInterrupt: pass", tmp_path) == (0, "went on\n", "")
