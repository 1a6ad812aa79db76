"""Real processes for tests. They are forked from one that has imported the libraries already."""

import multiprocessing
import os
import runpy
import socket
import sys
import tempfile
from pathlib import Path

import jax

ROOT = Path(__file__).parents[1]
# For a launch in which a process is lost: the other one waits this long for it.
IMPATIENT = {"JAXTRAIN_TIMEOUT": "8"}

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "jaxtrain.recipes.loading",
        "jaxtrain.recipes.lm.recipe",
        "jaxtrain.cli.train",
        "hypothesis",
        "pytest",
    ]
)


def start(target, *arguments, log, folder=ROOT, **variables):
    """Calls `target` in a process with these variables added. All that it prints goes to `log`."""
    given = (target, arguments, log, folder, {**os.environ, **variables})
    process = _context.Process(target=_call, args=given)
    process.start()
    return process


def _call(target, arguments, log, folder, environment):
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    # JAX read its variables before the fork, and a forked process runs no exit handlers.
    jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS"))
    jax.config.update("jax_num_cpu_devices", int(os.environ["JAX_NUM_CPU_DEVICES"]))
    try:
        target(*arguments)
    finally:
        jax.distributed.shutdown()


def run_module(name, *arguments):
    """A target that does what `python -m` does."""
    sys.argv = [name, *map(str, arguments)]
    runpy.run_module(name, run_name="__main__", alter_sys=True)


def fresh_interpreter(name, *arguments):
    """A target that becomes `python -m`, with nothing imported."""
    os.execv(sys.executable, [sys.executable, "-m", name, *arguments])


def run(target, *arguments, **options):
    """The exit status and the output of one process."""
    [status], [output] = _run_together(target, arguments, [options])
    return status, output


def launch(name, *arguments, target=run_module, **variables):
    """The statuses and outputs of a module run by two processes on loopback, of 2 devices each."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        **{"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)},
        **{"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2", "JAXTRAIN_TIMEOUT": "20"},
        **variables,
    }
    return _run_together(target, (name, *arguments), [shared | {"RANK": rank} for rank in "01"])


def _run_together(target, arguments, options_of_each):
    with tempfile.TemporaryDirectory() as folder:
        logs, children = [], []
        try:
            for index, options in enumerate(options_of_each):
                logs.append(Path(folder, str(index)))
                children.append(start(target, *arguments, log=logs[-1], **options))
            for child in children:
                child.join(240)
                assert not child.is_alive(), f"It hangs:\n{[log.read_text() for log in logs]}"
        finally:
            for child in children:
                child.kill()
        return [child.exitcode for child in children], [log.read_text() for log in logs]
