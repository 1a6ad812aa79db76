"""`IterableLoader`: any iterable of batches, with what the trainer asks of a `TaskLoader`."""

import functools
import logging
import sys
from collections.abc import Generator, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxtrain.core.loss import Batch
from jaxtrain.data.loader.columns import are_columns
from jaxtrain.data.loader.content import content_sums
from jaxtrain.data.loader.loader import TaskLoader
from jaxtrain.errors import ConfigError, DataError
from jaxtrain.training.checkpoints import plain_data
from jaxtrain.training.iterables import cursors
from jaxtrain.training.iterables.batches import ROWS_ADVICE, as_batch, checksum, rows_of

logger = logging.getLogger(__name__)

ENDLESS = sys.maxsize
"""The length of a source that tells none, so that its first epoch never ends."""

_LONGEST = 10**12  # Grain gives an endless dataset a huge length, which `batch` then divides.
_END = object()


class _Place(NamedTuple):
    """A point between two batches, after `taken` of the pass `number`.

    `previous` is the batch before it, or in a place that was stored, that batch's checksum.
    """

    number: int
    taken: int
    state: Any
    previous: Batch | int = None

    @property
    def checksum(self) -> int:
        return self.previous if isinstance(self.previous, int) else checksum(self.previous)


class IterableLoader:
    """Gives a source's batches one a step, pass after pass.

    It keeps the latest batch and the place before it: a run may be saved, or fail and go on,
    between the fetch of a batch and its step.
    """

    def __init__(self, source: Any, name: str) -> None:
        self.source, self.task_names = source, ["default"]
        self._name = f"{name} (a {type(source).__name__})"
        _check_source(source, self._name)
        self._cursor = cursors.cursor_for(source)
        self._length = _length(source)
        self._is_single_pass = isinstance(source, Iterator)
        self._after = self._before = _Place(0, 0, None)
        self._latest: Batch = None
        self._latest_step: int | None = None  # None until a step has asked for `_latest`.
        self._wanted: _Place | None = None  # Where the next stream must go first.

    def start(self) -> None:
        """Reads the first batch, for its size. The first step gets it."""
        self._open(0)
        self._fetch()
        self.batch_size = rows_of(self._latest)

    def __len__(self) -> int:
        return self._length

    def __bool__(self) -> bool:
        return True

    def batch(self, step: int) -> Batch:
        """Some batch, to find shapes with. It need not be that of `step`."""
        return self._latest

    def indices(self, step: int) -> np.ndarray:
        raise ConfigError(f"The {self._name} tells no row numbers. A TaskLoader does.")

    def stream(self, start: int) -> Generator[Batch, None, None]:
        """The batches from step `start` on. A later stream goes on where this one stopped."""
        is_fetched = self._latest_step in (None, start)
        if self._wanted:
            is_fetched = self._seek(self._wanted)
            self._wanted = None
        for step in range(start, ENDLESS):
            if step > start or not is_fetched:
                self._wanted = self._after  # After an error, the source may have skipped a batch.
                self._fetch()
                self._wanted = None
            self._latest_step = step
            yield self._latest

    def _open(self, number: int) -> None:
        self._cursor.open(number)
        self._after = _Place(number, 0, self._cursor.state())

    def _fetch(self) -> None:
        """Moves on by one batch, into the next pass if this one is over."""
        before = self._after
        item = next(self._cursor.iterator, _END)
        may_end = before.taken > 0 and self._length in (before.taken, ENDLESS)
        if item is _END and may_end and not self._is_single_pass:
            self._open(before.number + 1)
            item = next(self._cursor.iterator, _END)
        number, taken = self._after.number, self._after.taken
        if item is _END:
            raise DataError(self._ran_out(taken))
        if taken == self._length:
            raise DataError(f"The {self._name} gives more batches than its len, {taken}.")
        batch = self._as_batch(item, taken)
        if taken + 1 == self._length:
            self._cursor.finish()
        self._before, self._latest = before, batch
        self._after = _Place(number, taken + 1, self._cursor.state(), batch)

    def _ran_out(self, taken: int) -> str:
        said = f"The {self._name} ended after {taken} batches"
        if self._length not in (taken, ENDLESS):
            return f"{said}, though its len is {self._length}."
        if self._is_single_pass:
            return (
                f"{said}, and an iterator cannot start again. Ask for fewer steps, or give "
                "something that can be read many times, such as a list or a DataLoader."
            )
        return f"{said}, in pass {self._after.number + 1}."

    def _as_batch(self, item: Any, index: int) -> Batch:
        where = f"Item {index} of the {self._name}"
        batch = as_batch(item, where)
        # A dataset's row, such as a vector and its label, can look like a batch with a scalar.
        is_grain = isinstance(self._cursor, cursors.GrainCursor)
        may_be_rows = is_grain or hasattr(self.source, "__getitem__")
        if may_be_rows and 0 in map(np.ndim, jax.tree.leaves(batch)):
            raise DataError(f"{where} is no batch: a field has no axis of rows. {ROWS_ADVICE}")
        return batch

    def sweep(self) -> Iterator[Batch]:
        """One whole pass, for an evaluation."""
        self.check_sweeps()
        index = -1
        with self._cursor.aside() as items:
            for index, item in enumerate(items):
                yield self._as_batch(item, index)
        if index < 0:
            raise DataError(f"The {self._name} gave no batches.")

    def check_sweeps(self) -> None:
        """Raises a ConfigError unless the source can be read to its end, again and again."""
        if self._is_single_pass and not isinstance(self._cursor, cursors.GrainCursor):
            raise ConfigError(
                f"The {self._name} can be read only once, but evaluations and samples read it "
                "again. Pass list(batches), or for an endless one list(islice(batches, 100))."
            )

    def announce(self, *, is_saved: bool, is_evaluated: bool) -> None:
        """Says at the start of a run what is not as with a TaskLoader."""
        if is_saved:
            level = logging.INFO if self._cursor.is_exact else logging.WARNING
            logger.log(level, "The %s %s", self._name, self._cursor.on_resume)
            _stored(self._after.state, self._name)  # Better to fail now than at the first save.
        if self._length == ENDLESS and (is_saved or is_evaluated):
            logger.warning(
                "The %s has no length, so no epoch ends. Give eval_every and ModelCheckpoint's "
                "every in steps; the last step is always evaluated and saved.",
                self._name,
            )

    def describe(self) -> dict[str, Any]:
        """What a resume must find unchanged."""
        length = None if self._length == ENDLESS else self._length
        # The first batch's size may be chance, unless the source can repeat itself exactly.
        first_size = self.batch_size if self._cursor.is_exact else None
        size = getattr(self.source, "batch_size", first_size)
        size = size if isinstance(size, int) else None
        return {"source": self._cursor.kind, "batch_size": size, "length": length}

    @functools.cached_property
    def content(self) -> list[Any]:
        """As for a `TaskLoader`, of a list of batches or of a `DataLoader`'s dataset."""
        is_list = isinstance(self.source, list | tuple)
        return [content_sums(self.source if is_list else getattr(self.source, "dataset", None))]

    def differences(self, stored: Mapping[str, Any], step: int) -> list[str]:
        """Why a run with the `describe()` of `stored` cannot go on; empty if it can."""
        now = self.describe()
        return [f"{k} changed from {stored[k]} to {now[k]}." for k in now if stored[k] != now[k]]

    def position(self, step: int) -> dict[str, Any]:
        """Where the source is after `step` steps, ready for JSON."""
        is_fetched = self._latest_step in (None, step)
        place = self._wanted or (self._before if is_fetched else self._after)
        state = _stored(place.state, self._name)
        return {"pass": place.number, "taken": place.taken, "state": state, "last": place.checksum}

    def restore(self, position: Mapping[str, Any]) -> None:
        """Has the next stream start at a stored `position`. Until then, nothing is read."""
        state = cursors.with_tensors(plain_data.decode(position["state"]))
        self._wanted = _Place(position["pass"], position["taken"], state, position["last"])

    def _seek(self, wanted: _Place) -> bool:
        """Goes to a place. True if the batch after it is `_latest` already."""
        number, taken = wanted.number, wanted.taken
        if self._cursor.is_exact:
            self._cursor.reopen(number, wanted.state)
            self._after = wanted
            return False
        if self._is_single_pass:
            if self._before.taken > taken:
                raise ConfigError(
                    f"The {self._name} is past batch {taken}, where the run is, and cannot go "
                    "back. Give a new one to a new Trainer."
                )
            if self._before.taken == taken:
                return True
        else:
            if taken == self._length:  # Between two epochs, nothing need be read again.
                number, taken = number + 1, 0
            self._cursor.reopen(number, wanted.state)
            self._after = _Place(number, 0, self._cursor.state())
        while self._after.number == number and self._after.taken < taken:
            self._fetch()
        if taken and self._after.checksum != wanted.checksum:
            logger.warning(
                "The %s now gives other batches than before, so this resume is not exact: some "
                "rows of this pass may come twice, and others not at all.",
                self._name,
            )
        return False


