"""The schema's keys by their dotted names, and the questions that their marks answer."""

import functools
import typing
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from pydantic.fields import FieldInfo

from jaxtrain.config.marks import Mark, Topic
from jaxtrain.config.schema import Config, Section


@functools.cache
def all_keys(section: type[Section] = Config, prefix: str = "") -> dict[str, FieldInfo]:
    """Every key of the schema, with NAME for a task's name."""
    keys = {}
    for name, field in section.model_fields.items():
        keys[prefix + name] = field
        for kind in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(kind, type) and issubclass(kind, Section):
                is_named = typing.get_origin(field.annotation) is dict
                keys |= all_keys(kind, f"{prefix}{name}.{'NAME.' if is_named else ''}")
    return keys


def has_mark(path: Sequence[str], mark: Mark) -> bool:
    """Whether the key at `path`, such as `("model", "d_ff")`, exists and has `mark`."""
    if len(path) > 2 and tuple(path[:2]) == ("data", "tasks"):
        path = ["data", "tasks", "NAME", *path[3:]]
    field = all_keys().get(".".join(path))
    return field is not None and mark in field.metadata


def names_with(*marks: Mark) -> set[str]:
    """The last names of the keys that have any of `marks`."""
    return {
        key.rpartition(".")[2]
        for key, field in all_keys().items()
        if any(mark in field.metadata for mark in marks)
    }


def walk(section: Section, prefix: str = "") -> Iterator[tuple[str, FieldInfo, Any]]:
    """Each key of a config that is no group of keys, with its field and its value."""
    for name, field in type(section).model_fields.items():
        value = getattr(section, name)
        if isinstance(value, Section):
            yield from walk(value, f"{prefix}{name}.")
        elif prefix + name == "data.tasks":
            for task_name, task in value.items():
                yield from walk(task, f"data.tasks.{task_name}.")
        else:
            yield prefix + name, field, value


def unread_keys(config: Config, reads: Collection[str] | None) -> dict[Topic, list[str]]:
    """The keys that differ from their defaults though their topic is not in `reads`."""
    unread: dict[Topic, list[str]] = {}
    for key, field, value in walk(config):
        topic = next((mark for mark in field.metadata if isinstance(mark, Topic)), None)
        if topic and reads is not None and topic not in reads and value != field.default:
            unread.setdefault(topic, []).append(key)
    return unread
