"""`TupleBatch`: a batch that unpacks as `x, y = batch`, and still knows its padding rows."""

from collections.abc import Iterable
from typing import Any, Self

import jax


@jax.tree_util.register_pytree_node_class
class TupleBatch(tuple):
    """A tuple of `[rows, ...]` arrays. Beside its items, it has `batch["task_id"]`."""

    task_id: Any

    def __new__(cls, items: Iterable[Any], task_id: Any = None) -> Self:
        batch = super().__new__(cls, items)
        batch.task_id = task_id
        return batch

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return super().__getitem__(key)
        if key != "task_id":
            raise KeyError(f"The batch is a tuple, and has no {key!r}. Write `x, y = batch`.")
        return self.task_id

    def tree_flatten(self) -> tuple[tuple[Any, ...], None]:
        return (*self, self.task_id), None

    @classmethod
    def tree_unflatten(cls, _: None, children: tuple[Any, ...]) -> Self:
        return cls(children[:-1], children[-1])
