"""The size of a config's model, and the memory it needs on each device of any mesh."""

from collections.abc import Iterator
from typing import Any

import jax

from jaxtrain.config.schema import Config
from jaxtrain.core.memory import activation_bytes, state_memory
from jaxtrain.core.placement import without_text
from jaxtrain.core.sharding import AXES, check_batch_size, mesh_shape, row_shards, use_mesh
from jaxtrain.core.target import shapes_of
from jaxtrain.recipes import assembly
from jaxtrain.recipes.recipe import Recipe
from jaxtrain.training.batch_fn import with_key


def memory_report(
    config: Config, recipe: Recipe, devices: int | None, *, activations: bool = True
) -> dict[str, Any]:
    """Works from shapes alone, so neither the devices nor the memory need exist.

    Args:
        devices: how many the mesh has. By default as many as its sizes ask for, and with a size
            of -1 the visible ones if it fits them.
        activations: whether to add an estimate of them, and the total.
    """
    sizes = [getattr(config.mesh, axis) for axis in AXES]
    fixed = config.mesh.fewest_devices
    fits_here = -1 in sizes and jax.device_count() % fixed == 0
    devices = devices or (jax.device_count() if fits_here else fixed)
    mesh = jax.sharding.AbstractMesh(mesh_shape(sizes[0], sizes[1], sizes[2], devices), AXES)
    accumulation, batch_size = config.train.accumulation or 1, config.data.batch_size
    check_batch_size(batch_size, accumulation, mesh)

    with use_mesh(mesh):
        state = shapes_of(
            lambda: assembly.initial_state(assembly.with_schedule_lengths(config, 1), recipe)
        )
    dtype = assembly.compute_dtype(config)
    plan = state_memory(state, mesh, dtype)
    if activations:
        batch = next(assembly.train_loader(config, recipe).sweep())
        if recipe.batch_shapes_fn:
            batch = with_key(recipe.batch_shapes_fn)(state, batch, lambda: jax.random.key(0))
        batch = without_text(batch)
        # Left to itself, a run goes down to one row at a time if it must.
        rows = batch_size // accumulation // row_shards(mesh) if config.train.accumulation else 1
        plan["activations"] = rows * activation_bytes(state, recipe.loss_fn, batch, dtype)
        plan["total"] = sum(plan.values())
    return {"parameters": state.sizes(), "mesh": dict(mesh.shape), "bytes_per_device": plan}


def describe_memory(report: dict[str, Any]) -> Iterator[str]:
    """`memory_report` as lines."""
    yield "Model: {trained:,} trained and {frozen:,} frozen parameters".format(
        **report["parameters"]
    )
    mesh = " x ".join(f"{axis} {size}" for axis, size in report["mesh"].items())
    caveat = " (activations are an estimate, for one row unless train.accumulation is set)"
    has_activations = "activations" in report["bytes_per_device"]
    yield f"Memory on each device of the mesh {mesh}{caveat if has_activations else ''}:"
    for part, size in report["bytes_per_device"].items():
        if size:
            yield f"  {part:<13}{size / 2**20:>12,.1f} MiB"
