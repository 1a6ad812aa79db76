"""Takes an NNX module or a pytree apart into plain trees of arrays, and puts it together again."""

import dataclasses
import fnmatch
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxtrain.errors import ConfigError

Tree = Any
Trainable = str | Sequence[str] | Callable[[str], bool] | type[nnx.Variable] | None
"""Which parameters learn: glob patterns or a test on paths like `a/0/kernel`, or an NNX type."""

_LINEN_STATE = ("batch_stats", "cache", "intermediates")
_EVAL_FLAGS = ("deterministic", "use_running_average")  # What `nnx.Module.eval` sets.


class Parts(NamedTuple):
    """A model's arrays: trained, never changed, and changed by the forward pass."""

    params: Tree
    frozen: Tree
    model_state: Tree


def path_name(path: Sequence[Any]) -> str:
    """A pytree path as `blocks/0/kernel`."""
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def named_leaves(tree: Tree) -> dict[str, Any]:
    """A tree's leaves by `path_name`, in the order of `jax.tree.leaves`."""
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def _selector(trainable: Trainable) -> Callable[[str, Any], bool]:
    if trainable is None:
        return lambda name, leaf: True
    if isinstance(trainable, type):
        return lambda name, leaf: isinstance(leaf, trainable)
    if callable(trainable):
        return lambda name, leaf: trainable(name)
    patterns = [trainable] if isinstance(trainable, str) else trainable
    return lambda name, leaf: any(
        fnmatch.fnmatchcase(name, pattern) or name.startswith(f"{pattern}/") for pattern in patterns
    )


@dataclasses.dataclass(frozen=True)
class PytreeDef:
    """The structure of a pytree model, and the part that each of its leaves belongs to."""

    treedef: Any
    kinds: tuple[str, ...]
    tensor_axes: tuple[tuple[str, int], ...] = ()

    def split(self, model: Any) -> Parts:
        """Each part has the model's structure, with None where another part has the leaf."""
        leaves = list(zip(self.treedef.flatten_up_to(model), self.kinds, strict=True))

        def part(wanted: str) -> Tree:
            return self.treedef.unflatten([x if kind == wanted else None for x, kind in leaves])

        return Parts(*map(part, Parts._fields))

    def merge(self, parts: Parts, key: jax.Array, *, train: bool) -> Any:
        leaves = {kind: iter(jax.tree.leaves(part)) for kind, part in parts._asdict().items()}
        return self.treedef.unflatten([next(leaves[kind]) for kind in self.kinds])


@dataclasses.dataclass(frozen=True)
class ModuleDef:
    """The graphs of an NNX module in both modes, and the part of each of its variables.

    Random streams are in no part: `merge` seeds them anew from its key, so they depend on
    the step alone and need no saving.
    """

    train_graph: Any = dataclasses.field(repr=False)
    eval_graph: Any = dataclasses.field(repr=False)
    kinds: tuple[tuple[tuple, str], ...] = dataclasses.field(repr=False)
    streams: tuple[tuple[tuple, bool, tuple[int, ...]], ...] = dataclasses.field(repr=False)
    tensor_axes: tuple[tuple[str, int], ...] = dataclasses.field(repr=False)

    def split(self, model: nnx.Module) -> Parts:
        """Each part is a nest of plain dicts, which JAX dispatches far faster than `nnx.State`."""
        values = nnx.traversals.flatten_mapping(nnx.to_pure_dict(nnx.state(model)))

        def part(wanted: str) -> Tree:
            chosen = {path: values[path] for path, kind in self.kinds if kind == wanted}
            return nnx.traversals.unflatten_mapping(chosen)

        return Parts(*map(part, Parts._fields))

    def merge(self, parts: Parts, key: jax.Array, *, train: bool) -> nnx.Module:
        values = {}
        for part in parts:
            values.update(nnx.traversals.flatten_mapping(part))
        numbers_by_shape: dict[tuple[int, ...], dict[tuple, int]] = {}
        for number, (path, is_key, shape) in enumerate(self.streams):
            if is_key:
                numbers_by_shape.setdefault(shape, {})[path] = number
            else:
                values[path] = jax.numpy.zeros(shape, "uint32")
        for shape, numbers in numbers_by_shape.items():
            keys = _stream_keys(key, list(numbers.values()), shape)
            values.update(zip(numbers, keys, strict=True))
        graph = self.train_graph if train else self.eval_graph
        return nnx.merge(graph, nnx.traversals.unflatten_mapping(values), copy=True)


def _stream_keys(key: jax.Array, numbers: list[int], shape: tuple[int, ...]) -> list[jax.Array]:
    """Keys of `shape` for the streams of these numbers. Drawn apart, they take long to compile."""
    draw = jax.vmap(lambda number: jax.random.split(jax.random.fold_in(key, number), shape))
    words = list(jax.random.key_data(draw(jax.numpy.array(numbers, "uint32"))))
    # The barrier lets like layers share their kernels, which would else each hold an offset.
    words = jax.lax.optimization_barrier(words)
    return [jax.random.wrap_key_data(own, impl=jax.random.key_impl(key)) for own in words]


