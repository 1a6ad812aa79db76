"""`eval` and `export` beside a fault. They must give a result of the unbroken run."""

import json
import math
import shutil
from collections.abc import Iterable
from typing import Any

from benchmarks.faults import judge, places
from benchmarks.faults.chain import Chain
from benchmarks.faults.judge import Failure
from benchmarks.faults.probe import FileTrigger
from benchmarks.faults.process import Process
from benchmarks.faults.reference import Reference, exported_weights
from benchmarks.faults.scenarios import SAVE_EVERY


def reader_during_pruning(chain: Chain, reference: Reference) -> None:
    """Holds a reader at a file of the newest checkpoint until the run has deleted that one."""
    chain.train_to(_after_save(chain.step))
    step = _settle(chain)
    trigger = FileTrigger(chain.chance.randint(1, 12), f"/checkpoints/{step}/", changes=False)
    name = chain.chance.choice(["eval", "export"])
    reader = _start(chain, name, trigger=trigger)
    is_held = reader.wait_for_pause()
    while is_held and step in chain.finished_steps() and chain.step < step + 3 * SAVE_EVERY:
        chain.train_to(chain.step + SAVE_EVERY)
        _settle(chain)
    if is_held and step not in chain.finished_steps():  # The best one is never pruned.
        chain.note(f"{name} during pruning", f"held at read {trigger.count} of checkpoint {step}")
    reader.wait()
    _check_result(chain, reference, reader, name, {step, *chain.finished_steps()})


def read_damaged_run(chain: Chain, reference: Reference) -> None:
    """A reader may refuse damage that it cannot mend, but must never use it."""
    damage, name = chain.unanswered, chain.chance.choice(["eval", "export"])
    steps = {chain.owed, *chain.finished_steps()[-1:]}
    if any(step <= chain.scenario.old_step or step % SAVE_EVERY for step in steps):
        return  # The unbroken run has no such checkpoint.
    reader = _start(chain, name)
    reader.wait()
    judge.check_output(reader.output)
    if reader.status and damage.may_stop and judge.says(reader.output, "error", damage.names):
        return
    _check_result(chain, reference, reader, name, steps)


def export_to_full_disk(chain: Chain) -> None:
    free = 4096 * chain.chance.randrange(3)
    shutil.rmtree(chain.work / "out", ignore_errors=True)  # Or that would make room.
    with places.filled(chain.work, free):
        reader = _start(chain, "export")
        reader.wait()
    chain.note("full disk during export", f"{free} bytes free", "stopped")
    judge.check_output(reader.output)
    words = (str(chain.work), "space")
    if not reader.status or not all(judge.says(reader.output, "error", [word]) for word in words):
        raise Failure("wrong ending", f"export has status {reader.status}: {reader.output[-400:]}")


def _after_save(step: int) -> int:
    return (step // SAVE_EVERY + 1) * SAVE_EVERY + 1


def _settle(chain: Chain) -> int:
    """Waits for the save that a paused run has in the background, and gives its step."""
    step = chain.step // SAVE_EVERY * SAVE_EVERY
    for _ in range(3000):
        if step in chain.finished_steps() and not chain.unfinished_files():
            chain.count_checkpoints()
            return step
        chain.trainers[0].next_pause(0.02)
    raise Failure("hang", f"the save of step {step} did not finish in a minute")


def _start(chain: Chain, name: str, **options: Any) -> Process:
    shutil.rmtree(chain.work / "out", ignore_errors=True)
    rest = ["--json"] if name == "eval" else ["--out", str(chain.work / "out")]
    return chain.command([name, chain.run.address, "--checkpoint=latest", *rest], name, **options)


def _check_result(
    chain: Chain, reference: Reference, reader: Process, name: str, steps: Iterable[int]
) -> None:
    judge.check_output(reader.output)
    if reader.status:
        raise Failure("wrong ending", f"{name} has status {reader.status}: {reader.output[-400:]}")
    steps = sorted((step for step in steps if step % SAVE_EVERY == 0), reverse=True)
    if name == "eval":
        line = next(line for line in reader.output.splitlines() if line.startswith("{"))
        found = json.loads(line)[chain.scenario.figure]
        is_right = any(math.isclose(found, reference.figure(s), rel_tol=1e-6) for s in steps)
    else:
        weights = exported_weights(chain.work / "out")
        is_right = any(weights == reference.export(step) for step in steps)
    if not is_right:
        raise Failure("wrong result", f"{name} matches none of the checkpoints {steps}")
