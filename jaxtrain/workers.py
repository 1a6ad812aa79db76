"""Processes that call a function of a number: to make a step's batch, or to prepare a shard.

Grain's own workers use `multiprocessing`, which runs the user's main module again in each of them
(and so may claim the accelerator), lets a signal kill them while they start, and leaves a tracker
process behind. `loky` cures only the first. These start from a clean interpreter and answer over
a socket, with no shared memory. Only bytes that this run itself wrote are unpickled.
"""

import io
import logging
import mmap
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle
import numpy as np

from jaxtrain.errors import DataError, JaxtrainError

logger = logging.getLogger(__name__)

# Signals are the trainer's business: it needs batches until it has finished its step and saved.
_PROGRAM = """
import signal, sys
for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU"):
    signal.signal(getattr(signal, name), signal.SIG_IGN)
sys.path[:] = sys.argv[3:]
from jaxtrain.workers import serve
from jaxtrain.terminal import lossy_output
with lossy_output():
    serve(int(sys.argv[1]), int(sys.argv[2]))
"""
_NO_ACCELERATORS = {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}


class Worker:
    """A child process that answers one request at a time."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            arguments = [str(theirs.fileno()), str(os.getpid()), *map(str, sys.path)]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | _NO_ACCELERATORS,
                # Keeps a signal to the trainer's group away until the worker can ignore it.
                start_new_session=True,
            )

    def ask(self, request: Any) -> Any:
        """Sends the pickled function first, and after that numbers to call it with."""
        try:
            self._connection.send(request)
            answer = self._connection.recv()
        except (EOFError, OSError):
            raise JaxtrainError(
                f"A data worker ended with status {self._process.wait()}. It may have run out of "
                "memory or crashed in the source: lower workers, or set it to 0 to see why."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def kill(self) -> None:
        """Ends the process, which wakes a thread that waits in `ask`."""
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        """Ends the process and frees its socket. No thread may still be in `ask`."""
        self.kill()
        self._connection.close()


def start_workers(read: Callable[[int], Any], count: int) -> list[Worker]:
    """`count` workers that each hold a copy of `read`; or none, with a warning, if that fails."""
    workers: list[Worker] = []
    try:
        payload = io.BytesIO()
        _Pickler(payload).dump(read)
        workers.extend(Worker() for _ in range(count))
        for worker in workers:
            worker.ask(payload.getvalue())
    except BaseException as error:
        for worker in workers:
            worker.close()
        if not isinstance(error, Exception):
            raise
        logger.warning("The data cannot reach worker processes (%s); a thread reads it.", error)
        return []
    return workers


class _Pickler(cloudpickle.Pickler):
    """Sends a read-only memory map as its file name, where pickle would copy its contents."""

    def reducer_override(self, obj: Any) -> Any:
        whole_map = isinstance(obj, np.memmap) and isinstance(obj.base, mmap.mmap)
        if whole_map and obj.mode == "r" and obj.filename:
            order = "C" if obj.flags.c_contiguous else "F"
            return np.memmap, (obj.filename, obj.dtype, "r", obj.offset, obj.shape, order)
        return super().reducer_override(obj)


def serve(descriptor: int, parent: int) -> None:
    """The worker's main function."""
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    connection = Connection(descriptor)
    read = None
    try:
        while True:
            request = connection.recv()
            try:
                if read is None:
                    read, answer = pickle.loads(request), pickle.dumps(None)
                else:
                    answer = pickle.dumps(read(request), pickle.HIGHEST_PROTOCOL)
            except Exception as error:
                # The user's own exception types might not survive the trip.
                ours = isinstance(error, JaxtrainError)
                report = error if ours else DataError(f"{type(error).__name__}: {error}")
                report.add_note(f"In a data worker:\n{traceback.format_exc()}")
                answer = pickle.dumps(report)
            connection.send_bytes(answer)
    except (EOFError, OSError):
        return  # The parent is gone.


def _end_with(parent: int) -> None:
    """A worker that is busy in a source would not notice its socket closing."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)
