"""One run on its way through many faults, and the checks that follow every command."""

import itertools
import random
import re
import shutil
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.faults import judge, process
from benchmarks.faults.judge import Failure
from benchmarks.faults.places import Folder, Place
from benchmarks.faults.process import Process
from benchmarks.faults.scenarios import Scenario


@dataclass
class Fault:
    """A fault that has landed. Its outcome is `identical`, `warned`, `stopped` or `failed`."""

    kind: str
    detail: str
    outcome: str = "identical"


@dataclass
class Damage:
    """A damaged file, and the campaign's backup of it."""

    fault: Fault
    place: Place
    name: str
    whole: bytes
    broken: bytes
    names: list[str]
    """What a message may call it."""
    checkpoint: str | None = None
    may_stop: bool = False
    excuses: judge.Excuses = field(default_factory=judge.Excuses)

    def remains(self) -> bool:
        return self.name in self.place.names() and self.place.read(self.name) == self.broken


class Chain:
    def __init__(self, scenario: Scenario, seed: int, run: Place, work: Path, logs: Path) -> None:
        self.scenario, self.run, self.work, self.logs = scenario, run, work, logs
        self.chance = random.Random(seed)
        self.cache = Folder(work / "cache")
        self.faults: list[Fault] = []
        self.damages: list[Damage] = []
        self.unanswered: Damage | None = None
        self.excuses = judge.Excuses()
        self.owed = scenario.old_step
        """The newest step that is known to be in a whole checkpoint."""
        self.trainers: list[Process] = []
        self._started: list[Process] = []
        self._numbers = itertools.count(1)

    def note(self, kind: str, detail: str, outcome: str = "identical") -> Fault:
        self.faults.append(Fault(kind, detail, outcome))
        return self.faults[-1]

    def new_log(self, name: str) -> Path:
        return self.logs / f"{next(self._numbers):02}-{name}.log"

    def command(self, arguments: Sequence[str], name: str, **options: Any) -> Process:
        self._started.append(process.command(arguments, self.new_log(name), **options))
        return self._started[-1]

    def close(self) -> None:
        for child in self._started:
            child.kill()

    @property
    def step(self) -> int:
        return self.trainers[0].board.step if self.trainers else self.owed

    def launch(self, **options: Any) -> None:
        """Starts the training command, and waits for nothing."""
        if self.scenario.in_bucket:  # As on a new machine.
            self.drop_cached_data()
        is_stored = self.owed > 0 and self.chance.random() < 0.5
        arguments = self.scenario.arguments(self.run.address, from_stored=is_stored)
        self.trainers = [
            self.command(arguments, "train", variables=variables, **options)
            for variables in launcher_variables(self.scenario.processes)
        ]

    def drop_cached_data(self) -> None:
        for path in self.cache.path.glob("*/"):
            if path.name != "compiled":
                shutil.rmtree(path)

    def train_to(self, step: int, **options: Any) -> bytes:
        """Brings the run to a pause at `step`, or at the file of a `trigger`. Gives which."""
        if self.trainers:
            for trainer in self.trainers:
                trainer.go_on(step)
            reasons = [trainer.wait_for_pause() for trainer in self.trainers]
        else:
            reasons = self._start(pause_step=step, **options)
        if not all(reasons):
            raise self.wrong_ending(f"it should have come to step {step}")
        return reasons[0]

    def _start(self, **options: Any) -> list[bytes]:
        self.launch(**options)
        reasons = [trainer.wait_for_pause() for trainer in self.trainers]
        first, damage = self.trainers[0], self.unanswered
        judge.check_output(first.output)
        self.unanswered = None
        if damage and first.status in (1, 2) and first.board.step <= first.board.first_step + 1:
            if not damage.may_stop:
                raise self.wrong_ending(f"{damage.name} was not the only copy")
            if not judge.says(first.output, "error", damage.names):
                raise self.wrong_ending(f"it should have named {damage.name}")
            damage.fault.outcome = "stopped"
            for earlier in self.damages:  # As its owner would, from a backup.
                if earlier.remains() and (earlier is damage or earlier.checkpoint):
                    earlier.place.write(earlier.name, earlier.whole)
            self.trainers, self.owed = [], max(self.whole_steps(), default=0)
            return self._start(**options)
        if first.board.first_step >= 0:
            judge.check_nothing_lost(first.board.first_step, self.owed, "the resume's start")
            if damage:
                self._hear_warnings(damage, first)
        return reasons

    def _hear_warnings(self, damage: Damage, trainer: Process) -> None:
        trainer.read_pipe()
        if judge.says(trainer.output, "warning", damage.names):
            damage.fault.outcome = "warned"
            self.excuses.lost |= damage.excuses.lost
            self.excuses.forged |= damage.excuses.forged
        elif (damage.checkpoint or "").isdecimal():
            start = trainer.board.first_step
            judge.check_nothing_lost(start, int(damage.checkpoint), "with no warning, the start")

    def ended(self, *statuses: int) -> None:
        """Waits for the end of the training command, and checks what it said and left."""
        for trainer in self.trainers:
            trainer.go_on()
        for trainer in self.trainers:
            trainer.wait()
            judge.check_output(trainer.output)
        if any(trainer.status not in statuses for trainer in self.trainers):
            raise self.wrong_ending(f"{' or '.join(map(str, statuses))} was due")
        self.trainers = []
        self.count_checkpoints()

    def count_checkpoints(self) -> None:
        newest = max(self.whole_steps(), default=0)
        judge.check_nothing_lost(newest, self.owed, "the newest whole checkpoint")
        self.owed = newest

    def wrong_ending(self, expectation: str) -> Failure:
        trainer = next((t for t in self.trainers if t.status is not None), self.trainers[0])
        judge.check_output(trainer.output)
        statuses = [trainer.status for trainer in self.trainers]
        ending = trainer.output.strip()[-400:]
        return Failure("wrong ending", f"status {statuses}, but {expectation}: {ending}")

    def whole_steps(self) -> list[int]:
        """The checkpoints that were finished, and that the campaign has not damaged."""
        damaged = {d.checkpoint for d in self.damages if d.checkpoint and d.remains()}
        return [step for step in self.finished_steps() if str(step) not in damaged]

    def finished_steps(self) -> list[int]:
        # A folder gets its name when it is whole. In a bucket, the checksums are written last.
        mark = "checksums.json" if self.scenario.in_bucket else "checkpoint.json"
        pattern = re.compile(rf"checkpoints/(\d+)(\.replaced)?/{mark}")
        return sorted(
            {int(found[1]) for found in map(pattern.fullmatch, self.run.names()) if found}
        )

    def unfinished_files(self) -> set[str]:
        """The files of checkpoints that are being written or deleted."""
        settled = rf"checkpoints/({'|'.join(map(str, self.finished_steps()))}|frozen-\w+)/"
        names = (name for name in self.run.names() if name.startswith("checkpoints/"))
        return {name for name in names if not re.match(settled, name) and "damaged" not in name}


def launcher_variables(count: int) -> list[dict[str, str]]:
    """The environment of each process, as `torchrun` would set it on loopback."""
    if count == 1:
        return [{}]
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    shared = {"WORLD_SIZE": str(count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    return [{**shared, "RANK": str(rank), "JAXTRAIN_TIMEOUT": "10"} for rank in range(count)]
