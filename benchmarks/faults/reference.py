"""The unbroken run of a scenario, made once, with the checkpoint of every regular save."""

import hashlib
import shutil
from pathlib import Path

from benchmarks.faults import process
from benchmarks.faults.chain import launcher_variables
from benchmarks.faults.places import Folder
from benchmarks.faults.scenarios import SAVE_EVERY, Scenario, read_outcome


class Reference:
    """Trains in `work`, always on a disk, and keeps the run and its warm cache in `home`."""

    def __init__(self, scenario: Scenario, work: Path, home: Path) -> None:
        self.home, self._figure = home, scenario.figure
        home.mkdir()
        scenario.set_up(work)
        arguments = [*scenario.arguments(str(work / "run")), f"checkpoint.keep_every={SAVE_EVERY}"]
        # jaxtrain would not store the quickest programs, and every restart would compile them.
        store_all = {
            "JAX_COMPILATION_CACHE_DIR": str(work / "cache/compiled"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        self._finish(
            *(
                process.command(arguments, home / f"{rank}.log", variables=variables | store_all)
                for rank, variables in enumerate(launcher_variables(scenario.processes))
            )
        )
        self.outcome = read_outcome(Folder(work / "run"), home / "load.log")
        for name in ("run", "cache"):
            shutil.copytree(work / name, home / name)

    def figure(self, step: int) -> float | None:
        """What the evaluation at `step` gave for the scenario's `figure`."""
        entries = self.outcome.logs["metrics.jsonl"]
        return next(
            (value for at, key, value in entries if (at, key) == (step, self._figure)), None
        )

    def export(self, step: int) -> str:
        out = self.home / f"export-{step}"
        if not out.exists():
            source = [str(self.home / "run"), "--checkpoint", str(step)]
            log = self.home / f"export-{step}.log"
            self._finish(process.command(["export", *source, "--out", str(out)], log))
        return exported_weights(out)

    def _finish(self, *children: process.Process) -> None:
        try:
            for child in children:
                if child.wait():
                    raise SystemExit(f"A command fails without any fault:\n{child.output}")
        finally:
            for child in children:
                child.kill()


def exported_weights(folder: Path) -> str:
    return hashlib.sha256((folder / "model.safetensors").read_bytes()).hexdigest()
