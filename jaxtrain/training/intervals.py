"""How often something happens: every so many steps, every so many epochs, or both."""

import dataclasses
import re
from collections.abc import Sequence

from jaxtrain.errors import ConfigError

Every = int | str | Sequence[int | str] | None
"""A number of steps, `"N epochs"`, a list of both, or 0 for never."""


@dataclasses.dataclass(frozen=True)
class Interval:
    """A parsed `Every`."""

    steps: tuple[int, ...]
    epochs: tuple[int, ...]

    @classmethod
    def parse(cls, every: Every, name: str) -> "Interval":
        """`name` is the argument's name, for the error."""
        counts: dict[bool, list[int]] = {False: [], True: []}
        for item in every if isinstance(every, list | tuple) else [every or 0]:
            match = re.fullmatch(r"(\d+)\s*(?:steps?|(epochs?))?", str(item).strip().lower())
            if not match:
                raise ConfigError(
                    f"{name} is {item!r}. Give a number of steps, 'N epochs', or 0 for never."
                )
            if int(match[1]):
                counts[bool(match[2])].append(int(match[1]))
        return cls(tuple(counts[False]), tuple(counts[True]))

    def by_steps(self, step: int) -> bool:
        """Whether a count of steps makes it due after `step` steps."""
        return any(step % count == 0 for count in self.steps)

    def by_epochs(self, step: int, steps_per_epoch: int) -> bool:
        """Whether a count of epochs makes it due after `step` steps."""
        return any(step % (count * steps_per_epoch) == 0 for count in self.epochs)

    def due(self, step: int, steps_per_epoch: int) -> bool:
        """Whether it is due after `step` steps."""
        return self.by_steps(step) or self.by_epochs(step, steps_per_epoch)
