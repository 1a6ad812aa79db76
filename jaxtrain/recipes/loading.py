"""Gives a model back: from a run, from a model's folder, or from the Hugging Face hub."""

import functools
import logging
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax
import optax
from jax.sharding import Mesh

from jaxtrain.config import trust
from jaxtrain.config.schema import Config
from jaxtrain.config.sources import read_stored
from jaxtrain.core.model_def import path_name
from jaxtrain.core.sharding import bare_state, one_device
from jaxtrain.core.state import TrainState
from jaxtrain.errors import ConfigError
from jaxtrain.models.weights import fill_state, merged_weights
from jaxtrain.pretrained.source import ModelSource, open_source
from jaxtrain.recipes.building import make_recipe
from jaxtrain.recipes.recipe import Recipe, require
from jaxtrain.recipes.registry import source_config
from jaxtrain.storage.paths import as_path
from jaxtrain.training.checkpoints import store
from jaxtrain.training.checkpoints.checkpoint import (
    layout_within,
    read_info,
    read_layout,
    restore_weights,
)
from jaxtrain.training.run_folder import is_run
from jaxtrain.training.trainer import Trainer

logger = logging.getLogger(__name__)

InitModel = Callable[[jax.Array], Any]
Check = Callable[[Path], None] | None


def load(
    run_dir: str | os.PathLike[str],
    checkpoint: int | str = "latest",
    *,
    model: Any = None,
    ema: bool = True,
    trust_code: bool = False,
) -> Any:
    """A run's model, in eval mode, on the first local device.

    Args:
        run_dir: a run folder, a model's folder or a hub name. With `model`, a run folder, a
            checkpoint or the folder of `save_model`.
        checkpoint: `latest`, `best` or a step.
        model: a model of the right shape, for a run that was trained from Python: code is never
            stored. Without it, a run of the user's own recipe imports and calls that recipe.
            For a run of several states, some or all of their models, as in `{"g": generator}`.
        ema: takes the averaged weights if the run has any, as its evaluation did.
        trust_code: runs the recipe that the run names, even if you have not trained with it here.
    """
    if model is None:
        with trust.trusting(trust_code):
            source = open_source(run_dir)
            checkpoint = checkpoint if source.checkpoint == store.AUTO else source.checkpoint
            config = source_config(source.name).with_purpose("load")
            return open_model(*make_recipe(config), checkpoint, ema=ema)
    return store.read(
        as_path(run_dir).expanduser(), checkpoint, lambda folder: _models_in(folder, model, ema)
    )


def _models_in(folder: Path, models: Any, ema: bool) -> Any:
    """The model, or the tree of models, with the weights of a checkpoint."""
    names = read_info(folder).get("states", [""])

    def filled(path: Any, model: Any) -> Any:
        if (name := path_name(path)) not in names:
            raise ConfigError(
                f"{folder} holds the states {', '.join(names)}. Give model= in the form that the "
                f"Trainer got them in, such as {{{names[0]!r}: model}}."
            )
        blank = functools.partial(_blank, lambda _: _with_arrays(model), one_device(), 0)
        return _off_mesh(_restored(folder, blank, name), ema)

    return jax.tree.map_with_path(
        filled, models, is_leaf=lambda path, _: path_name(path) in names, is_leaf_takes_path=True
    )


def open_model(config: Config, recipe: Recipe, checkpoint: int | str, *, ema: bool = True) -> Any:
    """As `load`, for the run or model folder that is the config's `run_dir`."""
    return _off_mesh(open_state(config, recipe, checkpoint, one_device()), ema)


def _off_mesh(state: TrainState, ema: bool) -> Any:
    """The state's model, with arrays that can meet any others."""
    state = jax.tree.map(lambda array: jax.numpy.asarray(jax.device_get(array)), state)
    return state.ema_model if ema else state.model


