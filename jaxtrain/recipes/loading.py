"""Gives a model back: from a run, from a model's folder, or from the Hugging Face hub."""

import functools
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from jaxtrain.config.schema import Config
from jaxtrain.config.sources import read_stored
from jaxtrain.core.sharding import make_mesh, state_shardings
from jaxtrain.core.state import TrainState
from jaxtrain.errors import ConfigError
from jaxtrain.models.pretrained import hub_weights
from jaxtrain.models.weights import Weights, fill_state, weights_of
from jaxtrain.recipes import diffusion_model, lm, pretrained
from jaxtrain.recipes.recipe import make_recipe
from jaxtrain.training.checkpoints import store
from jaxtrain.training.checkpoints.checkpoint import INFO, read_info, read_layout, restore_weights
from jaxtrain.training.run_folder import is_run
from jaxtrain.training.trainer import Trainer

InitModel = Callable[[jax.Array], Any]


def load(
    run_dir: str | os.PathLike[str],
    checkpoint: int | str = "latest",
    *,
    model: Any = None,
    ema: bool = True,
) -> Any:
    """A run's model, in eval mode, on the first local device.

    Args:
        run_dir: a run folder, a model's folder or a hub name. With `model`, a run folder, a
            checkpoint or the folder of `save_model`.
        checkpoint: `latest`, `best` or a step.
        model: a model of the right shape, for a run that was trained from Python: code is never
            stored. Without it, a run of the user's own recipe imports and calls that recipe.
        ema: takes the averaged weights if the run has any, as its evaluation did.
    """
    mesh = make_mesh(devices=jax.local_devices()[:1])
    if model is None:
        config = pretrained.source_config(os.fspath(run_dir))
        folder = find_weights(config.run_dir, checkpoint)
        state = open_state(config, folder, _model_maker(config), mesh)
    else:
        folder = store.find(Path(run_dir).expanduser(), checkpoint)
        state = _restored(folder, lambda key: _with_arrays(model), mesh)
    # Off the mesh, so that the arrays can meet any others.
    state = jax.tree.map(lambda array: jax.numpy.asarray(jax.device_get(array)), state)
    return state.ema_model if ema else state.model


def _with_arrays(model: Any) -> Any:
    """The model with zeros for the bare shapes that `eval_shape` leaves."""

    def filled(leaf: Any) -> Any:
        is_bare = isinstance(leaf, jax.ShapeDtypeStruct)
        return jax.numpy.zeros(leaf.shape, leaf.dtype) if is_bare else leaf

    is_abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(model))
    return jax.tree.map(filled, model) if is_abstract else model


def find_weights(source: str, checkpoint: int | str) -> Path:
    """A run's whole checkpoint, or a model's folder itself."""
    if is_run(Path(source)):
        return store.find(Path(source), checkpoint)
    if checkpoint != "latest":
        raise ConfigError(f"{source} is no run, so it has no checkpoint {checkpoint!r} to choose.")
    return Path(source)


def open_state(config: Config, folder: Path, init_model: InitModel, mesh: Mesh) -> TrainState:
    """A state with no optimizer, on `mesh`, from what `find_weights` found."""
    if (folder / INFO).exists():
        return _restored(folder, init_model, mesh, config.seed)
    return fill_state(_blank(init_model, mesh), hub_weights.read_folder(folder))


def open_weights(
    source: str, checkpoint: int | str = "latest", *, ema: bool = False, mesh: Mesh | None = None
) -> Weights:
    """A language model's weights. A run's are held on `mesh`, by default over all devices."""
    folder = pretrained.folder_of(source, weights=True)
    found = find_weights(str(folder), checkpoint)
    if not is_run(folder):
        return hub_weights.read_folder(folder)
    state = _restored(found, _model_maker(read_stored(folder)), mesh or make_mesh(1, -1))
    return weights_of(state.ema_model if ema else state.model)


def start_from(trainer: Trainer, config: Config) -> None:
    """Gives a new run the weights of `model.pretrained`."""
    source = str(config.model.pretrained)
    if config.recipe != "lm":
        return trainer.load_model(source)
    trainer.state = fill_state(trainer.state, open_weights(source, mesh=trainer.mesh))
    trainer.callbacks.fire("on_load_model")


def _model_maker(config: Config) -> InitModel:
    # The built-in recipes' models need no data, which may be gone by now.
    if config.recipe == "lm":
        return functools.partial(lm.build_model, config)
    if config.recipe == "diffusion":
        facts = diffusion_model.read_facts(config.run_dir)
        return functools.partial(diffusion_model.build_model, config, facts)
    return make_recipe(config).init_model


def _restored(folder: Path, init_model: InitModel, mesh: Mesh, seed: int = 0) -> TrainState:
    names = read_layout(folder)
    has_ema = any(name.startswith("ema/") for name in names)
    frozen = {name.removeprefix("frozen/") for name in names if name.startswith("frozen/")}
    state = restore_weights(folder, _blank(init_model, mesh, seed, has_ema, frozen))
    return state.replace(step=read_info(folder)["step"])


def _blank(
    init_model: InitModel,
    mesh: Mesh,
    seed: int = 0,
    ema: bool = False,
    frozen: Collection[str] = (),
) -> TrainState:
    """A state whose weights are bare shapes, each with its place on `mesh`."""

    def create() -> TrainState:
        return TrainState.create(
            init_model(jax.random.key(0)),
            optax.identity(),
            ema_decay=0.0 if ema else None,
            trainable=lambda name: name not in frozen,
        )

    shapes = jax.eval_shape(create)
    placed = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        shapes,
        state_shardings(shapes, mesh),
    )
    number = jax.numpy.asarray
    return placed.replace(
        key=jax.random.key_data(jax.random.key(seed)),
        step=number(0, "int32"),
        lr_scale=number(1, "float32"),
        skip_streak=number(0, "int32"),
    )