@dataclasses.dataclass(frozen=True)
class GroupDef:
    """A pytree of models. Each part is a list, with an entry for each model."""

    treedef: Any
    members: tuple["ModelDef", ...]
    tensor_axes: tuple[tuple[str, int], ...] = ()

    def split(self, model: Any) -> Parts:
        pairs = zip(self.members, self.treedef.flatten_up_to(model), strict=True)
        return Parts(*map(list, zip(*(member.split(own) for member, own in pairs), strict=True)))

    def merge(self, parts: Parts, key: jax.Array, *, train: bool) -> Any:
        keys = jax.random.split(key, len(self.members))
        return self.treedef.unflatten(
            member.merge(Parts(*own), own_key, train=train)
            for member, own_key, *own in zip(self.members, keys, *parts, strict=True)
        )


ModelDef = PytreeDef | ModuleDef | GroupDef


def _is_float(leaf: Any) -> bool:
    return jax.numpy.issubdtype(jax.numpy.result_type(leaf), jax.numpy.inexact)


def cast_floats(tree: Tree, dtype: Any) -> Tree:
    """`tree` with its floats in `dtype`, if that is given. Packed weights stay as they are."""
    if dtype is None:
        return tree
    return jax.tree.map(lambda x: jax.numpy.asarray(x, dtype) if _is_float(x) else x, tree)


def _describe_module(model: nnx.Module, selected: Callable[[str, Any], bool]) -> ModuleDef:
    kinds, streams, axes = [], [], []
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        name = "/".join(map(str, path))
        if isinstance(variable, nnx.RngState):
            streams.append((path, isinstance(variable, nnx.RngKey), variable.shape))
        elif isinstance(variable, nnx.Param) and variable.get_metadata().get("is_frozen"):
            kinds.append((path, "frozen"))
        elif isinstance(variable, nnx.Param) and _is_float(variable.get_value()):
            kinds.append((path, "params" if selected(name, variable) else "frozen"))
            if (axis := variable.get_metadata().get("tensor_axis")) is not None:
                axes.append((name, axis))
        else:
            kinds.append((path, "model_state"))
    clone = nnx.clone(model)
    fixed = _frozen_in_eval(clone, {path for path, kind in kinds if kind == "frozen"})
    clone.train()
    for module in fixed:
        module.eval()
    train_graph = nnx.graphdef(clone)
    clone.eval()
    return ModuleDef(train_graph, nnx.graphdef(clone), tuple(kinds), tuple(streams), tuple(axes))


def _frozen_in_eval(model: nnx.Module, frozen_paths: set[tuple]) -> list[nnx.Module]:
    """The submodules, such as a teacher, that are in eval mode and have only frozen parameters."""
    if not frozen_paths:
        return []
    variables = nnx.to_flat_state(nnx.state(model))
    frozen = {id(variable) for path, variable in variables if path in frozen_paths}

    def is_fixed(module: nnx.Module) -> bool:
        nodes = [node for _, node in nnx.iter_graph(module)]
        modules = [node for node in nodes if isinstance(node, nnx.Module)]
        flags = [getattr(m, flag) for m in modules for flag in _EVAL_FLAGS if hasattr(m, flag)]
        params = {id(x) for x in nodes if isinstance(x, nnx.Param) and _is_float(x.get_value())}
        return bool(flags and params) and all(flags) and params <= frozen

    return [module for _, module in nnx.iter_modules(model) if is_fixed(module)]


def _describe_pytree(model: Any, selected: Callable[[str, Any], bool]) -> PytreeDef:
    is_linen = isinstance(model, Mapping) and "params" in model
    kinds = []
    for path, leaf in jax.tree.leaves_with_path(model):
        name = path_name(path)
        if not (hasattr(leaf, "shape") or isinstance(leaf, int | float)):
            raise ConfigError(
                f"The model holds a {type(leaf).__name__} at {name or 'its root'}. Pass an NNX "
                "module or a pytree of arrays; for Linen, the variables that `init` returns."
            )
        if not _is_float(leaf) or (is_linen and name.split("/")[0] in _LINEN_STATE):
            kinds.append("model_state")
        else:
            kinds.append("params" if selected(name, leaf) else "frozen")
    return PytreeDef(jax.tree.structure(model), tuple(kinds))


def describe(model: Any, trainable: Trainable = None, freeze: Sequence[str] = ()) -> ModelDef:
    """Everything about `model` but its arrays.

    Raises:
        ConfigError: if the model is no module or tree of arrays, or nothing in it would learn.
    """
    allowed, banned = _selector(trainable), _selector(freeze)

    def selected(name: str, leaf: Any) -> bool:
        return allowed(name, leaf) and not banned(name, leaf)

    definition: ModelDef
    if isinstance(model, nnx.Module):
        definition = _describe_module(model, selected)
    else:
        definition = _describe_pytree(model, selected)
    parts = definition.split(model)
    paths = [*named_leaves(parts.params), *named_leaves(parts.frozen)]
    examples = (
        f"The model's floating-point parameters begin with: {', '.join(paths[:8]) or 'none'}."
    )
    for pattern in [freeze] if isinstance(freeze, str) else freeze:
        if not any(_selector(pattern)(path, None) for path in paths):
            raise ConfigError(f"freeze has {pattern!r}, which matches no parameter. {examples}")
    if not jax.tree.leaves(parts.params):
        also = f" and freeze={freeze!r}" if freeze else ""
        raise ConfigError(
            f"Nothing would be trained with trainable={trainable!r}{also}. {examples}"
        )
    return definition
