"""Each side is a process that waits to be asked. Both ends of that talk are here."""

import contextlib
import json
import os
import resource
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from jaxtrain.errors import ConfigError, JaxtrainError

_REPLIES = "JAXTRAIN_BENCHMARK_REPLIES"  # Holds the descriptor that a side answers on.


class SideFailed(JaxtrainError):
    """A side's process has ended. The message has the end of what it printed."""


class Side:
    """Starts `python ARGUMENTS`, and waits for its first step.

    Attributes:
        first_step_s: from the launch until that step's loss was read.
    """

    def __init__(self, arguments: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self.log, started = log, time.perf_counter()
        ours, theirs = os.pipe()
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [sys.executable, *arguments],
                env={**environment, _REPLIES: str(theirs)},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[theirs],
                bufsize=0,
            )
        os.close(theirs)
        self._replies = os.fdopen(ours)
        try:
            first = self._read()
        except BaseException:
            self.close()
            raise
        self.first_loss = first["loss"]
        self.first_step_s = time.perf_counter() - started

    def ask(self, what: str, steps: int = 0) -> dict[str, Any]:
        """`steps` gives `seconds` and the last `loss`; `memory` and `ceiling` give those."""
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # Reading will tell why.
            self._process.stdin.write(json.dumps([what, steps]).encode() + b"\n")
        return self._read()

    def _read(self) -> dict[str, Any]:
        if line := self._replies.readline():
            return json.loads(line)
        status, printed = self._process.wait(), self.log.read_text(errors="replace")
        _, found, message = f"\n{printed}".rpartition("\nerror: ")
        if found and "Traceback" not in printed:  # The command's own account of it.
            raise (ConfigError if status == 2 else SideFailed)(message.strip())
        ending = "was killed, perhaps for lack of memory" if status == -9 else "has failed"
        raise SideFailed(f"The side {self.log.stem} {ending}:\n{printed[-3000:]}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        self._replies.close()


def serve(
    wait_for_loss: Callable[[], float],
    device_peak: Callable[[], float | None] = lambda: None,
    product: Callable[[], Callable[[], Any]] = lambda: lambda: None,
) -> Iterator[None]:
    """Call it just before the first step, and advance the result after every step.

    It holds the caller up between turns, and times them.

    Args:
        wait_for_loss: the latest step's loss, once the device has finished that step.
        device_peak: an accelerator's peak memory in bytes; None on a CPU.
        product: gives a function that finishes a large matrix product.
    """

    def reply(**values: Any) -> None:
        os.write(int(os.environ[_REPLIES]), json.dumps(values).encode() + b"\n")

    def answer(started: float) -> Iterator[None]:
        reply(loss=wait_for_loss(), seconds=time.perf_counter() - started)
        for line in sys.stdin:
            what, steps = json.loads(line)
            if what == "steps":
                started = time.perf_counter()
                for _ in range(steps):
                    yield
                reply(loss=wait_for_loss(), seconds=time.perf_counter() - started)
            elif what == "memory":
                unit = 1 if sys.platform == "darwin" else 1024
                host = unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
                reply(peak_mb=(device_peak() or host) / 1e6)
            else:
                reply(seconds=min(timeit.repeat(product(), number=1, repeat=12)))
        os._exit(1)  # The parent is gone.

    return answer(time.perf_counter())


def turns_override(mode: str, folder: Path, *others: Mapping[str, Any]) -> str:
    """The override that makes `jaxtrain train` a side. `others` are callbacks that go before."""
    turns = {
        "target": "jaxtrain.tools.benchmark.jax_side:Turns",
        "mode": mode,
        "folder": str(folder),
    }
    return f"callbacks={json.dumps([*others, turns], ensure_ascii=False)}"
