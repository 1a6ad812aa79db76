"""Runs a `Transformer` with a cache: over its prompts at once, and then a token at a time."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtrain.core import tuning
from jaxtrain.core.sharding import AXES, ROW_AXES, row_shards
from jaxtrain.models.lm.transformer import Transformer
from jaxtrain.models.mixers import Mixer

Cache = list[Any]
"""The state of each mixer, in the order in which the model calls them."""

_MIN_BUCKET = 64


@dataclasses.dataclass(frozen=True)
class StaticModel:
    """All of a model but its arrays: the static argument under which compiled code is reused."""

    graphdef: nnx.GraphDef
    treedef: jax.tree_util.PyTreeDef
    mesh: Mesh | None

    @classmethod
    def split(cls, model: Transformer) -> tuple["StaticModel", list[jax.Array]]:
        """It, and the model's arrays."""
        (model := nnx.clone(model)).eval()
        graphdef, state = nnx.split(model)
        leaves, treedef = jax.tree.flatten(state)
        arrays = [jnp.asarray(leaf) for leaf in leaves]
        meshes = (x.sharding.mesh for x in arrays if isinstance(x.sharding, NamedSharding))
        return cls(
            graphdef, treedef, next((m for m in meshes if isinstance(m, Mesh)), None)
        ), arrays

    def merge(self, arrays: list[jax.Array]) -> Transformer:
        """The model."""
        return nnx.merge(self.graphdef, jax.tree.unflatten(self.treedef, arrays))

    def by_rows(self, x: jax.Array, axis: int = 0) -> jax.Array:
        """`x`, of which each device has a share along `axis`, if they divide it."""
        mesh = self.mesh
        if mesh is None or mesh.axis_names != AXES or x.shape[axis] % row_shards(mesh):
            return x
        spec: list[Any] = [PartitionSpec.UNCONSTRAINED] * x.ndim
        spec[axis] = ROW_AXES
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*spec)))

    def everywhere(self, arrays: Any) -> Any:
        """The same arrays whole on each device, so that every process can read them."""
        if self.mesh is None:
            return arrays
        return jax.lax.with_sharding_constraint(arrays, NamedSharding(self.mesh, PartitionSpec()))


class PromptTree(NamedTuple):
    """Prompts without padding, and with each opening that several have in common only once.

    Attributes:
        tokens, positions: `[nodes]`.
        origins: `[nodes]`, a place of each among the flattened `nodes`.
        nodes: `[rows, width]`, the node at each position of each prompt.
        last: `[rows]`, each prompt's last position.
    """

    tokens: Any
    positions: Any
    origins: Any
    nodes: Any
    last: Any

    @classmethod
    def of(
        cls,
        prompts: Sequence[Sequence[int]],
        width: int,
        given: Mapping[str, Any] = {},
        size: int | None = None,
    ) -> "PromptTree":
        """A tree of `size` nodes, if given. Rows share nothing that depends on what is `given`.

        So their soft tokens are numbered on through the rows.
        """
        soft_count = given["soft_tokens"].shape[1] if "soft_tokens" in given else 0
        numbers: dict[tuple[int, int], int] = {}
        found: list[tuple[int, int, int]] = []
        nodes = np.zeros((len(prompts), width), np.int32)
        for row, prompt in enumerate(prompts):
            node = -1 - row * ("encoded" in given)
            for position, token in enumerate(prompt):
                token -= row * soft_count if token < 0 else 0
                node = nodes[row, position] = numbers.setdefault((node, token), len(numbers))
                if node == len(found):
                    found.append((token, position, row * width + position))
        # Four sizes to each doubling, so that few shapes are compiled and little is padding.
        step = size or max(width, bucket(len(found)) // 8)
        tokens, positions, origins = np.pad(
            np.array(found, np.int32), [(0, -len(found) % step), (0, 0)]
        ).T
        last = np.array([len(prompt) - 1 for prompt in prompts], np.int32)
        return cls(tokens, positions, origins, nodes, last)


def bucket(length: int, limit: float = np.inf) -> int:
    """`length` rounded up to a power of two, so that few shapes are compiled; at most `limit`."""
    return int(min(limit, max(_MIN_BUCKET, 1 << (length - 1).bit_length())))


@functools.partial(jax.jit, static_argnames="static")
def encode(static: StaticModel, arrays: list[jax.Array], *rows: jax.Array, **given: Any) -> Any:
    """The `encode` of a model that has an encoder."""
    model: Any = static.merge(arrays)
    return model.encode(*map(static.by_rows, rows), **given)


@functools.partial(jax.jit, static_argnames=("static", "capacity"))
def prefill(
    static: StaticModel,
    capacity: int,
    arrays: list[jax.Array],
    prompts: PromptTree,
    given: Mapping[str, Any],
) -> tuple[jax.Array, Cache]:
    """The float32 logits after each prompt, and a cache with room for `capacity` positions.

    `given` are more arguments of the model's `hidden`.
    """
    model = static.merge(arrays)
    cache: Cache = []

    def attend(mixer: Mixer, *inputs: jax.Array) -> jax.Array:
        rows = tuple(tuning.stored(static.by_rows(x[0][prompts.nodes])) for x in inputs)
        out, state = mixer.prefill(rows, prompts.last, capacity)
        cache.append(state)
        return static.by_rows(out.reshape(-1, *out.shape[2:])[prompts.origins])[None]

    if (soft := given.get("soft_tokens")) is not None:
        given = {**given, "soft_tokens": soft.reshape(1, -1, soft.shape[-1])}
    tokens, positions = (static.by_rows(x)[None] for x in (prompts.tokens, prompts.positions))
    hidden = model.hidden(
        tokens, positions=positions, attends=[attend] * model.config.num_layers, **given
    )
    ends = prompts.nodes[jnp.arange(len(prompts.last)), prompts.last]
    return model.logits(static.by_rows(hidden[0, ends]), jnp.float32), cache


def read_token(
    static: StaticModel, model: Transformer, cache: Cache, tokens: jax.Array, positions: jax.Array
) -> tuple[jax.Array, Cache]:
    """The float32 logits after one more token a row, and the cache that has it."""
    updated: Cache = []

    def attend(mixer: Mixer, *inputs: jax.Array) -> jax.Array:
        out, state = mixer.decode(inputs, cache[len(updated)], positions)
        updated.append(state)
        return static.by_rows(out)

    tokens, positions = static.by_rows(tokens), static.by_rows(positions)
    attends = [attend] * model.config.num_layers
    hidden = model.hidden(tokens[:, None], positions=positions[:, None], attends=attends)
    return model.logits(static.by_rows(hidden[:, 0]), jnp.float32), updated