def _with_arrays(model: Any) -> Any:
    """The model with zeros for the bare shapes that `eval_shape` leaves."""

    def filled(leaf: Any) -> Any:
        is_bare = isinstance(leaf, jax.ShapeDtypeStruct)
        return jax.numpy.zeros(leaf.shape, leaf.dtype) if is_bare else leaf

    is_abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(model))
    return jax.tree.map(filled, model) if is_abstract else model


def open_state(
    config: Config, recipe: Recipe, checkpoint: int | str, mesh: Mesh, check: Check = None
) -> TrainState:
    """A state with no optimizer, on `mesh`, from the config's `run_dir`: a run or a model's folder.

    `check` sees the folder of a run's checkpoint before its weights are read.
    """
    source = as_path(config.run_dir)
    if is_run(source):
        return _stored(source, checkpoint, recipe.init_model, mesh, config.seed, check)
    if checkpoint not in ("latest", store.AUTO):
        raise ConfigError(f"{source} is no run, so it has no checkpoint {checkpoint!r} to choose.")
    pretrained_fn = require(config, recipe, "pretrained_fn", "open a model's folder")
    return pretrained_fn(_blank(recipe.init_model, mesh), str(source))


def run_state(run: ModelSource, mesh: Mesh) -> TrainState:
    """The weights of a run, in the model that its own recipe builds."""
    trust.require(stored := read_stored(run.folder))
    config, recipe = make_recipe(stored.with_purpose("load"))
    return _stored(run.folder, run.checkpoint, recipe.init_model, mesh, config.seed)


def start_from(trainer: Trainer, config: Config, recipe: Recipe) -> None:
    """Starts a new run from `model.pretrained`. A `pretrained_fn` has read it into the state."""
    if recipe.pretrained_fn is None:
        if not (source := open_source(str(config.model.pretrained))).is_run:
            raise ConfigError(
                f"model.pretrained is {source.name}, but the recipe {config.recipe} needs a run "
                "folder."
            )
        models = config.model, read_stored(source.folder).model
        if any(model.lora or model.frozen_dtype == "nf4" for model in models):
            theirs = run_state(source, trainer.mesh)
            state = fill_state(trainer.state, merged_weights(theirs.model))
            trainer.state = state.replace(model_state=theirs.model_state)
        else:
            trainer.state = _read_and_tell(
                source.folder,
                source.checkpoint,
                lambda folder: restore_weights(folder, trainer.state),
            )
    trainer.callbacks.fire("on_load_model")


def _stored(
    source: Path,
    checkpoint: int | str,
    init_model: InitModel,
    mesh: Mesh,
    seed: int = 0,
    check: Check = None,
) -> TrainState:
    # Tracing takes long enough for a live run to delete the checkpoint. A second try skips it.
    blank = functools.cache(functools.partial(_blank, init_model, mesh, seed))

    def restore(folder: Path) -> TrainState:
        if check:
            check(folder)
        return _restored(folder, blank)

    return _read_and_tell(source, checkpoint, restore)


def _read_and_tell(run_dir: Path, checkpoint: int | str, restore: Callable[[Path], Any]) -> Any:
    """As `store.read`, and says which checkpoint it took."""

    def read(folder: Path) -> Any:
        state = restore(folder)
        logger.info("Checkpoint of %s: %s", run_dir, store.describe(run_dir, folder))
        return state

    return store.read(run_dir, checkpoint, read)


def _restored(folder: Path, blank: Callable[..., TrainState], name: str = "") -> TrainState:
    """`blank(ema, frozen)` with a checkpoint's weights: those of `name`, if it has several."""
    paths = layout_within(read_layout(folder), name)
    has_ema = any(path.startswith("ema/") for path in paths)
    frozen = frozenset(p.removeprefix("frozen/") for p in paths if p.startswith("frozen/"))
    state = restore_weights(folder, {name: blank(has_ema, frozen)})[name]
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

    number = jax.numpy.asarray
    return bare_state(create, mesh).replace(
        key=jax.random.key_data(jax.random.key(seed)),
        step=number(0, "int32"),
        lr_scale=number(1, "float32"),
        skip_streak=number(0, "int32"),
    )
