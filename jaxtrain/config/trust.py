"""Keeps a run from anywhere from running the code that its config names. Imports no JAX.

Training with some code leaves a note outside the run, of its name, its arguments and its file. A
stored config may name only code that has such a note, so no folder can vouch for itself.
"""

from __future__ import annotations

import contextlib
import contextvars
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxtrain.config.targets import find_module, names_a_module
from jaxtrain.errors import ConfigError, one_line
from jaxtrain.storage.cache import digest

if TYPE_CHECKING:
    from jaxtrain.config.schema import Config

_is_trusting = contextvars.ContextVar("is_trusting", default=False)


@contextlib.contextmanager
def trusting(is_on: bool) -> Iterator[None]:
    """While it is on, `require` lets everything pass."""
    token = _is_trusting.set(is_on or _is_trusting.get())
    try:
        yield
    finally:
        _is_trusting.reset(token)


def remember(config: Config) -> None:
    """Notes that the user has trained with the config's code."""
    for target, arguments in _named_code(config, callbacks=True):
        with contextlib.suppress(OSError):  # Then opening the run takes --trust-code.
            (note := _note(target, arguments)).parent.mkdir(0o700, parents=True, exist_ok=True)
            note.touch()


def require(config: Config, *, callbacks: bool = False, given: object = None) -> None:
    """Raises a ConfigError if a stored config names code that the user has not trained with.

    Args:
        callbacks: whether those will be made, as in training.
        given: the settings of the user's own. Code that they name is theirs.
    """
    named = set(_texts_in(given))
    for target, arguments in () if _is_trusting.get() else _named_code(config, callbacks):
        if target not in named and not os.path.exists(_note(target, arguments)):
            raise ConfigError(
                f"{config.run_dir} names the code {one_line(target):.200}, which you have not "
                "trained with here, so it is not run. If you trust it, pass --trust-code, or "
                "trust_code=True to jaxtrain.load."
            )


def _named_code(config: Config, callbacks: bool) -> Iterator[tuple[str, Any]]:
    if names_a_module(config.recipe):
        yield config.recipe, config.recipe_args
    yield from ((name, None) for name in (config.samples.decoder, config.samples.encoder) if name)
    lists = (names or () for t in config.data.tasks.values() for names in (t.scores, t.rewards))
    functions = itertools.chain(config.grpo.rewards, *lists)
    yield from ((name, None) for name in functions if names_a_module(name))
    for entry in config.callbacks if callbacks else ():
        names = [entry["target"], *(x for key, x in entry.items() if key.endswith("_fn"))]
        yield from ((name, entry) for name in names if isinstance(name, str))


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(part)
    elif isinstance(value, str):
        yield value


def _note(target: str, arguments: Any) -> Path:
    spec = find_module(target)
    places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
    key = [target, _plain(arguments), [os.path.realpath(place) for place in places if place]]
    return state / "jaxtrain" / "trusted" / digest(key)


def _plain(value: Any) -> Any:
    """The same for arguments as they were given, and as the run has stored them."""
    if isinstance(value, dict):
        return {str(key): _plain(part) for key, part in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else str(value)
