"""`Run`: the values that change as training goes on, which the loop and the hooks share."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from jaxtrain.core.states import States, check_states
from jaxtrain.errors import one_line
from jaxtrain.training.callbacks.handler import CallbackHandler
from jaxtrain.training.devices import adopt_state
from jaxtrain.training.progress import Progress

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclasses.dataclass(eq=False, repr=False)
class Run:
    """A run in memory. `Trainer` shows most fields under the same names, and describes them.

    Attributes:
        mesh: where `state` is, or None until it has been placed.
        batch_step: the step that `batch` was drawn for.
        save_requested: this process wants a save, which the others must hear of first.
        save_is_due: every process wants a save at this step, and knows that the others do.
    """

    state: States
    progress: Progress
    callbacks: CallbackHandler
    mesh: Mesh | None = None

    total_steps: int = 0
    epoch: int = 0
    batch_idx: int = 0
    batch: Any = None
    batch_step: int = 0
    grads: Any = None
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)
    recent_loss: float | None = None
    epoch_metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    val_results: dict[str, float] = dataclasses.field(default_factory=dict)

    stop_reason: str | None = None
    exception: BaseException | None = None
    save_requested: bool = False
    save_is_due: bool = False
    _logged_twice: set[str] = dataclasses.field(default_factory=set)

    def replace_state(self, state: States) -> None:
        """Takes a state from a hook or a checkpoint, and lays it out on the mesh."""
        self.state = state if self.mesh is None else adopt_state(state, self.mesh, self.state)

    def copy_state(self) -> None:
        """Copies the state, so that a step may donate it. Going leaf by leaf saves memory."""
        check_states(self.state)
        leaves, structure = jax.tree.flatten(self.state)
        del self.state
        try:
            for index, leaf in enumerate(leaves):
                # `device_put` compiles nothing, but cannot take an array that spans processes.
                is_local = getattr(leaf, "is_fully_addressable", True)
                copy = jax.device_put(leaf, may_alias=False) if is_local else leaf.copy()
                leaves[index] = jax.block_until_ready(copy)
        finally:
            self.state = jax.tree.unflatten(structure, leaves)

    def stop(self, reason: str) -> None:
        """Asks the loop to end after this step. The first reason stands."""
        if self.stop_reason is None:
            self.stop_reason = reason
            logger.info("Stopping at step %d: %s.", self.progress.step, one_line(reason))

    def log(self, values: Mapping[str, Any]) -> None:
        """Sends numbers to every `Logger`. A key keeps the first value that it got at a step."""
        progress, fresh = self.progress, {}
        for key, value in values.items():
            if key not in progress.logged:
                fresh[key] = _number(key, value)
            elif key not in self._logged_twice:
                self._logged_twice.add(key)
                logger.warning(
                    "%s is logged twice at step %d; the first stands.", one_line(key), progress.step
                )
        if fresh:
            progress.logged += fresh
            self.callbacks.fire("log", fresh)

    def report_evaluation(self, results: dict[str, float], *, log: bool) -> None:
        """Shows an evaluation's figures to the hooks, which may add to them, and logs them."""
        self.val_results = results
        self.callbacks.fire("on_evaluate_end", results)
        if log:
            self.log({k: v for k, v in results.items() if k not in self.progress.logged})


class RunField(Generic[T]):
    """An attribute of the trainer that reads and writes the field of that name in its `Run`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, trainer: Any, owner: type | None = None) -> T:
        return self if trainer is None else getattr(trainer._run, self._name)  # type: ignore[return-value]

    def __set__(self, trainer: Any, value: T) -> None:
        setattr(trainer._run, self._name, value)


def _number(key: str, value: Any) -> float:
    number = np.asarray(value)
    is_text_or_object = number.dtype.kind in "OSU"
    if key == "step" or number.size != 1 or is_text_or_object:
        raise ValueError(
            f"trainer.log got {key!r}: {value!r:.60}. It takes single numbers, under any key but "
            "'step'; see also log_text and log_image."
        )
    is_whole = number.dtype.kind in "biu"
    return int(number.item()) if is_whole else float(number.item())
