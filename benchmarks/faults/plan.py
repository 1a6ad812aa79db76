"""Draws a seed's faults one after another, and takes its run to the end."""

from functools import partial

from benchmarks.faults import damage, interruptions, judge, readers
from benchmarks.faults.chain import Chain
from benchmarks.faults.reference import Reference
from benchmarks.faults.scenarios import SAVE_EVERY, read_outcome


def break_and_finish(chain: Chain, reference: Reference, faults: int, can_fill: bool) -> None:
    """Raises a `judge.Failure` at the first broken promise."""
    scenario, chance = chain.scenario, chain.chance
    while len(chain.faults) < faults and chain.step < scenario.steps - 3 * SAVE_EVERY - 1:
        weights = _next_faults(chain, reference, can_fill)
        chance.choices(list(weights), list(weights.values()))[0](chain)
        is_between_commands = not chain.trainers and not chain.unanswered
        if is_between_commands and scenario.processes == 1 and chance.random() < 0.85:
            damage.damage_file(chain)
            if chain.unanswered and chance.random() < 0.2:
                readers.read_damaged_run(chain, reference)
    chain.train_to(scenario.steps)
    chain.ended(0)
    judge.check_nothing_lost(chain.owed, scenario.steps, "the last checkpoint")
    found = read_outcome(chain.run, chain.new_log("load"))
    judge.check_outcome(found, reference.outcome, chain.excuses)


def _next_faults(chain: Chain, reference: Reference, can_fill: bool) -> dict:
    """The faults that fit where the run stands, each with its weight."""
    scenario, is_down = chain.scenario, not chain.trainers
    if scenario.processes > 1:
        return {interruptions.peer_death: 2, interruptions.caught_signal: 1}
    weights = {interruptions.kill: 2}
    if is_down:
        weights[interruptions.kill_in_save] = 5
    if is_down and not chain.unanswered:  # A kill could hide the warning that damage is due.
        weights[interruptions.start_up_kill] = 8
    if chain.owed == scenario.old_step > 0:
        return weights
    weights[interruptions.caught_signal] = 8
    if is_down:
        weights[interruptions.closed_pipe] = 2
    if scenario.in_bucket:
        return weights | {interruptions.short_outage: 10, interruptions.lasting_outage: 5}
    if can_fill:
        weights[interruptions.full_disk] = 2
    if can_fill and is_down and chain.owed and not chain.unanswered:
        weights[readers.export_to_full_disk] = 2
    if chain.step < scenario.steps - 5 * SAVE_EVERY:
        weights[partial(readers.reader_during_pruning, reference=reference)] = 1.5
    return weights
