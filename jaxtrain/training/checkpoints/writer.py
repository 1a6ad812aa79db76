"""Writes checkpoints with Orbax's `CheckpointManager`, which commits them and deletes old ones."""

import concurrent.futures
import contextlib
import dataclasses
import json
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from jaxtrain.errors import CheckpointError, NonFiniteError, some_of
from jaxtrain.storage.paths import is_remote
from jaxtrain.training import processes
from jaxtrain.training.checkpoints import folders, layout
from jaxtrain.training.checkpoints.checkpoint import array_keys
from jaxtrain.training.checkpoints.orbax_errors import cause_of, for_orbax
from jaxtrain.training.run_folder import sync

DELETED = "deleted"
_LONGEST_SAVE = 7 * 24 * 3600


@dataclasses.dataclass(frozen=True)
class Retention:
    """Which checkpoints stay: the newest `keep_last` (one at least), and those of `steps`."""

    keep_last: int
    steps: Collection[int]


class Writer:
    """Writes one checkpoint at a time, in the background. All processes call it alike."""

    def __init__(self) -> None:
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "checkpoint")
        self._running: concurrent.futures.Future[None] | None = None

    def save(
        self,
        folder: Path,
        arrays: Mapping[str, jax.Array],
        info: Mapping[str, Any],
        retention: Retention | None = None,
        then: Callable[[], None] = lambda: None,
    ) -> None:
        """Returns once `arrays` may be donated. Process 0 calls `then` when all is stored.

        Raises:
            NonFiniteError: if an array holds NaN, or a weight is infinite.
            CheckpointError: if this save or the one before it failed.
        """
        self.wait()
        if bad := [name for name, ok in jax.device_get(_finite(dict(arrays))).items() if not ok]:
            raise NonFiniteError(
                f"At step {info['step']}, {some_of(bad)} became non-finite, so nothing was saved. "
                "Lower the learning rate, and run again to go on from the last checkpoint."
            )
        shapes = {name: [array.shape, array.dtype.name] for name, array in arrays.items()}
        text = json.dumps({**layout.stamp(), **info, "arrays": shapes})
        tree = {key: arrays[name] for name, key in array_keys(arrays).items() if arrays[name].size}

        def make_room() -> list[int]:
            folders.tidy(folder)
            if layout.is_committed(folder):  # Orbax would delete it before writing.
                folders.move(folder, layout.beside(folder, "replaced"))
            return layout.saved_steps(folder.parent.parent) if retention else []

        def seal() -> None:
            unfinished = folder if is_remote(folder) else layout.beside(folder, folders.UNFINISHED)
            (unfinished / layout.INFO).write_text(text, encoding="utf-8")
            folders.seal(unfinished)

        def finish() -> None:
            with _reporting(folder):
                manager.close()
                if jax.process_index() == 0:
                    if not is_remote(folder):
                        sync(folder.parent)
                    folders.tidy(folder)
                    then()

        with _reporting(folder):
            others = [step for step in processes.on_main(make_room) if step != info["step"]]
            manager = _manager(folder, _Steps(others, {info["step"]: folder.name}), retention, seal)
            items = ocp.args.Composite(arrays=ocp.args.PyTreeSave(tree))
            manager.save(info["step"], args=items, force=True)  # Or it may skip it in silence.
        self._running = self._thread.submit(finish)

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


@dataclasses.dataclass
class _Steps:
    """Tells Orbax the steps to choose among, of either format, and the new one's folder."""

    older: list[int]
    names: dict[int, str]

    def build_name(self, step: int) -> str:
        return self.names.get(step, str(step))

    def find_step(self, base_path: Any, step: int) -> Any:
        return ocp.step.Metadata(step, layout.existing(base_path / self.build_name(step)))

    def find_all(self, base_path: Any) -> Iterator[Any]:
        return (ocp.step.Metadata(step, base_path / str(step)) for step in self.older)


class _Manager(ocp.CheckpointManager):
    def reached_preemption(self, step: int) -> bool:
        return False  # Signals are the loop's to handle, not Orbax's.


def _manager(folder: Path, steps: Any, keep: Retention | None, seal: Callable[[], None]) -> Any:
    """A manager for one save, so that none remembers a step that has failed or was set aside."""
    rules, keep = ocp.checkpoint_managers.preservation_policy, keep or Retention(1, ())
    kept = [rules.LatestN(max(keep.keep_last, 1)), rules.CustomSteps(list(keep.steps))]
    options = ocp.CheckpointManagerOptions(
        step_name_format=steps,
        preservation_policy=rules.AnyPreservationPolicy(kept),
        todelete_subdir=DELETED,  # So that a kill leaves no half of one under its real name.
        lightweight_initialize=True,  # Or it reads every step's metadata, which may be damaged.
        async_options=ocp.AsyncOptions(
            timeout_secs=_LONGEST_SAVE,
            barrier_sync_fn=_barrier,
            post_finalization_callback=seal,  # Runs on process 0, just before the commit.
            create_directories_asynchronously=False,  # Its failure would hang for 20 minutes.
        ),
    )
    # Sharing a replicated array's write among devices compiles a slice for each shape and device.
    arrays = ocp.type_handlers.ArrayHandler(use_replica_parallel=jax.process_count() > 1)
    registry = ocp.type_handlers.create_type_handler_registry(
        (jax.Array, arrays), (np.ndarray, ocp.type_handlers.NumpyHandler())
    )
    handlers = {"arrays": ocp.PyTreeCheckpointHandler(type_handler_registry=registry)}
    return _Manager(for_orbax(folder.parent), options=options, item_handlers=handlers)


def _barrier(*, key: str, timeout_ms: int) -> None:
    # Skips one of Orbax's barriers, at which the processes deadlock if one's write has failed.
    if "MultiHostValueHolder" not in key:
        ocp.multihost.get_barrier_sync_fn()(key=key, timeout_ms=timeout_ms)


@contextlib.contextmanager
def _reporting(folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax and TensorStore raise many kinds.
        if jax.process_index() == 0 and not is_remote(folder):
            with contextlib.suppress(OSError):
                folders.tidy(folder)
        raise CheckpointError(
            f"Saving {folder} failed; earlier checkpoints are untouched. {cause_of(error)}"
        ) from error


@jax.jit
def _finite(arrays: dict[str, jax.Array]) -> dict[str, jax.Array]:
    # Optimizers and masks may hold an infinity by design, as in a "best loss so far".
    return {
        name: jnp.isfinite(x).all() if name.startswith(("params", "ema")) else ~jnp.isnan(x).any()
        for name, x in arrays.items()
    }
