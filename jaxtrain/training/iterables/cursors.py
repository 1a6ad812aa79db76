"""Passes over an iterable, and the ways in which each kind of source finds its place again."""

import contextlib
import copy
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import jax

from jaxtrain.tensors import from_torch, is_torch


class Cursor:
    """Reads passes over any iterable. It finds a place again by reading the pass up to there."""

    kind = "iterable"
    is_exact = False
    on_resume = (
        "cannot save its position. A resume reads its current pass again, up to where the run "
        "was. That is exact only if it gives the same batches each time that the script runs."
    )

    def __init__(self, source: Any) -> None:
        self.source = source
        self.iterator: Any = None

    def open(self, number: int) -> None:
        """Starts the pass with this number."""
        for part in (self.source, getattr(self.source, "sampler", None)):
            if hasattr(part, "set_epoch"):
                part.set_epoch(number)  # type: ignore[union-attr]
        self.iterator = iter(self.source)

    def finish(self) -> None:
        """After a pass's last batch. Unless `is_exact`, `state` then leads to the next pass."""

    def state(self) -> Any:
        """What `reopen` needs. It is asked for after `open` and after each batch."""
        return None

    def reopen(self, number: int, state: Any) -> None:
        """Goes to where `state` was taken if `is_exact`, and else to the start of that pass."""
        self.open(number)

    @contextlib.contextmanager
    def aside(self) -> Iterator[Iterator[Any]]:
        """An iterator for an evaluation, which leaves the order of training as it was."""
        torch = sys.modules.get("torch")
        with torch.random.fork_rng(devices=[]) if torch else contextlib.nullcontext():
            yield iter(self.source)


class TorchCursor(Cursor):
    """A DataLoader's shuffle and its workers' seeds come from PyTorch's generators."""

    kind = "DataLoader"
    on_resume = (
        "cannot save its position. A resume restores PyTorch's generators, and reads the current "
        "epoch again, up to where the run was. That is exact unless the dataset draws random "
        "numbers outside PyTorch, or in persistent workers."
    )

    def _generators(self) -> list[Any]:
        source = self.source
        parts = (source, source.sampler, getattr(source.batch_sampler, "sampler", None))
        own = [getattr(part, "generator", None) for part in parts]
        torch = sys.modules["torch"]
        return [torch.default_generator, *(x for x in own if isinstance(x, torch.Generator))]

    def open(self, number: int) -> None:
        self._at_start = [generator.get_state() for generator in self._generators()]
        super().open(number)

    def finish(self) -> None:
        self.iterator = iter(list(itertools.islice(self.iterator, 1)))  # Its end draws numbers too.
        self._at_start = [generator.get_state() for generator in self._generators()]

    def state(self) -> Any:
        return self._at_start

    def reopen(self, number: int, state: Any) -> None:
        if number == 0:  # The first pass starts any persistent workers, which draws a number.
            self.source._iterator = None
        for generator, stored in zip(self._generators(), state, strict=False):
            generator.set_state(stored)
        self.open(number)


class StateDictCursor(Cursor):
    """For a source with `state_dict`: torchdata's loader, or an iterable dataset of `datasets`."""

    kind = "state_dict"
    is_exact = True
    on_resume = "saves its position with state_dict(). A resume goes on from there."

    def state(self) -> Any:
        return copy.deepcopy(self.source.state_dict())

    def reopen(self, number: int, state: Any) -> None:
        self.source.load_state_dict(state)
        self.open(number)


class GrainCursor(Cursor):
    """For a source whose iterator has `get_state` and `set_state`."""

    kind = "get_state"
    is_exact = True
    on_resume = "saves its position with get_state(). A resume goes on from there."

    def state(self) -> Any:
        return copy.deepcopy(self.iterator.get_state())

    def reopen(self, number: int, state: Any) -> None:
        self.open(number)
        self.iterator.set_state(state)

    @contextlib.contextmanager
    def aside(self) -> Iterator[Iterator[Any]]:
        if not isinstance(self.source, Iterator):
            yield iter(self.source)
            return
        before = copy.deepcopy(self.source.get_state())  # type: ignore[attr-defined]
        try:
            yield self.source
        finally:
            self.source.set_state(before)  # type: ignore[attr-defined]


def cursor_for(source: Any) -> Cursor:
    """The most exact cursor that `source` allows."""
    if hasattr(source, "state_dict") and hasattr(source, "load_state_dict"):
        return StateDictCursor(source)
    if is_instance(source, "torch.utils.data", "DataLoader"):
        return TorchCursor(source)
    is_grain = is_instance(source, "grain", "MapDataset", "IterDataset", "DataLoader")
    if is_grain or (hasattr(source, "get_state") and hasattr(source, "set_state")):
        return GrainCursor(source)
    return Cursor(source)


def is_instance(value: Any, module: str, *classes: str) -> bool:
    """`isinstance`, without importing a library that the user has not."""
    library = sys.modules.get(module)
    return any(isinstance(value, getattr(library, name, ())) for name in classes)


def without_tensors(state: Any) -> Any:
    """A cursor's state with its PyTorch tensors, such as a generator's, marked and as NumPy's."""
    return _mapped(state, is_torch, lambda tensor: {"__tensor__": from_torch(tensor)})


def with_tensors(stored: Any) -> Any:
    """The inverse of `without_tensors`."""
    return _mapped(
        stored,
        lambda value: isinstance(value, dict) and "__tensor__" in value,
        lambda marked: sys.modules["torch"].as_tensor(marked["__tensor__"]),
    )


def _mapped(tree: Any, is_chosen: Any, change: Any) -> Any:
    return jax.tree.map(lambda x: change(x) if is_chosen(x) else x, tree, is_leaf=is_chosen)
