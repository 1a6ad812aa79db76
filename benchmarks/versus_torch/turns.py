"""Each side is a process that waits to be asked. Both ends of that talk are here."""

import json
import os
import resource
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any


class SideFailed(Exception):
    """A side's process has ended. The message has the end of what it printed."""


class Side:
    """Starts `module`, and waits for its first step, which takes `first_step_s` from the launch."""

    def __init__(
        self, module: str, arguments: list[str], environment: Mapping[str, str], log: Path
    ) -> None:
        self._log, started = log, time.perf_counter()
        paths = [str(Path(__file__).parents[2]), environment.get("PYTHONPATH")]
        with log.open("w") as errors:
            self._process = subprocess.Popen(
                [sys.executable, "-m", f"{__package__}.{module}", *arguments],
                env={**environment, "PYTHONPATH": os.pathsep.join(filter(None, paths))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                text=True,
            )
        self.first_loss = self._read()["loss"]
        self.first_step_s = time.perf_counter() - started

    def ask(self, what: str, steps: int = 0) -> dict[str, Any]:
        """`steps` gives `seconds` and the last `loss`; `memory` and `ceiling` give those."""
        print(json.dumps([what, steps]), file=self._process.stdin, flush=True)
        return self._read()

    def _read(self) -> dict[str, Any]:
        if not (line := self._process.stdout.readline()):
            raise SideFailed(f"A side has failed:\n{self._log.read_text()[-3000:]}")
        return json.loads(line)

    def __enter__(self) -> "Side":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()


def serve(
    replies: int,
    wait_for_loss: Callable[[], float],
    device_peak: Callable[[], float | None],
    product: Callable[[], Callable[[], Any]],
) -> Iterator[None]:
    """Advance it after every step. It holds the caller up between turns, and times them.

    Args:
        replies: from `keep_stdout_for_replies`.
        wait_for_loss: the latest step's loss, once the device has finished that step.
        device_peak: an accelerator's peak memory in bytes; None on a CPU.
        product: gives a function that finishes a large matrix product.
    """

    def reply(**values: Any) -> None:
        os.write(replies, json.dumps(values).encode() + b"\n")

    reply(loss=wait_for_loss())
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


def keep_stdout_for_replies() -> int:
    """Sends whatever libraries print to standard error. Gives the descriptor for `serve`."""
    replies = os.dup(1)
    os.dup2(2, 1)
    return replies
