"""One checkpoint: a folder of Orbax arrays, a JSON file and their checksums.

It is written under another name and renamed when whole, so it either exists or does not.
"""

import concurrent.futures
import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from jaxtrain.core.model_def import named_leaves, path_name
from jaxtrain.core.state import TrainState
from jaxtrain.errors import CheckpointError, ConfigError, NonFiniteError
from jaxtrain.training import processes
from jaxtrain.training.checkpoints import checksums
from jaxtrain.training.checkpoints.layout import check_format, stamp
from jaxtrain.training.run_folder import sync

INFO = "checkpoint.json"
WEIGHTS = ("params", "frozen", "model_state", "ema")
"""The fields of a state that make a model."""


class Writer:
    """Writes one checkpoint at a time, in the background. All processes call it alike."""

    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "checkpoint")
        self._orbax: Any = None
        self._running: concurrent.futures.Future[None] | None = None

    def save(
        self,
        folder: Path,
        arrays: Mapping[str, jax.Array],
        info: Mapping[str, Any],
        then: Callable[[], None] = lambda: None,
    ) -> None:
        """Returns once `arrays` may be donated. Process 0 calls `then` when all is on the disk.

        Raises:
            NonFiniteError: if an array holds NaN, or a weight is infinite.
            CheckpointError: if this save or the one before it failed.
        """
        self.wait()
        if bad := [name for name, ok in jax.device_get(_finite(dict(arrays))).items() if not ok]:
            raise NonFiniteError(
                f"At step {info['step']}, {_some(bad)} became non-finite, so nothing was saved. "
                "Lower the learning rate, and run again to go on from the last checkpoint."
            )
        layout = {name: [array.shape, array.dtype.name] for name, array in arrays.items()}
        text = json.dumps({**stamp(), **info, "arrays": layout})
        # Orbax fails on a relative path, but only later, in the background.
        folder = folder.absolute()
        partial = folder.with_name(f"{folder.name}.partial")
        self._orbax = self._orbax or _checkpointer()
        try:
            processes.on_main(lambda: _start(partial))
            self._orbax.save(
                partial / "arrays", args=ocp.args.PyTreeSave(_numbered(layout, arrays))
            )
        except Exception as error:
            self._orbax = None
            raise _failure(folder, error) from error
        self._running = self._thread.submit(self._finish, partial, folder, text, then)

    def _finish(self, partial: Path, folder: Path, text: str, then: Callable[[], None]) -> None:
        try:
            self._orbax.wait_until_finished()
            if jax.process_index() == 0:
                (partial / INFO).write_text(text, encoding="utf-8")
                checksums.seal(partial)
                _move_into_place(partial, folder)
                then()
        except Exception as error:
            self._orbax = None
            shutil.rmtree(partial, ignore_errors=True)
            raise _failure(folder, error) from error

    def check(self) -> None:
        """Raises the error of a save that has failed, without waiting for one that runs."""
        if self._running and self._running.done():
            self.wait()

    def wait(self) -> None:
        """Waits for the save in progress, and raises its error if it fails."""
        if running := self._running:
            concurrent.futures.wait([running])  # Ctrl-C here must not make us forget the save.
            self._running = None
            running.result()


def _checkpointer() -> Any:
    # Sharing a replicated array's write among devices compiles a slice for each shape and device.
    arrays = ocp.type_handlers.ArrayHandler(use_replica_parallel=jax.process_count() > 1)
    registry = ocp.type_handlers.create_type_handler_registry(
        (jax.Array, arrays), (np.ndarray, ocp.type_handlers.NumpyHandler())
    )
    return ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(type_handler_registry=registry))


