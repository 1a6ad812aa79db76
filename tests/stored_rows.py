"""The rows that a run trains and validates on, as plain data to pin."""

import contextlib
from unittest import mock

import numpy as np

import jaxtrain

STEPS = 8


def _row(batch, number, task):
    row = {name: np.asarray(values[number]) for name, values in batch.items()}
    if "posterior" in row:  # An encoder's last bits vary by machine, so these are compared loosely.
        return {"task": task, "sums": [float(x.sum()) for _, x in sorted(row.items())]}
    described = {
        "task": task,
        "inputs": " ".join(map(str, row["inputs"].ravel())),
        "scored": " ".join(map(str, np.where(row["mask"], row["targets"], "-").ravel())),
    }
    return described | ({"pixels": int(row["tiles"].sum())} if "tiles" in row else {})


def _rows(loader, batches):
    return [
        _row(batch, number, loader.task_names[task])
        for batch in batches
        for number, task in enumerate(batch["task_id"])
        if task >= 0
    ]


@contextlib.contextmanager
def recording_rows():
    """Gives a dict that gets the `trained` and `held_out` rows of the next trainer."""
    found, construct = {}, jaxtrain.Trainer.__init__

    def record(trainer, state, loss_fn, loader, val_loader, *more, **options):
        found["trained"] = _rows(loader, map(loader.batch, range(STEPS)))
        found["held_out"] = _rows(val_loader, val_loader.sweep())
        construct(trainer, state, loss_fn, loader, val_loader, *more, **options)

    with mock.patch.object(jaxtrain.Trainer, "__init__", record):
        yield found
