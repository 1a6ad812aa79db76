"""`load_torch`: a PyTorch model's weights into an NNX model of the same layers."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxtrain.errors import ConfigError, did_you_mean, one_line
from jaxtrain.pretrained.torch_files import read_weights
from jaxtrain.pretrained.torch_layers import Slot, find_slots, likely_mistakes

logger = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nnx.Module)
Rename = Mapping[str, str | None] | Callable[[str], str | None] | None

_WRAPPERS = ("module", "_orig_mod")  # DataParallel's, and torch.compile's.


def load_torch(
    model: Model, path: str | os.PathLike[str] | Mapping[str, Any], rename: Rename = None
) -> Model:
    """Fills `model` with a PyTorch model's weights and running statistics, and returns it.

    Layers are matched by attribute name. Linear and convolution weights are put in NNX's layout;
    the variables of your own modules are copied as they are. Each keeps its dtype and sharding.

    Args:
        model: it may come from `nnx.eval_shape`. After an error it is unchanged.
        path: a `.safetensors` file; a checkpoint from `torch.save`, which is read with
            `weights_only=True`; or a state dict.
        rename: `{"features.0": "conv1"}` replaces the start of the file's names; or a function of
            each name. None as the new name leaves a tensor out, and the model's as it is.

    Raises:
        ConfigError: with every name that is missing, extra or of another shape.
        DataError: for a file that cannot be read, or only by a general unpickle.
    """
    if not isinstance(model, nnx.Module):
        raise ConfigError(f"load_torch fills an nnx.Module, and got a {type(model).__name__}.")
    tensors, slots = read_weights(path), list(find_slots(model))
    targets = new_names(tensors, rename)
    matched = _match(targets, slots)
    used = _drop_repeats(matched, tensors)
    left_out = {_unwrapped(name) for name, target in targets.items() if target is None}
    filled = {id(slot.variable) for slot in matched.values()}
    unfilled = [slot for slot in slots if id(slot.variable) not in filled]
    unused = [name for name, target in targets.items() if target and name not in matched]
    needless = _needless(unused, matched, tensors)

    problems = {
        "Missing": [slot.name for slot in unfilled if _is_needed(slot, left_out)],
        "Extra": [_shown(name, targets[name]) for name in unused if name not in needless],
        "Ill-shaped": [m for name, slot in used.items() if (m := _misfit(name, tensors, slot))],
        "One variable here, but unequal there": _conflicts(used),
    }
    if any(problems.values()):
        lines = [f"{kind}: {one_line(', '.join(x))}" for kind, x in problems.items() if x]
        raise ConfigError(
            "\n  ".join(["The PyTorch weights do not fit the model.", *lines])
            + "\nMatch names with rename={'theirs': 'ours'}, or leave some out with "
            "rename={'theirs': None}."
        )
    for name, slot in used.items():
        _fill(slot.variable, slot.convert(tensors[name]))
    for note in _notes(used, tensors, needless, unfilled) + likely_mistakes(list(used.values())):
        logger.warning("load_torch: %s", one_line(note))
    return model


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def new_names(names: Iterable[str], rename: Rename) -> dict[str, str | None]:
    """For each of the file's names, the name to look for in the model."""
    plain = {name: _unwrapped(name) for name in names}
    if callable(rename):
        return {name: rename(short) or None for name, short in plain.items()}
    rules = {_unwrapped(old).strip("."): new for old, new in (rename or {}).items()}
    for old in rules:
        if not any(_starts_with(short, old) for short in plain.values()):
            raise ConfigError(
                f"rename has {old!r}, and no name in the file starts with it."
                + did_you_mean(old, plain.values())
            )

    def apply(name: str) -> str | None:
        old = max((old for old in rules if _starts_with(name, old)), key=len, default=None)
        if old is None:
            return name
        if (new := rules[old]) is None:
            return None
        return f"{new.strip('.')}.{name.removeprefix(old).strip('.')}".strip(".")

    return {name: apply(short) for name, short in plain.items()}


def _starts_with(name: str, start: str) -> bool:
    """By whole parts, so that `fc1` does not take in `fc10`."""
    return not start or f"{name}.".startswith(f"{start}.")


def _match(targets: dict[str, str | None], slots: list[Slot]) -> dict[str, Slot]:
    by_name = {_unwrapped(slot.name): slot for slot in slots}
    # Only `rename` may use NNX's own names: a file that has them is not in PyTorch's layout.
    by_path = {slot.path: slot for slot in slots}
    for slot in slots:
        layer, leaf = slot.path.rpartition(".")[0], slot.name.rpartition(".")[2]
        by_name.setdefault(_unwrapped(f"{layer}.{leaf}"), slot)
    matched = {}
    for name, target in targets.items():
        if target is None:
            continue
        found = by_name.get(_unwrapped(target))
        if found is None and target != _unwrapped(name):
            found = by_path.get(target)
        if found is not None:
            matched[name] = found
    return matched