@jax.jit
def _finite(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    # Optimizers and masks may hold an infinity by design, as in a "best loss so far".
    return {
        name: jnp.isfinite(x).all() if name.startswith(("params", "ema")) else ~jnp.isnan(x).any()
        for name, x in arrays.items()
    }


def _numbered(layout: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    """Keys by place in `layout`, since users' names may hold anything. Orbax refuses size 0."""
    return {
        f"a{number}": values[name]
        for number, (name, (shape, _)) in enumerate(layout.items())
        if name in values and 0 not in shape
    }


def _start(partial: Path) -> None:
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)


def _move_into_place(partial: Path, folder: Path) -> None:
    replaced = folder.with_name(f"{folder.name}.replaced")
    if folder.exists():
        shutil.rmtree(replaced, ignore_errors=True)
        folder.rename(replaced)
    partial.rename(folder)
    sync(folder.parent)
    shutil.rmtree(replaced, ignore_errors=True)


def _failure(folder: Path, error: Exception) -> CheckpointError:
    return CheckpointError(
        f"Saving {folder} failed; earlier checkpoints are untouched. The cause: {str(error)[:400]}"
    )


def _some(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if names[most:] else "")


def check_replaceable(folder: Path) -> None:
    """Refuses to save over anything but an empty folder, or a checkpoint and nothing else."""
    names = {path.name for path in folder.glob("*")}
    if folder.is_file() or (names and names != {INFO, checksums.SUMS, "arrays"}):
        raise ConfigError(
            f"{folder} holds files that are no part of a checkpoint, and saving would delete "
            "them. Choose a new folder."
        )


def find_damage(folder: Path) -> str | None:
    """What is wrong with a checkpoint, if anything. Raises CheckpointError for a later format."""
    check_format(folder / INFO)
    if damage := checksums.find_damage(folder):
        return damage
    for shared in _array_folders(folder)[1:]:
        if damage := checksums.find_damage(shared):
            return f"in {shared.name}, {damage}"
    return None


def _array_folders(folder: Path) -> list[Path]:
    """Where a checkpoint's arrays are: its own folder, and that of its run's frozen weights."""
    shared = read_info(folder).get("frozen")
    return [folder, folder.with_name(shared)] if shared else [folder]


def read_layout(folder: Path) -> dict[str, Any]:
    """The `[shape, dtype]` of each array of a whole checkpoint, by path."""
    return {
        name: x for part in _array_folders(folder) for name, x in read_info(part)["arrays"].items()
    }


def read_info(folder: Path) -> dict[str, Any]:
    """The JSON part of a checkpoint that is known to be whole."""
    return json.loads((folder / INFO).read_bytes())


def select(state: TrainState, fields: Sequence[str] | None) -> dict[str, Any]:
    """A state's arrays by path: all of them, or those under `fields`."""
    return {
        name: jax.random.key_data(x) if _is_key(x) else x
        for name, x in named_leaves(state).items()
        if fields is None or name.split("/")[0] in fields
    }


def _is_key(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jax.dtypes.prng_key)


def restore(folder: Path, state: TrainState) -> TrainState:
    """A whole state from a checkpoint, laid out like `state`, whose values are not read."""
    layout = read_layout(folder)
    wanted = select(state, None)
    _check_fit(folder, layout, wanted)
    return _filled(state, _read(folder, wanted))


def restore_weights(folder: Path, state: TrainState) -> TrainState:
    """`state` with a checkpoint's weights, whichever of them were frozen there or are here."""
    layout = read_layout(folder)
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


def _filled(state: TrainState, values: Mapping[str, Any]) -> TrainState:
    def fill(path: Any, old: Any) -> Any:
        new = values.get(path_name(path), old)
        if _is_key(old) and new is not old:
            return jax.random.wrap_key_data(new, impl=jax.random.key_impl(old))
        return new

    return jax.tree.map_with_path(fill, state)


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
        lines = [f"  {kind}: {_some(names)}" for kind, names in problems.items() if names]
        raise ConfigError("\n".join([f"{folder} does not fit this model or optimizer.", *lines]))


def _read(folder: Path, wanted: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for part in _array_folders(folder):
        layout = read_info(part)["arrays"]
        values |= _read_from(part, layout, {n: x for n, x in wanted.items() if n in layout})
    return values


def _read_from(
    folder: Path, layout: Mapping[str, Any], wanted: Mapping[str, Any]
) -> dict[str, Any]:
    targets = _numbered(layout, wanted)
    arguments = {
        key: ocp.ArrayRestoreArgs(sharding=x.sharding, global_shape=x.shape, dtype=x.dtype)
        for key, x in targets.items()
    }
    request = ocp.args.PyTreeRestore(targets, restore_args=arguments, partial_restore=True)
    found = ocp.PyTreeCheckpointer().restore(folder.absolute() / "arrays", args=request)
    values = {name: found[key] for key, name in _numbered(layout, {n: n for n in wanted}).items()}
    for name in wanted.keys() - values.keys():
        like = wanted[name]
        values[name] = jax.device_put(np.zeros(like.shape, like.dtype), like.sharding)
    return values
