"""Calls each hook on the callbacks that implement it, and moves their saved state."""

import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from jaxtrain.errors import CheckpointError, ConfigError, did_you_mean
from jaxtrain.training.callbacks.callback import GRADIENT_HOOKS, HOOKS, Callback, Logger
from jaxtrain.training.checkpoints import plain_data

logger = logging.getLogger(__name__)

C = TypeVar("C", bound=Callback)

_LOSS_KEYS = {
    "on_train_batch_end": "loss",
    "on_evaluate_end": "val/loss",
    "on_sanity_check_end": "val/loss",
}
_OTHER_TRAINERS = {
    f"on_{theirs}_{their_edge}": f"on_{ours}_{edge}"
    for theirs, ours in {
        "epoch": "train_epoch",
        "batch": "train_batch",
        "step": "train_batch",
        "validation": "evaluate",
        "valid": "evaluate",
        "fit": "train",
    }.items()
    for their_edge, edge in (("begin", "begin"), ("start", "begin"), ("end", "end"))
}


def check_hook_name(name: str, owner: str) -> None:
    """Raises a ConfigError, naming the right hook, unless `name` is one of the 25."""
    if name not in HOOKS:
        advice = did_you_mean(_OTHER_TRAINERS.get(name, name), HOOKS)
        raise ConfigError(f"{owner}: {name} is not a hook, so it would never be called.{advice}")


def check_arguments(function: Callable[..., Any], hook: str, owner: str) -> None:
    """Raises a ConfigError now for what would be a TypeError when `hook` fires, maybe hours on."""
    names = list(inspect.signature(getattr(Logger, hook)).parameters)[1:]
    try:
        # A decorator may supply arguments of its own, so what it wraps does not count.
        inspect.signature(function, follow_wrapped=False).bind(*names)
    except TypeError as error:
        raise ConfigError(
            f"{owner} cannot take the hook's arguments ({error}). It is called as "
            f"{hook}({', '.join(names)})."
        ) from None
    except ValueError:  # Some built-in functions have no signature.
        pass


def as_named(function: Callable[..., Any], hook: str) -> Callable[..., Any]:
    """A hook whose last parameter is `loss`, as in many PyTorch loops, gets that figure alone."""
    if (key := _LOSS_KEYS.get(hook)) is None:
        return function
    try:
        names = list(inspect.signature(function).parameters)
    except ValueError:
        return function
    if len(names) < 2 or names[1].rpartition("_")[2] != "loss":
        return function
    return lambda trainer, figures: function(trainer, figures.get(key))


def uses_gradients(callbacks: Iterable[Callback]) -> bool:
    """Whether any of them needs the step to run as its two halves."""
    valid = [each for each in callbacks if isinstance(each, Callback)]  # A handler refuses others.
    return any(implements(callback, hook) for callback in valid for hook in GRADIENT_HOOKS)


class CallbackHandler:
    """Dispatches hooks to `callbacks`, in their order, with `trainer` as the first argument.

    Attributes:
        uses_gradients: whether any callback needs the step to run as its two halves.
        stateful_calls: counts calls into callbacks that save state. While it stands still,
            none of them can have moved.
    """

    def __init__(self, callbacks: Iterable[Callback], trainer: Any) -> None:
        self._trainer = trainer
        self._named: dict[str, Callback] = {}
        self._methods: dict[str, list[tuple[Callable[..., Any], bool]]] = {
            hook: [] for hook in (*HOOKS, "log")
        }
        self.stateful_calls = 0
        for callback in callbacks:
            self._add(callback)
        self.uses_gradients = uses_gradients(self)

    def _add(self, callback: Callback) -> None:
        if not isinstance(callback, Callback):
            raise ConfigError(
                f"{callback!r} is not an instance of jaxtrain.Callback. Subclass it and pass an "
                "instance, or attach a function with jaxtrain.on(hook)."
            )
        kind = type(callback).__name__
        for name in dir(callback):
            if name.startswith("on_") and callable(getattr(callback, name, None)):
                check_hook_name(name, kind)
        wanted = name = callback.callback_name or kind
        number = 1
        while name in self._named:
            number += 1
            name = f"{wanted}#{number}"
        self._named[name] = callback
        is_stateful = implements(callback, "on_save_checkpoint")
        for hook in (*HOOKS, "log") if isinstance(callback, Logger) else HOOKS:
            if implements(callback, hook):
                check_arguments(getattr(callback, hook), hook, f"{kind}.{hook}")
                self._methods[hook].append((as_named(getattr(callback, hook), hook), is_stateful))

    def __iter__(self) -> Iterator[Callback]:
        return iter(self._named.values())

    def of_type(self, kind: type[C]) -> list[C]:
        """The callbacks that are instances of `kind`."""
        return [callback for callback in self if isinstance(callback, kind)]

    def fire(self, hook: str, *arguments: Any) -> None:
        """Calls `hook` on each callback. An error ends the round, and is raised as itself."""
        for method, is_stateful in self._methods[hook]:
            self.stateful_calls += is_stateful
            method(self._trainer, *arguments)

    def fire_despite_errors(self, hook: str, *arguments: Any) -> Exception | None:
        """Calls `hook` on every callback, whatever the others raise. Gives the first error."""
        first = None
        for method, _ in self._methods[hook]:
            try:
                method(self._trainer, *arguments)
            except Exception as error:
                logger.warning("%s failed: %r", getattr(method, "__qualname__", hook), error)
                first = first or error
        return first

    def collect_state(self) -> dict[str, Any]:
        """Fires `on_save_checkpoint`, and gives a JSON-ready copy of the results by name."""
        states = {}
        for name, callback in self._named.items():
            state = callback.on_save_checkpoint(self._trainer)
            try:
                states[name] = plain_data.encode(state)
            except (TypeError, RecursionError) as error:
                raise CheckpointError(f"{name}.on_save_checkpoint: {error}") from None
        return states

    def restore_state(self, states: Mapping[str, Any]) -> None:
        """Fires `on_load_checkpoint`, but not for a callback that expects state and is new."""
        for name, callback in self._named.items():
            if name in states:
                callback.on_load_checkpoint(self._trainer, plain_data.decode(states[name]))
            elif not implements(callback, "on_save_checkpoint"):
                callback.on_load_checkpoint(self._trainer, None)


def implements(callback: Callback, hook: str) -> bool:
    """Whether `callback` does anything in `hook`."""
    method = getattr(callback, hook)
    return getattr(method, "__func__", method) is not getattr(Logger, hook)
