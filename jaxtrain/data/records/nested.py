"""Values inside a row's fields, by paths such as `instances.0.output`."""

from collections.abc import Container, Iterable
from typing import Any

from jaxtrain.data.records.fields import Column, fields_of
from jaxtrain.data.records.json_files import parse


def outer_names(path: str) -> list[str]:
    """The paths that lead to `path`, outermost first: "a" and "a.0" for "a.0.b"."""
    return [path[:at] for at, character in enumerate(path) if character == "."]


def reach(row: dict[Column, Any], paths: Iterable[str], keep: Container[Column]) -> None:
    """Replaces each field on the way to `paths` by the values in it, named by their paths.

    What no path asks for is then a field like any other, and is named as unused. The fields in
    `keep` stay as well. A field whose own name has a dot in it wins over a path.
    """
    for path in paths:
        for outer in outer_names(path):
            if path in row or outer not in row:
                continue
            value = parse(row[outer]) if isinstance(row[outer], str) else row[outer]
            if isinstance(value, list):
                value = dict(enumerate(value))
            if isinstance(value, dict):
                if outer not in keep:
                    del row[outer]
                for name, inner in fields_of(value, ()).items():
                    row.setdefault(f"{outer}.{name}", inner)
