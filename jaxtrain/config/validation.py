"""Checks settings against the schema, and words what is wrong for the person who wrote them."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from pydantic import ValidationError

from jaxtrain.config.keys import all_keys
from jaxtrain.config.schema import Config, Section
from jaxtrain.config.typos import advice
from jaxtrain.errors import ConfigError, did_you_mean, one_line

Keys = TypeVar("Keys", bound=Section)

_MOST_PROBLEMS = 8


def validate(settings: dict[str, Any]) -> Config:
    """Raises a ConfigError with a line for each wrong key."""
    return validate_as(Config, settings)


def validate_as(kind: type[Keys], settings: dict[str, Any], prefix: str = "") -> Keys:
    """The same for any group of keys, whose names in the config start with `prefix`."""
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        problems: dict[str, str] = {}
        for found in error.errors():
            key = prefix + ".".join(_real_path(settings, found["loc"], found["type"] == "missing"))
            # A value that fits no member of a union is reported once for each.
            problems.setdefault(key, _describe(f"{key:.200}", found, all_keys(kind, prefix)))
            if len(problems) == _MOST_PROBLEMS:
                break
        raise ConfigError("\n".join(map(one_line, problems.values()))) from None


def _real_path(value: Any, location: Sequence[Any], is_missing: bool) -> list[str]:
    """The location without the names that pydantic adds for the members of a union."""
    path = []
    for part in location:
        is_index = isinstance(value, list) and isinstance(part, int) and part < len(value)
        if is_index or (isinstance(value, dict) and part in value):
            value = value[part]
        elif not is_missing:
            continue
        path.append(str(part))
    return path


def _describe(key: str, found: Any, known: Iterable[str]) -> str:
    message = found["msg"].removeprefix("Value error, ")
    if found["type"] == "extra_forbidden":
        if slip := advice(found["loc"][-1]):
            return f"{key} is not a config key.{slip}"
        if "." in found["loc"][-1]:
            return f"{key}: dots join keys on the command line only. In a file, nest the keys."
        return f"{key} is not a config key.{_nearest(key, list(known))}"
    if found["type"] == "invalid_key":  # `{lr: 0,001}` has the keys lr and 1.
        return f"{key} is not a config key. Is there a comma inside a number?"
    if found["type"] == "missing":
        return f"{key} must be set."
    if found["type"] == "model_type":
        message = "it must be a group of keys, such as {key: value}"
    if not key:
        return f"{message}."
    slip = advice(found["input"]) if isinstance(found["input"], str) else ""
    message = message.replace("Input should", "it should")
    return f"{key} is {found['input']!r:.80}: {message}.{slip}"


def _nearest(key: str, keys: list[str]) -> str:
    parent, _, name = key.rpartition(".")
    if parent.startswith("data.tasks."):
        keys = [known.replace("data.tasks.NAME", parent) for known in keys]
    siblings = {k.rpartition(".")[2]: k for k in keys if k.rpartition(".")[0] == parent}
    if elsewhere := [known for known in keys if known.endswith(f".{name}")]:
        return f" Did you mean {' or '.join(elsewhere)}?"
    return did_you_mean(name, siblings) or f" The keys here are: {', '.join(siblings)}."
