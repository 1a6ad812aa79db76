"""Where each array lives: the device mesh, and the layout of a state on it."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxtrain.core.model_def import path_name
from jaxtrain.core.state import TrainState
from jaxtrain.core.states import States, map_states
from jaxtrain.core.target import shapes_of
from jaxtrain.errors import ConfigError

AXES = ("data", "fsdp", "tensor")
ROW_AXES = ("data", "fsdp")


def mesh_shape(data: int, fsdp: int, tensor: int, devices: int) -> tuple[int, ...]:
    """The three sizes, with a -1 replaced by whatever uses up `devices`."""
    sizes = (data, fsdp, tensor)
    fixed = math.prod(size for size in sizes if size != -1)
    if sizes.count(-1) > 1 or any(size < 1 and size != -1 for size in sizes):
        raise ConfigError(f"The mesh sizes {sizes} must be positive; one of them may be -1.")
    if fixed > devices or (-1 in sizes and devices % fixed):
        fitting = ", ".join(str(n) for n in range(1, devices + 1) if devices % n == 0)
        raise ConfigError(
            f"mesh (data={data}, fsdp={fsdp}, tensor={tensor}) does not fit {devices} device(s): "
            f"its sizes multiply to {fixed}. Products that fit: {fitting}."
        )
    return tuple(devices // fixed if size == -1 else size for size in sizes)


def make_mesh(
    data: int = -1, fsdp: int = 1, tensor: int = 1, *, devices: Sequence[Any] | None = None
) -> Mesh:
    """A mesh over `devices` (default: all), or over the first of them if it needs fewer.

    Rows are split over `data` and `fsdp`; the state over `fsdp`; and each parameter that has
    `tensor_axis` metadata over `tensor`, along that axis. One size may be -1, for the rest.
    """
    devices = list(jax.devices() if devices is None else devices)
    shape = mesh_shape(data, fsdp, tensor, len(devices))
    # The default, explicit axes, breaks embedding gathers.
    types = (AxisType.Auto,) * 3
    if len({device.process_index for device in devices}) == 1:
        try:
            return jax.make_mesh(shape, AXES, types, devices=devices[: math.prod(shape)])
        except (AssertionError, NotImplementedError) as error:  # A TPU's chips must fill a box.
            raise ConfigError(
                f"mesh (data={data}, fsdp={fsdp}, tensor={tensor}) cannot be laid out on the first "
                f"{math.prod(shape)} of these {devices[0].device_kind} chips. Use powers of 2."
            ) from error
    if math.prod(shape) != len(devices):
        raise ConfigError(
            f"mesh (data={data}, fsdp={fsdp}, tensor={tensor}) leaves some of the processes' "
            f"{len(devices)} devices out. Set mesh.data to -1."
        )
    # In order of process, so that the rows that a process reads are those its devices hold.
    devices.sort(key=lambda device: (device.process_index, device.id))
    return Mesh(np.array(devices).reshape(shape), AXES, axis_types=types)


def one_device() -> Mesh:
    """A mesh of this process's first device."""
    return make_mesh(devices=jax.local_devices()[:1])


def use_mesh(mesh: Any) -> contextlib.AbstractContextManager[Any]:
    """Lets the model that is being traced see the mesh, which may be abstract or None."""
    if mesh is None:
        return contextlib.nullcontext()
    return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


def current_mesh() -> Any:
    """The abstract mesh of the step that is being traced, or None."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if mesh.axis_names == AXES and not mesh.manual_axes else None


def keep_rows_split(x: jax.Array) -> jax.Array:
    """Annotates `[rows, ...]` activations, so that the compiler gathers weights and not rows."""
    mesh = current_mesh()
    if mesh is None or mesh.size == mesh.shape["data"] or len(x) % row_shards(mesh):
        return x
    return jax.lax.with_sharding_constraint(x, PartitionSpec(ROW_AXES))


def mesh_of(state: TrainState) -> Mesh | None:
    """The mesh from `make_mesh` that a state has been placed on, if any."""
    mesh = getattr(getattr(jax.tree.leaves(state.params)[0], "sharding", None), "mesh", None)
    return mesh if isinstance(mesh, Mesh) and mesh.axis_names == AXES else None


def row_shards(mesh: Any) -> int:
    """Into how many parts a mesh splits the rows of a batch."""
    return math.prod(mesh.shape[axis] for axis in ROW_AXES)


def check_batch_size(batch_size: int, accumulation: int, mesh: Any) -> None:
    """Raises a ConfigError, with sizes that would do, unless the rows split evenly."""
    parts = accumulation * row_shards(mesh)
    if batch_size % parts:
        below = batch_size - batch_size % parts
        sizes = " or ".join(str(size) for size in (below, below + parts) if size)
        raise ConfigError(
            f"batch_size {batch_size} does not divide into {accumulation} microbatch(es) "
            f"(accumulation) on {row_shards(mesh)} device(s) (mesh data x fsdp). "
            f"Use a multiple of {parts}, such as {sizes}."
        )


def state_shardings(states: States, mesh: Any) -> States:
    """A `NamedSharding` for each leaf. Only shapes are read, and the mesh may be abstract."""
    return map_states(lambda state: _shardings(state, mesh), states)


def _shardings(state: TrainState, mesh: Any) -> TrainState:
    tensor_axes = dict(state.model_def.tensor_axes)

    def sharding(path: Any, leaf: Any) -> NamedSharding:
        spec: list[str | None] = [None] * leaf.ndim
        # Moments and averages sit at paths that end in their parameter's path.
        suffixes = (path_name(path[start:]) for start in range(len(path)))
        axis = next((tensor_axes[name] for name in suffixes if name in tensor_axes), None)
        tensor, fsdp = mesh.shape["tensor"], mesh.shape["fsdp"]
        if axis is not None and axis < leaf.ndim and tensor > 1 and leaf.shape[axis] % tensor == 0:
            spec[axis] = "tensor"
        free = [i for i, size in enumerate(leaf.shape) if spec[i] is None and size % fsdp == 0]
        if fsdp > 1 and free and path_name(path) != "key":
            spec[max(free, key=lambda i: leaf.shape[i])] = "fsdp"
        return NamedSharding(mesh, PartitionSpec(*spec) if any(spec) else PartitionSpec())

    return jax.tree.map_with_path(sharding, state)


def shard_state(state: TrainState, mesh: Mesh) -> TrainState:
    """The state laid out on `mesh`. Arrays that are in place already are not copied."""
    return jax.device_put(state, state_shardings(state, mesh))


def bare_state(create: Callable[[], TrainState], mesh: Mesh) -> TrainState:
    """What `create` would give, as bare shapes, each with its place on `mesh`."""
    shapes = shapes_of(create)
    return jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        shapes,
        state_shardings(shapes, mesh),
    )
