"""Faults that end a run, or try to: signals, kills, a closed pipe, a full disk, an outage.

Each takes a chain, and notes a fault there only if it has landed.
"""

import signal
import time

from benchmarks.faults import judge, places
from benchmarks.faults.chain import Chain
from benchmarks.faults.probe import FileTrigger
from benchmarks.faults.scenarios import SAVE_EVERY

KILLED = -signal.SIGKILL
CAUGHT = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1)


def _soon(chain: Chain) -> int:
    return chain.step + chain.chance.randint(1, SAVE_EVERY + 1)


def _before_save(chain: Chain) -> int:
    """The next step that is followed by a regular save."""
    return (chain.step // SAVE_EVERY + 1) * SAVE_EVERY


def _maybe_run_on(chain: Chain, longest: float) -> None:
    """Half of the faults land in a pause, and half wherever the run is a moment later."""
    if chain.chance.random() < 0.5:
        for trainer in chain.trainers:
            trainer.go_on(trainer.board.step + SAVE_EVERY)
        time.sleep(chain.chance.uniform(0, longest))


def caught_signal(chain: Chain) -> None:
    chain.train_to(_soon(chain))
    _maybe_run_on(chain, 0.02)
    number, rank = chain.chance.choice(CAUGHT), chain.chance.randrange(len(chain.trainers))
    kind = number.name if len(chain.trainers) == 1 else "signal to one of two processes"
    chain.note(kind, f"{number.name} to process {rank} at step {chain.step}")
    _stop_with(chain, number, rank)


def _stop_with(chain: Chain, number: int, rank: int = 0) -> None:
    trainers = chain.trainers
    trainers[rank].send(number)
    chain.ended(128 + number)
    for trainer in trainers:
        judge.check_nothing_lost(chain.owed, trainer.board.step, "after a signal, the checkpoint")


def closed_pipe(chain: Chain) -> None:
    """The reader goes away. The run must go on, and still save for a signal."""
    chain.train_to(_soon(chain), piped=True)
    chain.trainers[0].close_pipe()
    number = chain.chance.choice(CAUGHT[:3])
    chain.note("closed pipe", f"at step {chain.step}, and then {number.name}")
    if chain.chance.random() < 0.5:
        chain.train_to(chain.step + SAVE_EVERY)
    _stop_with(chain, number)


def kill(chain: Chain) -> None:
    chain.train_to(_soon(chain))
    _maybe_run_on(chain, 0.1)
    _kill(chain)


def kill_in_save(chain: Chain) -> None:
    step = _before_save(chain)
    if chain.scenario.in_bucket:
        chain.train_to(step)
        chain.trainers[0].go_on(step + 2 * SAVE_EVERY)
        time.sleep(chain.chance.uniform(0, 0.5))
        return _kill(chain)
    trigger = FileTrigger(chain.chance.randint(1, 40), "/checkpoints/", from_step=step)
    is_held = chain.train_to(step + 2 * SAVE_EVERY + 1, trigger=trigger) == b"f"
    if chain.chance.random() < 0.3:  # Arrays are written from C++, where nothing can pause.
        chain.trainers[0].go_on(chain.step + 1)
        time.sleep(chain.chance.uniform(0, 0.02))
        is_held = False
    _kill(chain, is_in_save=is_held)


def _kill(chain: Chain, is_in_save: bool = False) -> None:
    trainer = chain.trainers[0]
    trainer.kill()
    kind = "SIGKILL inside a save" if is_in_save or chain.unfinished_files() else "SIGKILL"
    if chain.owed == chain.scenario.old_step > 0:
        kind = "SIGKILL in the first resume of format 1"
    chain.note(kind, f"at step {trainer.board.step}")
    chain.ended(KILLED)


def start_up_kill(chain: Chain) -> None:
    """At one of the first writes, or by the clock; half of the time while data is prepared."""
    if chain.chance.random() < 0.5:
        chain.drop_cached_data()
    number = chain.chance.choice([signal.SIGKILL] * 4 + [signal.SIGINT, signal.SIGTERM])
    trigger = FileTrigger(chain.chance.randint(1, 15), str(chain.work))
    if chain.chance.random() < 0.7:
        chain.launch(pause_step=chain.owed + 1, trigger=trigger)
        chain.trainers[0].wait_for_pause()
    else:
        chain.launch(pause_step=0)  # The clock starts when the command does.
        chain.trainers[0].wait_for_pause()
        chain.trainers[0].go_on(chain.owed + 1)
        chain.trainers[0].next_pause(chain.chance.uniform(0.05, 0.6))
    trainer = chain.trainers[0]
    if trainer.status is not None:
        raise chain.wrong_ending("it should have started")
    if trainer.board.step > max(trainer.board.first_step, 0):  # Too late for this kind.
        return _kill(chain)
    kind = f"{'SIGKILL' if number == signal.SIGKILL else 'signal'} during start-up"
    if chain.owed == chain.scenario.old_step > 0 and number == signal.SIGKILL:
        kind = "SIGKILL in the first resume of format 1"
    chain.note(kind, f"{number.name} before the first step")
    trainer.send(number)
    chain.ended(-number, 128 + number)


def peer_death(chain: Chain) -> None:
    chain.train_to(_soon(chain))
    _maybe_run_on(chain, 0.1)
    rank = chain.chance.randrange(2)
    chain.note("death of one of two processes", f"process {rank} at step {chain.step}")
    chain.trainers[rank].kill()
    chain.ended(KILLED, 1, -signal.SIGABRT)  # JAX itself aborts a process that loses its peers.


def full_disk(chain: Chain) -> None:
    free, is_at_start = 4096 * chain.chance.randrange(12), chain.chance.random() < 0.2
    if chain.trainers or chain.unanswered or not is_at_start:
        chain.train_to(_soon(chain))
    step, until = chain.step, chain.step + 2 * SAVE_EVERY + 1
    with places.filled(chain.work, free):
        if chain.trainers:
            chain.trainers[0].go_on(until)
        else:
            chain.launch(pause_step=until)
        trainer = chain.trainers[0]
        if trainer.wait_for_pause():  # Pruning made room, or the failure is not yet reported.
            trainer.send(signal.SIGTERM)
            trainer.wait()
    if trainer.status == 128 + signal.SIGTERM and "No space" not in trainer.output:
        return chain.ended(trainer.status)
    chain.note("full disk", f"{free} bytes free from step {step}", "stopped")
    _must_stop(chain, str(chain.work), "space")


def _must_stop(chain: Chain, *words: str) -> None:
    for word in words:
        if not judge.says(chain.trainers[0].output, "error", [word]):
            raise chain.wrong_ending(f"an error should have said {word}")
    chain.ended(1, 2)


def short_outage(chain: Chain) -> None:
    """The same process must get past it, and finish its next saves."""
    chain.train_to(_before_save(chain))
    server, trainer, step = chain.run.server, chain.trainers[0], chain.step
    _maybe_run_on(chain, 0.3)
    status = chain.chance.choice([503, 507])
    server.call("fail", status)
    before = server.call("count_requests")
    trainer.go_on(step + 2 * SAVE_EVERY + 1)
    time.sleep(chain.chance.uniform(0.3, 1))
    refused = server.call("count_requests") - before
    server.call("recover")
    if refused:
        chain.note("short bucket outage", f"{refused} answers of {status} from step {step}")
    chain.train_to(step + 2 * SAVE_EVERY + 1)
    chain.count_checkpoints()
    judge.check_nothing_lost(chain.owed, step, "after the outage, the newest checkpoint")


def lasting_outage(chain: Chain) -> None:
    chain.train_to(_soon(chain))
    _maybe_run_on(chain, 0.3)
    chain.note("lasting bucket outage", f"from step {chain.step}", "stopped")
    chain.run.server.call("fail")
    try:
        chain.trainers[0].wait()
    finally:
        chain.run.server.call("recover")
    _must_stop(chain, chain.run.address)
