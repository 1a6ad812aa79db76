"""The transformer block that language and image models share, and running a stack of them.

An encoder needs no vocabulary, causal mask or rotation:

>>> from jaxtrain.models.hashed_random import key_stream
>>> from jaxtrain.models.transformer_config import block_config
>>> config = block_config(d_model=8, num_heads=2, num_layers=2, d_ff=16, activation="gelu_tanh")
>>> keys = key_stream(jax.random.key(0))
>>> blocks = [Block(config, keys) for _ in range(config.num_layers)]
>>> patches = jnp.ones((1, 4, 8))
>>> run_blocks(config, blocks, patches, make_attend(causal=False)).shape
(1, 4, 8)
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.core import tuning
from jaxtrain.core.sharding import current_mesh, keep_rows_split
from jaxtrain.models.block_parts import BlockParts, Context, EncoderOutput, Keys
from jaxtrain.models.layers import dropout
from jaxtrain.models.mixers import Attend
from jaxtrain.models.rotation import Rotation
from jaxtrain.models.transformer_config import TransformerConfig

BlockKeys = tuple[jax.Array | None, jax.Array | None]
"""The dropout keys of a block's mixer and of its feed-forward layer. None turns one off."""


class Sharing(NamedTuple):
    """A block's input or output, with the keys and values that earlier blocks have left."""

    x: jax.Array
    shared: dict[str, tuple[jax.Array, jax.Array]]


class Block(nnx.Module):
    """Runs its `parts` in turn, each with a norm, and adds each one's output to its input.

    Args:
        keys: draw the initial weights, one for each matrix.
    """

    def __init__(
        self, config: TransformerConfig, keys: Keys, parts: BlockParts | None = None
    ) -> None:
        self.config, self.parts = config, parts or BlockParts()
        norms = ["norm", "output_norm"] if self.parts.norm_place == "around" else ["norm"]
        for name, part in self.parts.in_order().items():
            self._add({f"{name}_{norm}": self.parts.norm(config) for norm in norms})
            self._add(part.build(config, keys))
        if self.parts.finish:
            self._add(self.parts.finish.build(config, keys))

    def _add(self, layers: Mapping[str, nnx.Module | None]) -> None:
        for attribute, layer in layers.items():
            if hasattr(self, attribute):
                raise ValueError(f"Two parts of a block have a layer named {attribute}.")
            setattr(self, attribute, layer)

    def __call__(
        self,
        stream: jax.Array | Sharing,
        attend: Attend,
        rotation: Rotation | None = None,
        encoded: EncoderOutput | None = None,
        positions: jax.Array | None = None,
        *,
        keys: BlockKeys = (None, None),
        dtype: Any = None,
        layer_input: jax.Array | None = None,
    ) -> Any:
        """Maps `[batch, length, d_model]` to the same shape. The parts compute in `dtype`."""
        x, shared = stream if isinstance(stream, Sharing) else (stream, {})
        (batch, length, width), place = x.shape, self.parts.norm_place
        context = Context(length, attend, rotation, encoded, positions, dict(shared), layer_input)
        # XLA's CPU backend is much quicker on matrices than on arrays with more axes.
        x = x.reshape(batch * length, width)
        for name, part in self.parts.in_order().items():
            norm, h = getattr(self, f"{name}_norm"), x.astype(dtype or x.dtype)
            change = part(self, h if place == "after" else norm(h), context)
            if place == "around":
                change = getattr(self, f"{name}_output_norm")(change)
            x += dropout(change, self.config.dropout, _dropout_key(name, *keys))
            if place == "after":
                x = norm(x)
        if self.parts.finish:
            x = self.parts.finish(self, x, context)
        x = keep_rows_split(x.reshape(batch, length, width))
        return Sharing(x, context.shared) if isinstance(stream, Sharing) else x


def _dropout_key(part: str, mixer_key: Any, mlp_key: Any) -> jax.Array | None:
    if part == "cross" and mixer_key is not None:
        return jax.random.fold_in(mixer_key, 1)
    return mlp_key if part == "mlp" else mixer_key


def check_mesh(config: TransformerConfig) -> None:
    """Raises a ConfigError unless the blocks split over the current mesh's `tensor` axis."""
    if (mesh := current_mesh()) is not None:
        config.check_tensor_axis(mesh.shape["tensor"])


