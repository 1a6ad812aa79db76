"""What a tracker must be able to do, and what it is given. Imports no JAX."""

import dataclasses
from typing import Any, Protocol

TRACKERS = {
    "wandb": "jaxtrain.training.trackers.to_wandb:WandbTracker",
    "mlflow": "jaxtrain.training.trackers.to_mlflow:MlflowTracker",
}
"""By the name of the package that each needs."""


@dataclasses.dataclass(frozen=True)
class TrackedRun:
    """A run as a tracker knows it.

    Attributes:
        id: the same at every resume.
        folder: the run folder, if there is one on a disk.
        first_step: where this start of the run goes on from.
    """

    id: str
    name: str | None
    config: dict[str, Any]
    folder: str | None
    first_step: int


@dataclasses.dataclass(frozen=True)
class StepLog:
    """All that was logged at one step, by key. An image is a PNG file in base 64."""

    step: int
    numbers: dict[str, float] = dataclasses.field(default_factory=dict)
    texts: dict[str, str] = dataclasses.field(default_factory=dict)
    images: dict[str, str] = dataclasses.field(default_factory=dict)


class Tracker(Protocol):
    """Any method may raise or hang. After an error, a new one is opened and gets the rows again."""

    def __init__(self, run: TrackedRun) -> None:
        """Creates the tracked run with its config, or opens it again."""

    def send(self, rows: list[StepLog]) -> None:
        """Takes rows in the order of their steps, and passes over what the tracker already has."""

    def finish(self, outcome: str) -> None:
        """Ends this start of the run as `finished`, `failed` or `killed`."""
