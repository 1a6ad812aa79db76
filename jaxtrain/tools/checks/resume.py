"""A save and a resume through the real trainer and checkpoints, against the unbroken run."""

import contextlib
import dataclasses
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

from jaxtrain.config.sources import resolve
from jaxtrain.core import kernel_choices
from jaxtrain.core.model_def import named_leaves
from jaxtrain.core.sharding import make_mesh
from jaxtrain.recipes.assembly import make_trainer
from jaxtrain.tools.checks.environment import without_paths
from jaxtrain.tools.checks.outcome import Outcome, verdict
from jaxtrain.tools.checks.workload import Sizes, Workload
from jaxtrain.training import processes
from jaxtrain.training.callbacks.functions import on
from jaxtrain.training.trainer import Trainer

_SAVED_AT, _STEPS = 3, 6


def check_resume(sizes: Sizes) -> Outcome:
    """With dropout, a schedule and an average of the weights, across the end of an epoch."""
    with _shared_folder() as folder:
        if folder is None:
            advice = "Run the check in a folder that all of them see, or set TMPDIR to one."
            return Outcome("skipped", f"the processes have no folder in common. {advice}")
        unbroken, _ = _trainer(sizes.small, folder / "unbroken")
        unbroken.fit(steps=_SAVED_AT)
        processes.on_main(lambda: bool(shutil.copytree(folder / "unbroken", folder / "resumed")))
        expected = named_leaves(jax.device_get(unbroken.fit(steps=_STEPS)))  # From memory.
        resumed, steps = _trainer(sizes.small, folder / "resumed")
        found = named_leaves(jax.device_get(resumed.fit(steps=_STEPS)))

    if steps != list(range(_SAVED_AT + 1, _STEPS + 1)):
        return Outcome("failed", f"saved at step {_SAVED_AT}, but then took the steps {steps}")
    different = [name for name in expected if not np.array_equal(found[name], expected[name])]
    result = f"all {len(expected)} arrays are the unbroken run's, bit for bit"
    if different:
        result = f"{len(different)} of {len(expected)} arrays differ, such as {different[0]}"
    summary = f"saved at step {_SAVED_AT}, resumed to {_STEPS}: {result}"
    flags = without_paths(os.environ.get("XLA_FLAGS", ""))
    return verdict(not different, summary, different=len(different), xla_flags=flags)


def _trainer(workload: Workload, run_dir: Path) -> tuple[Trainer, list[int]]:
    """A trainer as `jaxtrain train` makes it, and a list to which it adds the steps it takes."""
    mesh, steps = make_mesh(), []
    rows = workload.rows * mesh.size
    quiet = {"tensorboard": False, "progress_bar": False}
    train = {"steps": _STEPS, "deterministic": True, "ema_decay": 0.9, **quiet}
    config = resolve({"run_dir": str(run_dir), "data": {"batch_size": rows}, "train": train})
    note_step = on("on_train_batch_end")(lambda trainer, _: steps.append(trainer.step))
    recipe = workload.recipe(rows * (_SAVED_AT + 1), dropout=0.1)
    recipe = dataclasses.replace(recipe, callbacks=[note_step])
    kernel_choices.begin_run(deterministic=config.train.deterministic)
    return make_trainer(config, recipe, mesh, accumulation=1), steps


@contextlib.contextmanager
def _shared_folder() -> Iterator[Path | None]:
    """A new folder that all processes see: among the temporary files, or in the current one."""
    for parent in (None, "."):
        folder = processes.on_main(lambda parent=parent: _new_folder(parent))  # type: ignore[misc]
        if folder is None:
            continue
        try:
            if all(processes.gather(Path(folder).exists())):
                yield Path(folder)
                return
        finally:
            if jax.process_index() == 0:
                shutil.rmtree(folder, ignore_errors=True)
    yield None


def _new_folder(parent: str | None) -> str | None:
    try:
        return str(Path(tempfile.mkdtemp(prefix="jaxtrain-check-", dir=parent)).absolute())
    except OSError:
        if jax.process_count() == 1:
            raise
        return None
