"""Reads one checkpoint: a folder of Orbax arrays, a JSON file and their checksums."""

import json
import urllib.parse
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from jaxtrain.core.model_def import named_leaves, path_name
from jaxtrain.core.states import States, is_state, named_states, within
from jaxtrain.errors import CheckpointError, ConfigError, some_of
from jaxtrain.training.checkpoints import folders, format_1
from jaxtrain.training.checkpoints.layout import INFO, SUMS, check_format, existing
from jaxtrain.training.checkpoints.orbax_errors import cause_of, for_orbax

WEIGHTS = ("params", "frozen", "model_state", "ema")
"""The fields of a state that make a model."""


def array_keys(names: Iterable[str]) -> dict[str, str]:
    """Orbax's key for each array: its path, escaped as in a URL, since a name may be any text."""
    return {name: urllib.parse.quote(name) for name in names}


def find_damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, if anything. Raises CheckpointError for a later format."""
    try:
        is_old = (folder / format_1.SUMS).exists()
        if damage := (format_1 if is_old else folders).find_damage(folder):
            return damage
        check_format(folder / INFO)  # Only now, as one flipped bit can raise the number.
        for shared in _array_folders(folder)[1:]:
            if damage := find_damage(shared):
                return f"in {shared.name}, {damage}"
    except FileNotFoundError as error:
        if (name := Path(error.filename or "a file").name) == SUMS:
            check_format(folder / INFO)  # A later format may keep its sums elsewhere.
        return f"{name} is missing"
    except OSError as error:  # No right to read it, say. That is no reason to set it aside.
        raise CheckpointError(f"Reading {folder} failed: {error}") from error
    return None


def _array_folders(folder: Path) -> list[Path]:
    """Where a checkpoint's arrays are: its own folder, and that of its run's frozen weights."""
    shared = read_info(folder).get("frozen")
    return [folder, existing(folder.with_name(shared))] if shared else [folder]


def read_layout(folder: Path) -> dict[str, Any]:
    """The `[shape, dtype]` of each array of a whole checkpoint, by path."""
    return {
        name: x for part in _array_folders(folder) for name, x in read_info(part)["arrays"].items()
    }


def read_info(folder: Path) -> dict[str, Any]:
    """The JSON part of a checkpoint that is known to be whole."""
    return json.loads((folder / INFO).read_bytes())


def _named_arrays(states: States) -> dict[str, Any]:
    """By path. The field comes first, as in `params/g/w` for the state `g`."""
    return {
        within(name, path): array
        for name, state in named_states(states).items()
        for path, array in named_leaves(state).items()
    }


def describe_states(states: States) -> dict[str, Any]:
    """What a checkpoint's JSON says of a tree of states. Of a lone state it says nothing."""
    names = list(named_states(states))
    return {} if names == [""] else {"states": names}


def layout_within(layout: Mapping[str, Any], name: str) -> list[str]:
    """The paths of one state's arrays, as they would be if it were stored alone."""
    starts = {path: within(name, path.split("/")[0]) for path in layout}
    return [
        path.split("/")[0] + path.removeprefix(start)
        for path, start in starts.items()
        if f"{path}/".startswith(f"{start}/")
    ]


def select(state: States, fields: Sequence[str] | None) -> dict[str, Any]:
    """A state's arrays by path: all of them, or those under `fields`."""
    return {
        name: jax.random.key_data(x) if _is_key(x) else x
        for name, x in _named_arrays(state).items()
        if fields is None or name.split("/")[0] in fields
    }


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def restore(folder: Path, state: States) -> States:
    """A whole state from a checkpoint, laid out like `state`, whose values are not read."""
    layout = read_layout(folder)
    wanted = select(state, None)
    _check_fit(folder, layout, wanted)
    return _filled(state, _read(folder, wanted))


def restore_weights(folder: Path, state: States) -> States:
    """`state` with a checkpoint's weights, whichever of them were frozen there or are here.

    Of several stored states, it may hold just some.
    """
    layout, names = read_layout(folder), named_states(state)
    if names.keys() <= set(read_info(folder).get("states", ())):
        chosen = [within(name, path) for name in names for path in layout_within(layout, name)]
        layout = {path: layout[path] for path in chosen}
    stored = {n.partition("/")[2]: n for n in layout if n.split("/")[0] in WEIGHTS[:3]}
    own = {name.partition("/")[2]: x for name, x in select(state, WEIGHTS[:3]).items()}
    _check_fit(folder, {path: layout[name] for path, name in stored.items()}, own, dtypes=False)
    wanted = select(state, WEIGHTS)
    sources = {n: n if n in layout else stored[n.partition("/")[2]] for n in wanted}
    values = _read(folder, {sources[name]: like for name, like in wanted.items()})
    # An average that the checkpoint lacks starts as a copy of the weights.
    return _filled(
        state,
        {n: values[s] if s == n else jnp.copy(values[s]) for n, s in sources.items()},
    )


def _filled(state: States, values: Mapping[str, Any]) -> States:
    def fill(name: str, old: Any) -> Any:
        new = values.get(name, old)
        if _is_key(old) and new is not old:
            return jax.random.wrap_key_data(new, impl=jax.random.key_impl(old))
        return new

    def fill_state(path: Any, member: Any) -> Any:
        name = path_name(path)
        return jax.tree.map_with_path(lambda own, x: fill(within(name, path_name(own)), x), member)

    return jax.tree.map_with_path(fill_state, state, is_leaf=is_state)


def _check_fit(
    folder: Path, layout: Mapping[str, Any], wanted: Mapping[str, Any], dtypes: bool = True
) -> None:
    # Orbax would cast other dtypes silently.
    def form(shape: Sequence[int], dtype: str) -> str:
        return f"{dtype if dtypes else ''}{list(shape)}"

    stored = {name: form(*entry) for name, entry in layout.items()}
    own = {name: form(like.shape, like.dtype.name) for name, like in wanted.items()}
    problems = {
        "Not in the checkpoint": [name for name in own if name not in stored],
        "Only in the checkpoint": [name for name in stored if name not in own],
        "Different": [
            f"{name} (stored {stored[name]}, here {own[name]})"
            for name in own
            if stored.get(name, own[name]) != own[name]
        ],
    }
    if any(problems.values()):
        lines = [f"  {kind}: {some_of(names)}" for kind, names in problems.items() if names]
        raise ConfigError("\n".join([f"{folder} does not fit this model or optimizer.", *lines]))


def _read(folder: Path, wanted: Mapping[str, Any]) -> dict[str, Any]:
    values = {
        name: jax.device_put(np.zeros(like.shape, like.dtype), like.sharding)
        for name, like in wanted.items()
        if not like.size  # Orbax refuses these.
    }
    for part in _array_folders(folder):
        info = read_info(part)
        keys = (format_1.array_keys if info["format"] == 1 else array_keys)(info["arrays"])
        names = {key: name for name, key in keys.items() if name in wanted and name not in values}
        targets = {key: wanted[name] for key, name in names.items()}
        arguments = {
            key: ocp.ArrayRestoreArgs(sharding=x.sharding, global_shape=x.shape, dtype=x.dtype)
            for key, x in targets.items()
        }
        request = ocp.args.PyTreeRestore(targets, restore_args=arguments, partial_restore=True)
        try:  # The bare handler waits for no other process, so one that fails strands none.
            found = ocp.PyTreeCheckpointHandler().restore(for_orbax(part / "arrays"), args=request)
        except Exception as error:
            raise CheckpointError(f"Reading {part} failed: {cause_of(error)}") from error
        values |= {name: found[key] for key, name in names.items()}
    return jax.block_until_ready(values)
