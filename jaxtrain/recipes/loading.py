"""Gives a finished run's model back."""

import os
from pathlib import Path
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from jaxtrain.config.schema import Config
from jaxtrain.config.sources import read_stored
from jaxtrain.core.sharding import make_mesh, state_shardings
from jaxtrain.core.state import TrainState
from jaxtrain.models.transformer import Transformer
from jaxtrain.recipes.lm import model_shape
from jaxtrain.recipes.recipe import make_recipe
from jaxtrain.training import checkpoint_shelf
from jaxtrain.training.checkpoint import read_info, restore_weights


def load(
    run_dir: str | os.PathLike[str],
    checkpoint: int | str = "latest",
    *,
    model: Any = None,
    ema: bool = True,
) -> Any:
    """A run's model, in eval mode, on the first local device.

    Args:
        run_dir: a run folder. With `model`, also a checkpoint or the folder of `save_model`.
        checkpoint: `latest`, `best` or a step.
        model: a model of the right shape, for a run that was trained from Python: code is never
            stored. Without it, a run of the user's own recipe imports and calls that recipe.
        ema: takes the averaged weights if the run has any, as its evaluation did.
    """
    source = Path(run_dir).expanduser()
    folder = checkpoint_shelf.find(source, checkpoint)
    init_model = _model_maker(read_stored(source)) if model is None else lambda key: model
    return load_model(folder, init_model, ema=ema)


def load_model(folder: Path, init_model: Any, *, ema: bool = True) -> Any:
    """The model in a whole checkpoint, on the first local device."""
    state = load_state(folder, init_model, make_mesh(devices=jax.local_devices()[:1]))
    state = jax.tree.map(_uncommitted, state)
    return state.ema_model if ema else state.model


def _uncommitted(array: jax.Array) -> jax.Array:
    """Off the mesh, so that it can meet any other array."""
    return jax.numpy.asarray(jax.device_get(array))


def _model_maker(config: Config) -> Any:
    """The `init_model` of a stored config."""
    if config.recipe == "lm":  # Needs no data, which may be gone by now.
        return lambda key: Transformer(model_shape(config), key)
    return make_recipe(config).init_model


def load_state(folder: Path, init_model: Any, mesh: Mesh, seed: int = 0) -> TrainState:
    """A state with a checkpoint's weights and average, and no optimizer, laid out on `mesh`."""
    names = read_info(folder)["arrays"]
    has_ema = any(name.startswith("ema/") for name in names)
    frozen = {name.removeprefix("frozen/") for name in names if name.startswith("frozen/")}

    def create() -> TrainState:
        return TrainState.create(
            init_model(jax.random.key(0)),
            optax.identity(),
            seed=seed,
            ema_decay=0.0 if has_ema else None,
            trainable=lambda name: name not in frozen,
        )

    shapes = jax.eval_shape(create)
    placed = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        shapes,
        state_shardings(shapes, mesh),
    )
    scalars = {"step": read_info(folder)["step"], "lr_scale": 1.0, "skip_streak": 0}
    key = jax.random.key_data(jax.random.key(seed))
    return restore_weights(folder, placed).replace(key=key, **scalars)
