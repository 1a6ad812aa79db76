"""Definitions and calls of tools, in the form that chat templates take."""

import json
from typing import Any

from jaxtrain.data.records.json_files import decoded, with_numbers
from jaxtrain.data.records.lines import BadRecord

_ARGUMENTS = ("arguments", "parameters", "input")


def plain_json(value: Any, what: str) -> Any:
    """`value` with its numbers as numbers, checked to be something that JSON can hold."""
    value = with_numbers(value)
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except (TypeError, ValueError) as error:
        raise BadRecord(f"has {what} that JSON cannot hold ({error}). Repair it.") from None
    return value


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """The definitions in a list or in JSON text. None if `value` is something else."""
    tools = [decoded(tool) for tool in _listed(value)]
    if not all(isinstance(tool, dict) for tool in tools):
        return None
    wrapped = [
        {"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool
        for tool in tools
    ]
    return list(plain_json(wrapped, "a tool"))


def read_calls(value: Any, where: str, unused: set[str]) -> list[dict[str, Any]]:
    """One call or a list of them, perhaps as JSON text. Their other fields go into `unused`."""
    return [_call(decoded(call), where, unused) for call in _listed(value)]


def _listed(value: Any) -> list[Any]:
    value = decoded(value)
    if isinstance(value, list):
        return value
    return [] if value == "" else [value]


def _call(value: Any, where: str, unused: set[str]) -> dict[str, Any]:
    outer = _filled(value)
    outer.pop("type", None)
    call = {"id": outer.pop("id")} if "id" in outer else {}
    function = _filled(outer.pop("function")) if "function" in outer else outer
    name = function.pop("name", None)
    if not (name and isinstance(name, str)):
        raise BadRecord(
            f"has a tool call with no name: {value!r:.60}. Write it as "
            '{"name": "...", "arguments": {...}}.'
        )
    key = next((key for key in _ARGUMENTS if key in function), "")
    arguments = decoded(function.pop(key, None) or {})
    if not isinstance(arguments, dict):
        raise BadRecord(
            f"has a call of {name!r:.40} with the arguments {arguments!r:.60}. Make them an object."
        )
    unused.update(f"{where}.{key}" for key in (*outer, *function))
    call |= {"type": "function", "function": {"name": name, "arguments": arguments}}
    return dict(plain_json(call, "a tool call"))


def _filled(value: Any) -> dict[str, Any]:
    items = value.items() if isinstance(value, dict) else ()
    return {key: inner for key, inner in items if inner is not None}
