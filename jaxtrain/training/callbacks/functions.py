"""`on`: attaches a plain function to a hook."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jaxtrain.errors import ConfigError
from jaxtrain.training.callbacks.callback import Callback
from jaxtrain.training.callbacks.handler import as_named, check_arguments, check_hook_name
from jaxtrain.training.callbacks.view import TrainerView


def on(
    hook: str,
    *,
    every: int | None = None,
    once: int | None = None,
    when: Callable[[Any], bool] | None = None,
) -> Callable[[Callable[..., Any]], Callback]:
    """A decorator that makes a callback of a function with the hook's own arguments.

    >>> @on("on_train_batch_end", every=100)
    ... def report(trainer, metrics):
    ...     print(trainer.step, float(metrics["loss"]))

    Args:
        every: calls it on every Nth firing of the hook. The count is saved with the run.
        once: calls it only on the Nth firing; True is the first.
        when: calls it only if `when(trainer)` is true.
    """
    if not isinstance(hook, str):
        raise ConfigError('jaxtrain.on takes a hook\'s name, as in @jaxtrain.on("on_train_end").')
    check_hook_name(hook, "jaxtrain.on")
    counts = [count for count in (every, once) if count is not None]
    if len(counts) > 1 or any(not isinstance(count, int) or count < 1 for count in counts):
        raise ConfigError(
            f"jaxtrain.on got every={every!r} and once={once!r}. Give at most one, as a whole "
            "number from 1 up."
        )
    return lambda function: FunctionCallback(hook, function, every, once, when)


class FunctionCallback(Callback):
    """What `on` makes."""

    def __init__(
        self,
        hook: str,
        function: Callable[..., Any],
        every: int | None,
        once: int | None,
        when: Callable[[Any], bool] | None,
    ) -> None:
        self.callback_name = f"{hook}:{getattr(function, '__name__', type(function).__name__)}"
        check_arguments(function, hook, self.callback_name)
        self._hook, self._function = hook, as_named(function, hook)
        self._every, self._once, self._when = every or 1, once, when
        self._firings = 0
        if hook not in ("on_save_checkpoint", "on_load_checkpoint"):
            setattr(self, hook, self._fire)

    def _fire(self, trainer: TrainerView, *arguments: Any) -> None:
        self._firings += 1
        is_due = self._firings == self._once if self._once else self._firings % self._every == 0
        if is_due and (self._when is None or self._when(trainer)):
            self._function(trainer, *arguments)

    def on_save_checkpoint(self, trainer: TrainerView) -> int:
        if self._hook == "on_save_checkpoint":
            self._fire(trainer)
        return self._firings

    def on_load_checkpoint(self, trainer: TrainerView, state: Any) -> None:
        self._firings = state
        if self._hook == "on_load_checkpoint":
            self._fire(trainer, None)
