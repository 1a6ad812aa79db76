"""How often something happens: every so many steps, every so many epochs, or both."""

import dataclasses
import re
from collections.abc import Sequence

from jaxtrain.errors import ConfigError

Every = int | str | Sequence[int | str] | None
"""A number of steps, `"N epochs"`, a list of both, or 0 for never. At most 12 digits each."""

_COUNT = re.compile(r"(?P<count>\d{1,12})\s*(?:steps?|(?P<epochs>epochs?))?")


@dataclasses.dataclass(frozen=True)
class Interval:
    """A parsed `Every`."""

    steps: tuple[int, ...]
    epochs: tuple[int, ...]

    @classmethod
    def parse(cls, every: Every, name: str) -> "Interval":
        """`name` is the argument's name, for the error."""
        steps: list[int] = []
        epochs: list[int] = []
        for item in every if isinstance(every, list | tuple) else [every or 0]:
            text = str(item).strip().lower()
            if isinstance(item, float):  # Such as 1e3.
                text = text.removesuffix(".0")
            match = _COUNT.fullmatch(text)
            if not match:
                raise ConfigError(
                    f"{name} is {item!r}. Give a number of steps, 'N epochs', a list of both, "
                    "or 0 for never."
                )
            if count := int(match["count"]):
                (epochs if match["epochs"] else steps).append(count)
        return cls(tuple(steps), tuple(epochs))

    def by_steps(self, step: int) -> bool:
        """Whether a count of steps makes it due after `step` steps."""
        return bool(self.steps) and any(step % count == 0 for count in self.steps)

    def by_epochs(self, step: int, steps_per_epoch: int) -> bool:
        """Whether a count of epochs makes it due after `step` steps."""
        epochs, rest = divmod(step, steps_per_epoch)
        return rest == 0 and any(epochs % count == 0 for count in self.epochs)

    def due(self, step: int, steps_per_epoch: int) -> bool:
        """Whether it is due after `step` steps."""
        return self.by_steps(step) or self.by_epochs(step, steps_per_epoch)
