"""What the loop remembers on the host. A checkpoint holds all of it."""

import dataclasses
from typing import Any

from jaxtrain.training.tally import Tally


@dataclasses.dataclass
class Progress:
    """Where a run stands, and the sums that are not yet logged.

    Attributes:
        step: the number of steps taken.
        epochs_begun: how many epochs have fired `on_train_epoch_begin`.
        pending: what remains to do after this step: `log`, `evaluate`, `end_epoch`.
        logged: the keys logged at this step, none of which may be logged again.
        last: the latest step's `train/lr` and `train/grad_norm`.
        window: sums since the previous line of training figures.
        counts: rows drawn, and steps skipped, since that line.
        epoch: sums since the epoch began.
    """

    step: int = 0
    epochs_begun: int = 0
    pending: list[str] = dataclasses.field(default_factory=list)
    logged: list[str] = dataclasses.field(default_factory=list)
    last: dict[str, float] = dataclasses.field(default_factory=dict)
    window: Tally = dataclasses.field(default_factory=Tally)
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    epoch: Tally = dataclasses.field(default_factory=Tally)

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Progress":
        """The inverse of `dataclasses.asdict`."""
        return cls(**{**stored, **{name: Tally(**stored[name]) for name in ("window", "epoch")}})

    @property
    def is_evaluated(self) -> bool:
        """Whether this step's evaluation has been logged. Every evaluation logs `val/tokens`."""
        return "val/tokens" in self.logged

    @property
    def has_unlogged_steps(self) -> bool:
        """Whether any step has been read since the last line of training figures."""
        return bool(self.counts)

    def count(self, key: str, amount: int) -> None:
        """Adds to one of `counts`."""
        self.counts[key] = self.counts.get(key, 0) + amount
