"""Flips a bit in a file of the run folder or the cache, or cuts it short, between two commands."""

import re

from benchmarks.faults import judge
from benchmarks.faults.chain import Chain, Damage
from benchmarks.faults.places import Place
from benchmarks.faults.scenarios import read_files

_GROUPS = {
    "a checkpoint": r"checkpoints/\d+/",
    "the frozen weights": r"(checkpoints/)?frozen",
    "the logs": r"metrics\.jsonl$|tensorboard/",
    "the run's other files": "",
}


def damage_file(chain: Chain) -> None:
    """Draws a group first, since most files are a checkpoint's and few of them matter as much."""
    groups = _files_by_group(chain)
    group = chain.chance.choices(
        list(groups), [3 if name == "a checkpoint" else 2 for name in groups]
    )[0]
    place: Place = chain.cache if "cache" in group else chain.run
    names = groups[group]
    newest = [name for name in names if name.startswith(f"checkpoints/{chain.owed}/")]
    name = chain.chance.choice(newest if newest and chain.chance.random() < 0.7 else names)
    if not (whole := place.read(name)):
        return
    offset = chain.chance.randrange(len(whole))
    if chain.chance.random() < 0.6:
        flipped = whole[offset] ^ 1 << chain.chance.randrange(8)
        how, broken = "flipped bit", whole[:offset] + bytes([flipped]) + whole[offset + 1 :]
    else:
        how, broken = "cut", whole[:offset]

    logs_before = judge.read_logs(read_files(place)) if group == "the logs" else {}
    place.write(name, broken)
    fault = chain.note(f"{how} in {group}", f"{name}, byte {offset} of {len(whole)}")
    damage = Damage(fault, place, name, whole, broken, names=[name.rpartition("/")[2]])
    chain.damages.append(damage)
    chain.unanswered = damage

    if group == "a checkpoint":
        damage.checkpoint = name.split("/")[1]
        damage.names = [f"checkpoints/{damage.checkpoint}"]
        chain.excuses.checkpoints.update(damage.names)
        chain.owed = max(chain.whole_steps(), default=0)
        if not chain.owed:
            damage.names, damage.may_stop = [f"{chain.run.address}/checkpoints"], True
    elif group == "the frozen weights":
        damage.names, damage.may_stop = [re.search(r"frozen[^/]*", name)[0]], True
    elif group == "the logs":
        for log, after in judge.read_logs(read_files(place)).items():
            damage.excuses.lost |= {(log, entry) for entry in set(logs_before[log]) - set(after)}
            damage.excuses.forged |= {(log, entry) for entry in set(after) - set(logs_before[log])}
    elif place is chain.run:
        damage.may_stop = True


def _files_by_group(chain: Chain) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    damaged = {damage.name for damage in chain.damages if damage.remains()}
    left_over = chain.unfinished_files()
    for name in chain.run.names():
        group = next(group for group, pattern in _GROUPS.items() if re.match(pattern, name))
        if name not in damaged:
            groups.setdefault("the run's other files" if name in left_over else group, []).append(
                name
            )
    if chain.owed <= chain.scenario.old_step > 0:  # Format 1 has checksums for these alone.
        groups = {group: groups[group] for group in list(_GROUPS)[:2] if group in groups}
    for name in chain.cache.names():
        is_compiled = name.startswith("compiled/")
        if name not in damaged and (is_compiled or not chain.scenario.in_bucket):
            groups.setdefault(
                "the cached programs" if is_compiled else "the cached data", []
            ).append(name)
    return groups
