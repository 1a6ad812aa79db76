"""Why a resumed run's loader would not give the batches that the stored run had."""

from collections.abc import Mapping
from typing import Any

from jaxtrain.data.loader.quotas import Mixture


def order_differences(now: Mapping[str, Any], stored: Mapping[str, Any], step: int) -> list[str]:
    """Why two `describe()` results differ in a batch before `step` or in the epoch's length."""

    keys = []
    if step > 0 or _steps_per_epoch(now) != _steps_per_epoch(stored):
        keys += ["tasks", "batch_size"]
        if _total_rows(now) % now["batch_size"]:  # Otherwise there is no short batch to drop.
            keys.append("drop_last")
    if step > 0:
        keys += ["strategy", "shuffle"]
        if now["shuffle"] and stored["shuffle"]:
            keys.append("seed")
    found = [
        f"{key} changed from {_shown(stored, key)} to {_shown(now, key)}."
        for key in keys
        if _shown(stored, key) != _shown(now, key)
    ]
    if "weights" in now and "weights" in stored and _shown(now, "tasks") == _shown(stored, "tasks"):
        found += _share_differences(now, stored, step)
    return found


def _total_rows(order: Mapping[str, Any]) -> int:
    return sum(size for _, size in order["tasks"])


def _steps_per_epoch(order: Mapping[str, Any]) -> int:
    full, rest = divmod(_total_rows(order), order["batch_size"])
    return full + 1 if rest and not order["drop_last"] else full


def _shown(order: Mapping[str, Any], key: str) -> str:
    if key == "tasks":
        return ", ".join(f"{name!r} ({size} rows)" for name, size in order[key])
    return str(order[key])


def _share_differences(now: Mapping[str, Any], stored: Mapping[str, Any], step: int) -> list[str]:
    sizes = [size for _, size in now["tasks"]]
    old, new = (Mixture(sizes, order["weights"], order["temperature"]) for order in (stored, now))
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
