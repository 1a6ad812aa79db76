"""Low-rank adapters (LoRA) on the linear layers of any NNX model."""

import fnmatch
import functools
import math
import warnings
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxtrain.core import tuning
from jaxtrain.errors import ConfigError, some_of
from jaxtrain.models.hashed_random import key_stream
from jaxtrain.models.layers import AdapterDropout, Linear
from jaxtrain.models.lm.transformer import Transformer

Model = TypeVar("Model")

_NAMES = ("lora_a", "lora_b", "lora_tokens", "lora_head")
ADAPTERS = (*_NAMES, *(f"*/{name}" for name in _NAMES))
"""The `trainable=` patterns that train the adapters alone."""

_LINEAR_TYPES = (Linear, nnx.Linear, nnx.LinearGeneral, nnx.Einsum)


def add_lora(
    model: Model,
    key: jax.Array,
    *,
    rank: int = 8,
    alpha: float = 16,
    targets: Sequence[str] | None = None,
    dropout: float = 0.0,
) -> Model:
    """Adds `alpha / rank * x @ lora_a @ lora_b` to linear layers of `model`, and returns `model`.

    Each chosen layer keeps its `kernel` and gains two float32 `nnx.LoRAParam`s: `lora_a`,
    `[inputs, rank]`, and `lora_b`, `[rank, outputs]`. `lora_b` starts at zero, so the model's
    output is unchanged. To train them alone, pass `trainable=nnx.LoRAParam` to `TrainState.create`.

    It adapts jaxtrain's own layers, `nnx.Linear`, `nnx.LinearGeneral` (as in
    `nnx.MultiHeadAttention`) and their subclasses. A layer that `nnx.vmap` stacked on leading axes
    gets adapters with those axes. An adapter acts when its layer is called, so code that only reads
    a layer's `kernel` does not see it. That is why a `Transformer`'s `head` gets none.
    The rows of its `new_tokens` train whole, in its embedding and in its head.

    Args:
        model: an NNX module. It is changed in place.
        key: draws `lora_a`.
        targets: the last names of layers' paths, such as `q` or `down`, or glob patterns over whole
            paths, such as `blocks/[0-3]/q`. By default, every linear layer.
        dropout: the share of each adapter's input that is zeroed in training mode, as in PEFT.

    Raises:
        ConfigError: `model` is no NNX module, has adapters already or has no layer to adapt, or a
            target matches no layer.

    Warns:
        Once, naming the chosen layers that cannot take an adapter: an `nnx.Einsum`, an
        `nnx.LinearGeneral` with `batch_axis`, or a layer stacked on a later axis.

    Example:
        >>> model = nnx.Sequential(nnx.Linear(4, 6, rngs=nnx.Rngs(0)))
        >>> add_lora(model, jax.random.key(0), rank=2).layers[0].lora_b.shape
        (2, 6)
    """
    if rank < 1:
        raise ConfigError(f"model.lora.rank is {rank}, but it must be 1 or more.")
    if not 0 < alpha < math.inf:
        raise ConfigError(f"model.lora.alpha is {alpha}, but it must be a number above 0.")
    if not 0 <= dropout < 1:
        raise ConfigError(
            f"model.lora.dropout is {dropout}, but it must be at least 0 and below 1."
        )
    if not isinstance(model, nnx.Module):
        raise ConfigError(
            f"model.lora needs an NNX module, but the model is a {type(model).__name__}. "
            "Remove model.lora; to train only a part of the model, set model.freeze."
        )
    if any(isinstance(node, nnx.LoRAParam) for _, node in nnx.iter_graph(model)):
        raise ConfigError(
            "The model has LoRA adapters already. Remove model.lora, or build it without them."
        )
    layers = linear_layers(model)
    sizes = _adaptable(layers, _match(layers, targets))
    if dropout and (own := [path for path in sizes if _has_own_call(type(layers[path]))]):
        raise ConfigError(
            f"model.lora.dropout cannot reach the input of {some_of(own, 8)}, whose class has a "
            "call of its own. Leave it out, or choose other model.lora.targets."
        )
    dropout_keys = key_stream(jax.random.fold_in(key, 1))

    # One draw for all: on a CPU, each call of `jax.random` takes long to compile.
    noise = jax.random.uniform(key, (sum(size.rows for size in sizes.values()), rank), minval=-1)
    pieces = tuning.split_rows(noise, [size.rows for size in sizes.values()])
    for (path, size), piece in zip(sizes.items(), pieces, strict=True):
        layer, lora_a = layers[path], piece * size.inputs**-0.5
        layer.lora_a = nnx.LoRAParam(lora_a.reshape(*size.stack, size.inputs, rank))
        layer.lora_b = nnx.LoRAParam(jnp.zeros((*size.stack, rank, size.outputs)))
        layer.lora_scale = alpha / rank
        if dropout:
            own_key = next(dropout_keys)
            own_keys = jax.random.split(own_key, size.stack) if size.stack else own_key
            layer.lora_dropout = AdapterDropout(dropout, own_keys)
        # Changing its class, where a wrapper would move the kernel, keeps every parameter's path.
        object.__setattr__(layer, "__class__", _adapted_class(layer.__class__))
    for module in with_new_tokens(model).values():
        shape = len(module.new_tokens), module.config.d_model
        module.lora_tokens = nnx.LoRAParam(jnp.zeros(shape))
        if module.head is not None:
            module.lora_head = nnx.LoRAParam(jnp.zeros(shape))
    return model


