"""How the processes of one run agree. With one process, nothing here touches a device."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxtrain import errors
from jaxtrain.training.checkpoints import plain_data

T = TypeVar("T")


def gather(value: Any) -> list[Any]:
    """Every process's `value`, in order. It may be anything that `plain_data` can encode."""
    if jax.process_count() == 1:
        return [value]
    data = json.dumps(plain_data.encode(value)).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    # Each new length compiles a program, so lengths are rounded up; JSON ignores the spaces.
    padded = np.frombuffer(data.ljust(1 << longest.bit_length()), np.uint8)
    rows = multihost_utils.process_allgather(padded)
    return [plain_data.decode(json.loads(row.tobytes())) for row in rows]


def on_each_process(function: Callable[[], T]) -> T:
    """Gives this process's result of `function`. If one raises a JaxtrainError, all raise it.

    All must call it together. A run of several processes can be saved after such an error, which
    it cannot after an error in one alone.

    Example:
        >>> on_each_process(lambda: 7)
        7
    """
    if jax.process_count() == 1:
        return function()
    result, failure = None, None
    try:
        result = function()
    except errors.JaxtrainError as error:
        failure = type(error).__name__, str(error)
    if first := next(filter(None, gather(failure)), None):
        shared = getattr(errors, first[0], errors.JaxtrainError)(first[1])
        shared.is_on_all_processes = True
        raise shared
    return result  # type: ignore[return-value]


def on_main(function: Callable[[], T]) -> T:
    """Runs `function` on process 0. All wait for it, and get its result or its JaxtrainError."""
    result = on_each_process(lambda: function() if jax.process_index() == 0 else None)
    return gather(result)[0]


def start_vote(values: Sequence[int]) -> Callable[[], list[int]]:
    """Starts finding each value's maximum over the processes; the result waits for it.

    The vote queues behind the work that the devices have already. Started before a step and read
    after that step's launch, it therefore never leaves them idle.
    """
    if jax.process_count() == 1:
        return lambda: list(values)
    sharding, largest = _maximum_over_devices()
    local = np.tile(np.array(values, np.int32), (jax.local_device_count(), 1))
    result = largest(jax.make_array_from_process_local_data(sharding, local))
    return lambda: np.asarray(result).tolist()


@functools.cache
def _maximum_over_devices() -> tuple[NamedSharding, Callable[[jax.Array], jax.Array]]:
    mesh = Mesh(np.array(jax.devices()), ("all",))
    largest = jax.jit(lambda x: x.max(0), out_shardings=NamedSharding(mesh, PartitionSpec()))
    return NamedSharding(mesh, PartitionSpec("all")), largest
