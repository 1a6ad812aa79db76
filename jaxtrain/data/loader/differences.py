"""Why a resumed run's loader would not give the batches that the stored run had."""

from collections.abc import Mapping
from typing import Any

from jaxtrain.data.loader.quotas import Mixture


def order_differences(now: Mapping[str, Any], stored: Mapping[str, Any], step: int) -> list[str]:
    """Why two `describe()` results differ in a batch before `step` or in the epoch's length."""

    def epoch_length(facts: Mapping[str, Any], drop_last: bool) -> int:
        full, rest = divmod(sum(size for _, size in facts["tasks"]), facts["batch_size"])
        return full + bool(rest and not drop_last)

    keys = []
    if step or epoch_length(now, now["drop_last"]) != epoch_length(stored, stored["drop_last"]):
        keys += ["tasks", "batch_size"]
        keys += ["drop_last"] * (epoch_length(now, True) != epoch_length(now, False))
    if step:
        keys += ["strategy", "shuffle"] + ["seed"] * (now["shuffle"] and stored["shuffle"])

    def shown(facts: Mapping[str, Any], key: str) -> str:
        if key == "tasks":
            return ", ".join(f"{name!r} ({size} rows)" for name, size in facts[key])
        return str(facts[key])

    found = [
        f"{key} changed from {shown(stored, key)} to {shown(now, key)}."
        for key in keys
        if shown(stored, key) != shown(now, key)
    ]
    if "weights" in now and "weights" in stored and shown(now, "tasks") == shown(stored, "tasks"):
        found += _share_differences(now, stored, step)
    return found


def _share_differences(now: Mapping[str, Any], stored: Mapping[str, Any], step: int) -> list[str]:
    sizes = [size for _, size in now["tasks"]]
    old, new = (Mixture(sizes, facts["weights"], facts["temperature"]) for facts in (stored, now))
    for start in sorted({*old.starts, *new.starts}):
        if start < step and old.at(start) != new.at(start):
            if stored["temperature"] != now["temperature"]:
                return [
                    f"temperature changed from {stored['temperature']} to {now['temperature']}."
                ]
            was, is_now = (":".join(f"{float(s):.4g}" for s in m.at(start)) for m in (old, new))
            return [
                f"weights changed the shares at step {start} from {was} to {is_now}; "
                f"they may change from step {step} on."
            ]
    return []