def with_new_tokens(model: nnx.Module) -> dict[str, Transformer]:
    """A model's transformers that have `new_tokens`, by what their parameters' paths start with."""
    return {
        "".join(f"{name}/" for name in path): module
        for path, module in nnx.iter_modules(model)
        if isinstance(module, Transformer) and module.new_tokens
    }


def is_adapter(path: str) -> bool:
    """Whether the parameter at `path` is part of an adapter."""
    return path.rpartition("/")[2] in _NAMES


def linear_layers(model: nnx.Module) -> dict[str, Any]:
    """A model's linear layers by path, such as `blocks/0/q`, without a `Transformer`'s head.

    A shared layer is listed once, under the path that its parameters have.
    """
    modules = {"/".join(map(str, path)): module for path, module in nnx.iter_modules(model)}
    heads = {id(module.head) for module in modules.values() if isinstance(module, Transformer)}
    return {
        path: module
        for path, module in modules.items()
        if isinstance(module, _LINEAR_TYPES) and id(module) not in heads
    }


def adapted_layers(model: nnx.Module) -> dict[str, Any]:
    """The `linear_layers` that have an adapter."""
    layers = linear_layers(model).items()
    return {path: layer for path, layer in layers if getattr(layer, "lora_scale", 0)}


def _match(paths: Collection[str], targets: Sequence[str] | None) -> list[str]:
    """The paths that `targets` choose, sorted."""
    if not paths:
        raise ConfigError(
            "model.lora adapts linear layers, such as nnx.Linear, but the model has none. "
            "Remove model.lora; to train only a part of the model, set model.freeze."
        )
    if targets is None:
        return sorted(paths)
    if not targets:
        raise ConfigError("model.lora.targets is empty. Leave it out to adapt every linear layer.")
    chosen: set[str] = set()
    for target in [targets] if isinstance(targets, str) else targets:
        if not (matches := [path for path in paths if _is_target(path, target)]):
            names = sorted({path.rpartition("/")[2] for path in paths})
            example = "blocks/[0-3]/q" if "blocks/0/q" in paths else f"{min(paths)}*"
            raise ConfigError(
                f"model.lora.targets has {target!r}, which matches no layer. Use some of "
                f"{', '.join(names)}, or a pattern such as {example}."
            )
        chosen.update(matches)
    return sorted(chosen)


