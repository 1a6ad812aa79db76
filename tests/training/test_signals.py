"""Signals, lost terminals and logs that cannot be written: none of them costs work."""

import contextlib
import errno
import faulthandler
import os
import pty
import signal
import sys

import pytest

import jaxtrain
from jaxtrain.terminal import LossyStream
from jaxtrain.training.checkpoints.layout import saved_steps
from jaxtrain.workers import start_workers
from tests.training.resumable import At, outcome, sending, trainer

OTHERS = [signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return outcome(trainer(tmp_path_factory.mktemp("unbroken")))


@contextlib.contextmanager
def handled(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


@pytest.mark.parametrize("number", OTHERS, ids=lambda number: number.name)
def test_a_signal_that_would_kill_saves_first(tmp_path, number):
    with handled(number, signal.SIG_DFL):
        with pytest.raises(jaxtrain.Interrupted, match=number.name) as caught:
            trainer(tmp_path, At("on_train_batch_end", 2, sending(number))).fit(11)
        assert signal.getsignal(number) == signal.SIG_DFL
    assert (caught.value.signal_number, saved_steps(tmp_path)) == (number, [2])


def test_ignored_signals_stay_ignored_and_the_programs_own_handlers_run(tmp_path):
    ignored, heard = [signal.SIGHUP, signal.SIGINT, signal.SIGTERM], []
    numbers = [*ignored, signal.SIGUSR1, signal.SIGUSR2]
    with contextlib.ExitStack() as stack, open(tmp_path / "stacks", "w") as stacks:
        for number in ignored:
            stack.enter_context(handled(number, signal.SIG_IGN))
        stack.enter_context(handled(signal.SIGUSR1, lambda number, _: heard.append(number)))
        faulthandler.register(signal.SIGUSR2, stacks, all_threads=False)
        stack.callback(faulthandler.unregister, signal.SIGUSR2)
        made = trainer(
            tmp_path / "run", *(At("on_train_batch_end", 1, sending(n)) for n in numbers)
        )
        made.fit(3)
    assert (made.step, heard) == (3, [signal.SIGUSR1])
    assert "most recent call first" in (tmp_path / "stacks").read_text()


def test_workers_outlive_every_signal_that_saves():
    (worker,) = start_workers(lambda step: os.getpid(), 1)
    with contextlib.closing(worker):
        pid = worker.ask(0)
        for number in (signal.SIGINT, signal.SIGTERM, *OTHERS):
            os.kill(pid, number)
        assert worker.ask(1) == pid


def dead_end(kind):
    """A descriptor whose writes fail with EPIPE, EIO, EBADF or ENOSPC."""
    if kind == "full disk":
        return os.open("/dev/full", os.O_WRONLY)
    if kind == "not for writing":
        return os.open(os.devnull, os.O_RDONLY)
    theirs, ours = os.pipe() if kind == "pipe" else pty.openpty()
    os.close(theirs)
    return ours


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
@pytest.mark.parametrize("kind", ["pipe", "terminal", "not for writing", "full disk"])
def test_a_run_outlives_its_reader(tmp_path, unbroken, monkeypatch, kind):
    monkeypatch.setenv("FORCE_COLOR", "1")  # For the live bar.
    talking = jaxtrain.on("on_train_batch_end")(lambda trainer, _: print("hello", flush=True))
    # Closing them would fail, as Python's exit would, if any text were left in their buffers.
    with (
        open(dead_end(kind), "w") as out,
        open(dead_end(kind), "w") as err,
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        assert outcome(trainer(tmp_path, jaxtrain.ProgressBar(), talking)) == unbroken
        assert (sys.stdout, sys.stderr) == (out, err)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_log_goes_on_once_its_disk_has_room(tmp_path):
    with open(dead_end("full disk"), "w") as file, open(tmp_path / "log", "w") as roomy:
        print("lost", file=LossyStream(file), flush=True)
        assert os.path.samestat(os.fstat(file.fileno()), os.stat("/dev/full"))
        os.dup2(roomy.fileno(), file.fileno())
        print("kept", file=LossyStream(file), flush=True)
    assert (tmp_path / "log").read_text() == "kept\n"


class FailsAt(jaxtrain.Logger):
    """Runs out of space at one line."""

    def __init__(self, key, step):
        self.key, self.step = key, step

    def log(self, trainer, values):
        if self.key in values and trainer.step == self.step:
            raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize("is_written", [False, True])
@pytest.mark.parametrize(
    ("key", "step"), [("val/loss", 9), ("val/loss", 11), ("train/loss", 8), ("train/epoch_loss", 9)]
)
def test_a_line_whose_writing_fails_is_redone(tmp_path, unbroken, key, step, is_written):
    loggers = [FailsAt(key, step), jaxtrain.JSONLLogger()]
    with pytest.raises(OSError, match="No space"):
        trainer(tmp_path, *(reversed(loggers) if is_written else loggers)).fit(11)
    if key == "val/loss" and not is_written:  # No callback has heard of it, so no step is lost.
        assert saved_steps(tmp_path)[-1] == step
    assert outcome(trainer(tmp_path)) == unbroken
