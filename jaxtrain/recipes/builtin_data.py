"""Data that needs no download, for `path: builtin:NAME`."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

from jaxtrain.config.paths import BUILTIN
from jaxtrain.errors import ConfigError
from jaxtrain.recipes.builtin_shapes import draw_shapes
from jaxtrain.storage.cache import cached


def _python_manual() -> str:
    from pydoc_data.topics import topics

    # Several topics repeat whole paragraphs, which would put training text in the held-out tail.
    paragraphs = (part for text in topics.values() for part in text.split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def _json_lines(pairs: Iterable[tuple[str, str]]) -> str:
    return "".join(json.dumps({"prompt": a, "completion": b}) + "\n" for a, b in pairs)


def _sums() -> str:
    return _json_lines((f"{a} + {b}", str(a + b)) for a in range(30) for b in range(30))


def _sum_pairs() -> str:
    pairs = (
        {"prompt": f"{a} + {b}", "chosen": str(a + b), "rejected": str(a + b + 10)}
        for a in range(30)
        for b in range(30)
    )
    return "".join(json.dumps(pair) + "\n" for pair in pairs)


def _digits() -> str:
    names = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
    return _json_lines(
        (f"Spell {n}", " ".join(names[int(digit)] for digit in str(n))) for n in range(10_000)
    )


_MAKERS: dict[str, tuple[str, Callable[[], str]]] = {
    "python-manual": (".txt", _python_manual),
    "sums": (".jsonl", _sums),
    "sum-pairs": (".jsonl", _sum_pairs),
    "digits": (".jsonl", _digits),
}


def locate(path: str | list[str] | None) -> str | list[str] | None:
    """`path` with each built-in name replaced by a file or a folder in the cache."""
    if isinstance(path, list):
        return [str(locate(item)) for item in path]
    if path is None or not path.startswith(BUILTIN):
        return path
    name = path.removeprefix(BUILTIN)
    if name == "shapes":  # In a folder of their own, or the cache's files would seem to be data.
        entry = cached("builtin", [name, "folder"], lambda folder: draw_shapes(folder / name))
        return str(entry.folder / name)
    if name not in _MAKERS:
        choices = ", ".join(BUILTIN + known for known in (*_MAKERS, "shapes"))
        raise ConfigError(f"{path} is no built-in data. The choices: {choices}.")
    suffix, make = _MAKERS[name]
    text = make()

    def write(folder: Path) -> dict:
        (folder / f"{name}{suffix}").write_text(text, encoding="utf-8")
        return {}

    return str(cached("builtin", [name, text], write).folder / f"{name}{suffix}")
