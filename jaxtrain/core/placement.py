"""Moves a host batch onto the devices."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtrain.core.loss import Batch, count_rows, task_ids
from jaxtrain.core.model_def import named_leaves
from jaxtrain.core.sharding import ROW_AXES, row_shards
from jaxtrain.errors import DataError

_WIDE_INTEGERS = "lLqQ"  # NumPy's codes for those of 64 bits.


def without_text(batch: Batch) -> Batch:
    """The batch less the fields that cannot go to a device: strings and other objects."""
    if isinstance(batch, tuple | list):  # Their items keep their places.
        return jax.tree.map(lambda x: None if _is_text(x) else x, batch)
    if not isinstance(batch, Mapping):
        return batch
    return {name: without_text(value) for name, value in batch.items() if not _is_text(value)}


def real_rows(batch: Batch) -> np.ndarray:
    """`[rows]`: which rows of a host batch are no padding."""
    tasks = task_ids(batch)
    return np.ones(count_rows(without_text(batch)), bool) if tasks is None else tasks >= 0


def _is_text(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_text, value))
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "OSU"
    return isinstance(value, str | bytes)


def check_integers(batch: Batch) -> None:
    """Raises a DataError for 64-bit values that a device's 32 bits would turn into others."""
    for leaf in jax.tree.leaves(batch):
        if not isinstance(leaf, np.ndarray | np.generic) or leaf.dtype.char not in _WIDE_INTEGERS:
            continue
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(leaf.dtype))
        if leaf.size and not limits.min <= int(leaf.min()) <= int(leaf.max()) <= limits.max:
            name = next(name for name, x in named_leaves(batch).items() if x is leaf)
            raise DataError(
                f"The batch's {name!r} has values from {leaf.min()} to {leaf.max()}, past the 32 "
                "bits that JAX keeps. Leave it out, make it floats, or set JAX_ENABLE_X64=1."
            )


def place_batch(batch: Batch, mesh: Mesh | None, *, maskable: bool) -> Batch:
    """This process's rows as part of a global batch, split over the mesh.

    Args:
        batch: `[local rows, ...]` arrays. Traced and bare ones stay as they are, as do those
            that span processes.
        mesh: None leaves the placing to `jit`.
        maskable: whether the loss has a value per row. If so, padding rows are added until the
            rows divide by the mesh. If not, padding rows are removed, and a
            batch that then does not divide runs whole on every device.
    """
    if not all(map(_is_local, jax.tree.leaves(batch))):
        return batch
    check_integers(batch)
    processes = 1 if mesh is None else len({device.process_index for device in mesh.devices.flat})
    shards = 1 if mesh is None else row_shards(mesh)
    if maskable and task_ids(batch) is not None:
        local_shards = max(shards // processes, 1)
        batch = _pad(batch, extra=-count_rows(batch) % local_shards)
    if mesh is not None and processes > 1:
        if maskable and shards % processes == 0:
            return jax.tree.map(
                lambda x: jax.make_array_from_process_local_data(_sharding(mesh, x, True), x), batch
            )
        # Only the whole batch shows whether some process holds padding; and under a tensor axis
        # that spans processes, they need each other's rows.
        batch = _rows(batch, lambda x: multihost_utils.process_allgather(x, tiled=True))
    if not maskable:
        batch = _unpad(batch)
    if mesh is None:
        return batch
    split = count_rows(batch) % shards == 0
    shardings = jax.tree.map(lambda x: _sharding(mesh, x, split), batch)
    if processes > 1:
        return jax.tree.map(_from_whole, batch, shardings)
    return jax.device_put(batch, shardings)


def bare_batch(batch: Batch, mesh: Mesh) -> Batch:
    """The bare shapes of the global batch that this process's rows would be part of."""
    processes = len({device.process_index for device in mesh.devices.flat})

    def bare(leaf: Any) -> jax.ShapeDtypeStruct:
        shape = jax.typeof(np.asarray(leaf))
        sizes = (len(leaf) * processes, *shape.shape[1:]) if shape.ndim else ()
        return jax.ShapeDtypeStruct(sizes, shape.dtype, sharding=_sharding(mesh, leaf, True))

    return jax.tree.map(bare, without_text(batch))


def array_form(batch: Batch) -> tuple | None:
    """The shapes and dtypes of a flat dict of NumPy arrays. None for any other batch."""
    if type(batch) is not dict:
        return None
    form = [(x.shape, x.dtype) for x in batch.values() if type(x) is np.ndarray]
    return (*batch, *form) if len(form) == len(batch) else None


def needs_no_placing(batch: Batch, mesh: Mesh) -> bool:
    """Whether `jit` can take any batch of this `is_plain` form, whatever its values."""
    return mesh.size == 1 and not any(x.dtype.char in _WIDE_INTEGERS for x in batch.values())


def is_plain(batch: Batch, mesh: Mesh) -> bool:
    """Whether a batch that has an `array_form` holds numbers that one process can split evenly."""
    if mesh.is_multi_process or not all(x.ndim and not _is_text(x) for x in batch.values()):
        return False
    lengths = {len(x) for x in batch.values()}
    return len(lengths) == 1 and lengths.pop() % row_shards(mesh) == 0


def place_plain_batch(batch: Batch, mesh: Mesh, *, maskable: bool) -> Batch:
    """A quicker `place_batch`, for a batch that `is_plain` and goes straight into `jit`."""
    if not maskable and "task_id" in batch and batch["task_id"].min() < 0:
        return place_batch(batch, mesh, maskable=False)
    check_integers(batch)
    if mesh.size == 1:
        return batch  # `jit` moves arrays to one device quickest itself.
    return {name: _from_whole(x, _layout(mesh, True)) for name, x in batch.items()}


def _is_local(leaf: Any) -> bool:
    if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
        return False
    return not isinstance(leaf, jax.Array) or leaf.is_fully_addressable


def _unpad(batch: Batch) -> Batch:
    if (tasks := task_ids(batch)) is None:
        return batch
    real = jax.device_get(tasks) >= 0
    # A batch of nothing but padding keeps its rows; it has no weight, so the step skips it.
    return batch if real.all() or not real.any() else _rows(batch, lambda x: x[real])


def _rows(batch: Batch, change: Any) -> Batch:
    return jax.tree.map(lambda x: change(x) if np.ndim(x) else x, batch)


def _pad(batch: Batch, extra: int) -> Batch:
    if not extra:
        return batch
    # Copies of a real row, because rows of zeros can give NaN gradients.
    batch = _rows(batch, lambda x: np.concatenate([x, np.repeat(x[:1], extra, axis=0)]))
    batch["task_id"][-extra:] = -1
    return batch


def _sharding(mesh: Mesh, leaf: Any, split: bool) -> NamedSharding:
    return _layout(mesh, split and np.ndim(leaf) > 0)


@functools.cache
def _layout(mesh: Mesh, by_rows: bool) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(ROW_AXES) if by_rows else PartitionSpec())


def _from_whole(leaf: Any, sharding: NamedSharding) -> jax.Array:
    array = np.asarray(leaf)
    return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])
