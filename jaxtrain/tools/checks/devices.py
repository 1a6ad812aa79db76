"""Whether every device of every process takes its own rows, and all get the right sum."""

import jax
import numpy as np

from jaxtrain.core.placement import place_batch
from jaxtrain.core.sharding import make_mesh, one_device
from jaxtrain.tools.checks.outcome import Outcome, relative_error, verdict
from jaxtrain.tools.checks.workload import Gradients, Sizes
from jaxtrain.training import processes

_LIMIT = 1e-4


def check_devices(sizes: Sizes) -> Outcome:
    """One batch on the default mesh, against its parts in turn on one device."""
    workload, mesh, count = sizes.small, make_mesh(), jax.device_count()
    batch, recipe = workload.text(workload.rows * count), workload.recipe(0)
    own_rows = _split(batch, jax.process_count())[jax.process_index()]
    shards = place_batch(own_rows, mesh, maskable=True)["inputs"].addressable_shards
    starts = processes.gather([shard.index[0].start or 0 for shard in shards])
    used = len({start for of_process in starts for start in of_process})

    together = Gradients(recipe, "float32", mesh)(own_rows)
    parts = list(map(Gradients(recipe, "float32", one_device()), _split(batch, count)))
    error = 0.0
    for name, gradient in together.items():
        expected = np.mean([part[name] for part in parts], axis=0)
        for copy in gradient.addressable_shards:
            error = max(error, relative_error(copy.data, expected[copy.index]))
    summary = (
        f"{used} of {count} take rows of their own; gradients are within {error:.1e} of one "
        f"device's (limit {_LIMIT:.0e})"
    )
    return verdict(used == count and error <= _LIMIT, summary, used=used, error=error)


def _split(batch: dict[str, np.ndarray], count: int) -> list[dict[str, np.ndarray]]:
    return [{name: np.split(x, count)[part] for name, x in batch.items()} for part in range(count)]
