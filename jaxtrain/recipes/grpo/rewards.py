"""Calls reward functions as TRL does, and turns their values into advantages."""

import math
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxtrain import Config, ConfigError, DataError, find_score, with_columns

Record = Mapping[str, Any]
"""A row's `record`, parsed."""


class Rewards:
    """The config's reward functions, with their `names` and weights, and the tasks that each has.

    Args:
        sources: for each task, the config's task that it comes from.
    """

    def __init__(self, config: Config, sources: Mapping[str, str]) -> None:
        own = {name: config.data.tasks[source].rewards for name, source in sources.items()}
        self._of_task = {name: config.grpo.rewards if x is None else x for name, x in own.items()}
        self._targets = list(dict.fromkeys(t for some in self._of_task.values() for t in some))
        self._functions = list(map(_function, self._targets))
        self.names = [target.rpartition(":")[2] for target in self._targets]
        if twice := [name for name in self.names if [*self.names, "std"].count(name) > 1]:
            raise ConfigError(f"Two figures would be logged as reward_{twice[0]}. Rename a reward.")
        if config.purpose == "train" and (unknown := config.grpo.weights.keys() - self.names):
            raise ConfigError(
                f"grpo.weights has {min(unknown)!r}, but the rewards are: {', '.join(self.names)}."
            )
        self._weights = np.array([config.grpo.weights.get(name, 1) for name in self.names], float)

    def __call__(self, records: Sequence[Record], **columns: Any) -> np.ndarray:
        """`[answers, rewards]`, with NaN where a reward gave None or is not the task's.

        There is a record for each answer, and so is there an item in each of `columns` that is a
        list. One is the `completions`, as texts.
        """
        values = np.full((len(records), len(self.names)), np.nan)
        for number, target in enumerate(self._targets):
            rows = [n for n, one in enumerate(records) if target in self._of_task[one["task"]]]
            if rows:
                values[rows, number] = self._call(number, records, columns, rows)
        return values

    def check_references(self, task: str, records: Iterable[Record]) -> None:
        """Refuses a built-in score for a task in which it would never give a reward."""
        scores = [target for target in self._of_task[task] if ":" not in target]
        if scores and not any(record["references"] for record in records):
            raise ConfigError(
                f"The reward {scores[0]} needs true answers, and no record of {task!r} has one. "
                "Name their field, as in `fields: {prompt: problem, completion: solution}`."
            )

    def totals(self, values: np.ndarray) -> np.ndarray:
        """The weighted sums over the last axis. NaN where no reward gave a value."""
        return np.where(np.isnan(values).all(-1), np.nan, np.nansum(values * self._weights, -1))

    def _call(
        self, number: int, records: Sequence[Record], columns: Mapping[str, Any], rows: list[int]
    ) -> list[float]:
        def failure(row: int, what: str) -> DataError:
            return DataError(
                f"The reward {self._targets[number]}, on {records[row]['source']}, {what}"
            )

        def bound(rows: list[int]) -> Callable[[], Any]:
            own = {
                k: [x[n] for n in rows] if isinstance(x, list) else x for k, x in columns.items()
            }
            return _bound(self._functions[number], [records[n] for n in rows], own)

        call = bound(rows)
        try:
            found = call()
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            what = f"raised {error!r:.300} at {place.filename} line {place.lineno}."
            raise failure(next((n for n in rows if _raises(bound, n)), rows[0]), what) from error
        found = found.tolist() if hasattr(found, "tolist") else found
        if not isinstance(found, list | tuple) or len(found) != len(rows):
            what = f"{len(found)} value(s)" if isinstance(found, list | tuple) else f"{found!r:.60}"
            raise failure(rows[0], f"gave {what} for {len(rows)} completions. Give one for each.")
        for row, value in zip(rows, found, strict=True):
            if value is not None and not (hasattr(value, "__float__") and math.isfinite(value)):
                raise failure(row, f"gave {value!r:.60}. Give a finite number, or None.")
        return [math.nan if value is None else float(value) for value in found]


def group_statistics(totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The advantages, `[prompts, group]`, and each group's deviation. NaN stands for no reward.

    Equal rewards give exactly none, however their mean is rounded.
    """
    rewards = np.ma.masked_invalid(totals)
    has_signal = (rewards.max(1) > rewards.min(1)).filled(False)
    spread = np.where(has_signal, rewards.std(1, ddof=1).filled(0), 0)
    advantages = (rewards - rewards.mean(1, keepdims=True)).filled(0) / (spread[:, None] + 1e-4)
    return advantages * has_signal[:, None], spread


def _bound(
    function: Callable[..., Any], records: list[Record], given: dict[str, Any]
) -> Callable[[], Any]:
    """With TRL's arguments, in which a chat's completion is a list of one message."""
    completions = [
        text if isinstance(record["prompt"], str) else [{"role": "assistant", "content": text}]
        for record, text in zip(records, given["completions"], strict=True)
    ]
    rows = [{"references": record["references"], **record["fields"]} for record in records]
    for row in rows:
        row.pop("prompt", None)
    prompts = [record["prompt"] for record in records]
    return with_columns(function, rows, **given | {"prompts": prompts, "completions": completions})


def _raises(bound: Callable[[list[int]], Callable[[], Any]], row: int) -> bool:
    try:
        bound([row])()
    except Exception:
        return True
    return False


def _function(target: str) -> Callable[..., Any]:
    """The user's function, or a built-in score of each answer alone. `cer` counts against."""
    score = find_score(target, "grpo.rewards")
    if ":" in target:
        return score
    if target == "cider":
        raise ConfigError("cider needs many records at once, so it is no reward. Try bleu.")

    def reward(completions: list[Any], references: list[Any]) -> list[float | None]:
        texts = (one if isinstance(one, str) else one[0]["content"] for one in completions)
        lists = ([true] if isinstance(true, str) else true for true in references)
        found = (
            np.mean(score([a], [b])) if b else np.nan for a, b in zip(texts, lists, strict=True)
        )
        return [None if np.isnan(x) else -x if target == "cer" else x for x in found]

    return reward