Loader = TaskLoader | IterableLoader


def as_loader(source: Any) -> Loader:
    """What a `Trainer` was given to train on, as a loader. One of ours stays as it is."""
    if isinstance(source, Loader):
        return source
    loader = IterableLoader(source, "loader")
    loader.start()
    return loader


def as_validation(given: Any) -> dict[str, Loader]:
    """What it was given to evaluate on, as loaders by name. A lone one is under ""."""
    if isinstance(given, Mapping) and not are_columns(given):
        return {key: _validation(value, f"val_loader {key!r}") for key, value in given.items()}
    return {} if given is None else {"": _validation(given, "val_loader")}


def _validation(source: Any, name: str) -> Loader:
    if isinstance(source, Loader):
        return source
    loader = IterableLoader(source, name)
    loader.check_sweeps()
    if cursors.is_instance(source, "grain", "MapDataset") and len(loader) == ENDLESS:
        raise ConfigError(f"The {name} is endless, so no evaluation would end. Drop its repeat().")
    return loader


def _check_source(source: Any, name: str) -> None:
    is_data = isinstance(source, Mapping | str | bytes) or hasattr(source, "__array__")
    if is_data or are_columns(source) or not isinstance(source, Iterable):
        raise ConfigError(
            f"The {name} is not an iterable of batches. Give arrays, a dataset or a table its "
            "batch size: jaxtrain.TaskLoader(data, batch_size)."
        )
    if jax.process_count() > 1:
        raise ConfigError(
            f"The {name} cannot be used on {jax.process_count()} processes: jaxtrain cannot tell "
            "whether each gets its own rows, and as many. jaxtrain.TaskLoader(dataset, "
            "batch_size) splits arrays, or a PyTorch, Grain or `datasets` dataset, between them."
        )


def _length(source: Any) -> int:
    """The source's length, if it is exact. PyTorch only estimates that of an IterableDataset."""
    dataset = getattr(source, "dataset", None)
    is_estimate = cursors.is_instance(dataset, "torch.utils.data", "IterableDataset")
    if is_estimate or isinstance(source, Iterator) or not isinstance(source, Sized):
        return ENDLESS
    try:
        return len(source) if len(source) < _LONGEST else ENDLESS
    except TypeError:  # A DataLoader whose sampler has none.
        return ENDLESS


def _stored(state: Any, name: str) -> Any:
    try:
        return plain_data.encode(cursors.without_tensors(state))
    except TypeError as error:
        raise ConfigError(f"The position of the {name} cannot be saved: {error}") from None
