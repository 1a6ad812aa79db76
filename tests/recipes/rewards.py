"""Reward functions, written as they are for TRL."""

import json
import os


def low_letters(completions, **columns):
    """The share of an answer that is from a to m. It notes each call in the file `ROLLOUTS`."""
    if file := os.environ.get("ROLLOUTS"):
        with open(file, "a") as log:
            print(json.dumps([columns["trainer_state"].global_step, completions]), file=log)
    return [sum("a" <= c <= "m" for c in text) / max(len(text), 1) for text in completions]


def odd_only(prompts, completions, number, **_):
    assert prompts == [f"q{n}" for n in number]
    return [len(text) if n % 2 else None for text, n in zip(completions, number, strict=True)]


def of_a_chat(prompts, completions, answer):
    assert all(chat[-1]["role"] == "user" for chat in prompts)
    return [float(one[0]["content"] == true) for one, true in zip(completions, answer, strict=True)]


def faulty(completions, number, trainer_state):
    fault = os.environ.get("FAULT") if trainer_state.global_step == 1 else None
    if fault == "count":
        return [0.0]
    return [
        {"raise": lambda: 1 / 0, "nan": lambda: float("nan")}[fault]() if fault and n == 5 else 1
        for n in number
    ]