def _is_target(path: str, target: str) -> bool:
    is_name_of_inner_layer = "/" in path and "/" not in target
    return fnmatch.fnmatchcase(path, f"*/{target}" if is_name_of_inner_layer else target)


class _Size(NamedTuple):
    """A kernel seen as `[*stack, inputs, outputs]`."""

    stack: tuple[int, ...]
    inputs: int
    outputs: int

    @property
    def rows(self) -> int:
        return math.prod(self.stack) * self.inputs


def _size(layer: Any) -> _Size | None:
    """None if the layer's kernel cannot be seen that way."""
    if isinstance(layer, nnx.Einsum) or getattr(layer, "batch_axis", None):
        return None
    shape = getattr(layer, "packed_shape", None) or tuple(layer.kernel.shape)
    if isinstance(layer, nnx.LinearGeneral):
        inputs, outputs = layer.in_features, layer.out_features
    elif isinstance(layer, nnx.Linear):
        inputs, outputs = (layer.in_features,), (layer.out_features,)
    else:
        inputs, outputs = shape[-2:-1], shape[-1:]
    stack = shape[: -len(inputs) - len(outputs)]
    if shape != (*stack, *inputs, *outputs):
        return None
    return _Size(stack, math.prod(inputs), math.prod(outputs))


def _adaptable(layers: dict[str, Any], chosen: list[str]) -> dict[str, _Size]:
    """The sizes of the chosen layers that can take an adapter. The others are named."""
    sizes = {path: size for path in chosen if (size := _size(layers[path]))}
    others = [f"{path} ({type(layers[path]).__name__})" for path in chosen if path not in sizes]
    if others:
        problem = (
            f"model.lora cannot adapt {some_of(others, 8)}: it needs an nnx.Linear, or an "
            "nnx.LinearGeneral without batch_axis, stacked on leading axes or not at all."
        )
        if not sizes:
            raise ConfigError(f"{problem} Choose other model.lora.targets, or remove model.lora.")
        warnings.warn(f"{problem} These get no adapter.", stacklevel=3)
    return sizes


def _has_own_call(kind: Any) -> bool:
    return kind.__call__ not in (Linear.__call__, nnx.Linear.__call__, nnx.LinearGeneral.__call__)


@functools.cache  # One class for each, so that equal models have equal graphs and compile once.
def _adapted_class(original: Any) -> type:
    """A class like `original` whose call applies the adapter."""
    if original.__call__ is Linear.__call__:
        return original

    def add_to_output(self: Any, inputs: jax.Array, *args: Any, **kwargs: Any) -> jax.Array:
        y = original.__call__(self, inputs, *args, **kwargs)
        axes = self.axis if isinstance(self, nnx.LinearGeneral) else (-1,)
        x = jnp.moveaxis(inputs, sorted(a % inputs.ndim for a in axes), range(-len(axes), 0))
        x = x.reshape(*x.shape[: -len(axes)], -1).astype(y.dtype)
        x = self.lora_dropout(x) if hasattr(self, "lora_dropout") else x
        a, b = self.lora_a[...].astype(y.dtype), self.lora_b[...].astype(y.dtype)
        return y + ((self.lora_scale * (x @ a)) @ b).reshape(y.shape)

    def add_to_kernel(self: Any, *args: Any, **kwargs: Any) -> Any:
        kernel = self.kernel[...]
        change = self.lora_scale * self.lora_a[...] @ self.lora_b[...]
        merged = nnx.Param((kernel + change.reshape(kernel.shape)).astype(kernel.dtype))
        plain = object.__new__(original)
        vars(plain).update(vars(self), kernel=merged, lora_scale=0.0)
        return plain(*args, **kwargs)

    # Two thin products are quicker than a new kernel. But a subclass with a call of its own may do
    # anything before and after its product, and only a new kernel is right whatever that is.
    call = add_to_kernel if _has_own_call(original) else add_to_output
    return type(f"{original.__name__}WithLoRA", (original,), {"__call__": call})