def _drop_repeats(matched: dict[str, Slot], tensors: dict[str, np.ndarray]) -> dict[str, Slot]:
    """Without the names that would give a shared variable the same values again."""
    first: dict[int, str] = {}
    kept = {}
    for name, slot in matched.items():
        other = first.setdefault(id(slot.variable), name)
        if other == name or not np.array_equal(tensors[other], tensors[name]):
            kept[name] = slot
    return kept


def _conflicts(used: dict[str, Slot]) -> list[str]:
    names: dict[int, list[str]] = {}
    for name, slot in used.items():
        names.setdefault(id(slot.variable), []).append(name)
    return [" and ".join(group) for group in names.values() if len(group) > 1]


def _memory(tensor: np.ndarray) -> tuple[Any, ...]:
    """Equal for two names of one tensor, as tied weights are."""
    return tensor.ctypes.data, tensor.shape, tensor.strides


def _needless(
    unused: list[str], matched: dict[str, Slot], tensors: dict[str, np.ndarray]
) -> dict[str, str]:
    """The tensors with no place in the model that lose nothing by it, and why."""
    taken = {_memory(tensors[name]): name for name in matched}
    reasons = {}
    for name in unused:
        if name.rpartition(".")[2] == "num_batches_tracked":
            reasons[name] = "NNX keeps no such count"
        elif other := taken.get(_memory(tensors[name])):
            reasons[name] = f"tied to {other}, which is loaded"
    return reasons


def _is_needed(slot: Slot, left_out: set[str]) -> bool:
    """Other variables than these are often tables, which PyTorch need not have stored."""
    if isinstance(slot.variable.get_value(), jax.ShapeDtypeStruct):
        return True
    is_learned = isinstance(slot.variable, nnx.Param | nnx.BatchStat)
    return is_learned and _unwrapped(slot.name) not in left_out


def _shown(name: str, target: str | None) -> str:
    return name if target == _unwrapped(name) else f"{name} (renamed to {target})"


def _misfit(name: str, tensors: dict[str, np.ndarray], slot: Slot) -> str | None:
    tensor, dtype = tensors[name], slot.variable.dtype
    if tensor.shape != slot.torch_shape:
        return f"{name} is {list(tensor.shape)} and should be {list(slot.torch_shape)}"
    # A table of whole numbers may be held as floats; a parameter of them has been quantised.
    kinds = [jnp.floating, jnp.complexfloating]
    differs = any(jnp.issubdtype(tensor.dtype, k) != jnp.issubdtype(dtype, k) for k in kinds)
    if differs and (isinstance(slot.variable, nnx.Param) or tensor.dtype.kind not in "biu"):
        return f"{name} is {tensor.dtype} and should be {dtype}"
    return None


def _fill(variable: nnx.Variable, value: np.ndarray) -> None:
    old = variable.get_value()
    value = value.astype(old.dtype, order="C")  # A copy: PyTorch may go on training its own.
    if isinstance(old, jax.Array) and old.committed:
        variable.set_value(jax.make_array_from_callback(old.shape, old.sharding, value.__getitem__))
    else:
        variable.set_value(jnp.asarray(value))


def _notes(
    used: dict[str, Slot],
    tensors: dict[str, np.ndarray],
    needless: dict[str, str],
    unfilled: list[Slot],
) -> list[str]:
    """Whatever was not a plain copy."""
    notes = []
    for reason in dict.fromkeys(needless.values()):
        notes.append(f"{[n for n in needless if needless[n] == reason]} not used: {reason}.")
    if unfilled:
        notes.append(f"{[slot.name for slot in unfilled]} keep the model's own values.")
    rounded = []
    tied: dict[tuple[Any, ...], str] = {}
    for name, slot in used.items():
        tensor, dtype = tensors[name], slot.variable.dtype
        if jnp.issubdtype(dtype, jnp.floating) and not np.can_cast(tensor.dtype, dtype):
            rounded.append(name)
        if tensor.size and (other := tied.setdefault(_memory(tensor), name)) != name:
            notes.append(f"{other} and {name} are tied in PyTorch, but will train apart here.")
    if rounded:
        notes.append(f"{rounded} are rounded to the model's narrower dtype.")
    return notes
