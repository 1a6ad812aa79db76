"""Many small arrays as a few large ones, for the arithmetic that treats every number alike.

The adapters of a deep model are hundreds of arrays in a few shapes. Compiling their update one by
one takes a CPU as long as compiling the model. The state keeps its arrays apart all the same.
"""

import collections
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxtrain.core import tuning
from jaxtrain.core.model_def import Tree
from jaxtrain.core.optimizers import Elementwise
from jaxtrain.core.state import TrainState

# Fewer arrays compile quickly as they are, and larger ones would take long to copy.
_FEWEST, _LARGEST = 24, 2**16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Stacks:
    """Stands for a tree like the parameters."""

    arrays: list[jax.Array]


@dataclasses.dataclass(frozen=True)
class Stacking:
    """Joins parameters of one shape along their first axis, and likewise their moments.

    Attributes:
        structure: that of the parameters.
        groups: for each stack, the numbers of its leaves. Empty if nothing is stacked.
    """

    structure: Any
    groups: tuple[tuple[int, ...], ...] = ()

    @classmethod
    def of(cls, state: TrainState) -> "Stacking":
        """The stacking that suits `state`, its optimizer and the device."""
        leaves, structure = jax.tree.flatten(state.params)
        if not (isinstance(state.tx, Elementwise) and tuning.stacks_small_arrays()):
            return cls(structure)
        alike = collections.defaultdict(list)
        for number, leaf in enumerate(leaves):
            if leaf.ndim and leaf.size <= _LARGEST:
                alike[leaf.shape, leaf.dtype].append(number)
        groups = [tuple(group) for group in alike.values() if len(group) >= _FEWEST]
        alone = sorted(set(range(len(leaves))).difference(*groups))
        return cls(structure, (*groups, *zip(alone)) if groups else ())

    def stack(self, tree: Tree) -> Tree:
        """`tree`, with stacks in place of each part that is shaped like the parameters."""

        def is_like_params(node: Any) -> bool:
            return jax.tree.structure(node) == self.structure

        def stacked(node: Any) -> Any:
            if not is_like_params(node):
                return node
            leaves = jax.tree.leaves(node)
            return _Stacks([_join([leaves[number] for number in group]) for group in self.groups])

        return jax.tree.map(stacked, tree, is_leaf=is_like_params) if self.groups else tree

    def unstack(self, tree: Tree) -> Tree:
        """The inverse of `stack`."""

        def unstacked(node: Any) -> Any:
            if not isinstance(node, _Stacks):
                return node
            leaves: dict[int, jax.Array] = {}
            for group, array in zip(self.groups, node.arrays, strict=True):
                leaves.update(zip(group, _split(array, len(group)), strict=True))
            return self.structure.unflatten(leaves[number] for number in sorted(leaves))

        return jax.tree.map(unstacked, tree, is_leaf=lambda node: isinstance(node, _Stacks))


def _join(arrays: list[jax.Array]) -> jax.Array:
    if len(arrays) == 1:
        return arrays[0]
    dtype = jnp.result_type(*arrays)  # A hook may have replaced some of the gradients.
    return tuning.stored(jax.lax.concatenate([jnp.asarray(x, dtype) for x in arrays], 0))


def _split(array: jax.Array, count: int) -> list[jax.Array]:
    if count == 1:
        return [array]
    return tuning.split_rows(array, [len(array) // count] * count)