def make_attend(*, causal: bool, segment_ids: jax.Array | None = None) -> Attend:
    """Mixes whole rows. With `segment_ids [batch, length]`, a position sees only its segment."""
    return lambda mixer, *inputs: mixer.whole(inputs, causal, segment_ids)


def dropout_keys(config: TransformerConfig, key: jax.Array | None) -> Iterator[jax.Array | None]:
    """One key for a model's input and two for each block; all None if there is no dropout."""
    if key is None or not config.dropout:
        return itertools.repeat(None)
    return reversed(list(jax.random.split(key, 2 * config.num_layers + 1)))


def run_blocks(
    config: TransformerConfig,
    blocks: Iterable[Any],
    x: Any,
    *inputs: Any,
    keys: Iterator[jax.Array | None] | None = None,
    own: Sequence[Mapping[str, Any]] = (),
) -> Any:
    """`x = block(x, *inputs, keys=...)` for each block, honouring `remat` and `scan_layers`.

    `x` is `[batch, length, d_model]`, or a `Sharing`. Each block takes two of `keys`, from
    `dropout_keys`, and any arguments that are its `own`.
    """

    def run(x: Any, layer: tuple[Any, Mapping[str, Any]]) -> tuple[Any, None]:
        block, arguments = layer
        return block(x, *inputs, **arguments), None

    keys = keys or itertools.repeat(None)
    layers = [
        (block, {"keys": (next(keys), next(keys)), **(own[number] if own else {})})
        for number, block in enumerate(blocks)
    ]
    # A scan would copy the frozen weights at every step, which takes the memory that LoRA saves.
    is_scanned = config.scan_layers and not any(_has_adapter(block) for block, _ in layers)
    is_scanned = is_scanned and len(set(map(jax.tree.structure, layers))) == 1  # Alike parts.
    if config.remat:
        run = jax.checkpoint(run, prevent_cse=not is_scanned)
    if is_scanned:
        # Stacked here and not in storage, so that checkpoints do not depend on the option.
        stacked = jax.tree.map(lambda *each: jnp.stack(each), *layers)
        x, _ = jax.lax.scan(run, x, stacked)
        return x
    if not config.remat and _may_share_a_trace(block for block, _ in layers):
        run = jax.jit(run)
    for number, (block, arguments) in enumerate(layers, 1):
        if tuning.gathers_weights() and number < len(layers):
            # The next block's weights may be gathered while this one runs, and no sooner.
            x, layers[number] = _ready_together((x, layers[number]))
        if config.remat and _has_adapter(block):
            x, block = _with_gradients_tied(x, block)
        x, _ = run(x, (block, arguments))
    return x


def _may_share_a_trace(blocks: Iterable[nnx.Module]) -> bool:
    """Whether like blocks can be traced and differentiated once for all, as a `jit` of their own.

    That would compile anew at each eager call, and lose what a user's layer changes in itself.
    """
    kinds = {type(layer) for block in blocks for _, layer in nnx.iter_modules(block)}
    is_compiled = isinstance(jnp.zeros(()), jax.core.Tracer)
    return is_compiled and all(kind.__module__.startswith("jaxtrain.") for kind in kinds)


@jax.custom_jvp
def _ready_together(arrays: Any) -> Any:
    """No array is used before all are computed. This does not hold up their gradients."""
    return jax.lax.optimization_barrier(arrays)


_ready_together.defjvp(lambda given, d: (_ready_together(*given), *d), symbolic_zeros=True)


def _with_gradients_tied(x: jax.Array, block: nnx.Module) -> tuple[jax.Array, nnx.Module]:
    """The backward pass goes on past `x` only once it has the gradients of the block's adapters.

    The compiler would otherwise put these small products off, and keep their large inputs.
    """
    graph, adapters, *rest = nnx.split(block, nnx.LoRAParam, ...)
    x, adapters = jax.lax.optimization_barrier((x, adapters))
    return x, nnx.merge(graph, adapters, *rest)


def _has_adapter(block: nnx.Module) -> bool:
    return any(getattr(layer, "lora_scale", 0) for _, layer in nnx.iter_modules(block))
