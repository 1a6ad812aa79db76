"""Evaluates a stored model, for `jaxtrain eval`."""

import functools
import json
import logging
import math
import os
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jaxtrain.config.schema import Config, Task
from jaxtrain.config.sources import resolve, task_name
from jaxtrain.core import tuning
from jaxtrain.core.sharding import make_mesh
from jaxtrain.data.records.media import PICTURE_SUFFIXES
from jaxtrain.errors import ConfigError, one_line
from jaxtrain.recipes import assembly, fitting, same_data
from jaxtrain.recipes.building import make_recipe
from jaxtrain.recipes.loading import open_state
from jaxtrain.recipes.recipe import Recipe, has_validation, is_loader, require
from jaxtrain.storage.paths import as_path
from jaxtrain.training.devices import data_parallel_mesh
from jaxtrain.training.iterables.loader import as_validation
from jaxtrain.training.run_folder import is_run, write_file
from jaxtrain.training.trainer import Trainer

logger = logging.getLogger(__name__)


def evaluate(
    config: Config,
    checkpoint: int | str,
    data: str | None,
    task: str | None,
    predictions: Path | None = None,
    keys: dict[str, Any] | None = None,
) -> dict[str, float]:
    """The `val/` figures on the run's held-out part, or on all of `data`, read as `task` is.

    The model's answers go to the new file `predictions`. `keys` change how `data` is read.
    """
    if predictions and (predictions.exists() or not predictions.parent.is_dir()):
        raise ConfigError(f"--predictions {predictions} must be a new file in an existing folder.")
    if data is not None:
        config = _with_only(config, data, task)
        config = (resolve(keys, under=config) if keys else config).with_purpose("eval")
    elif not is_run(as_path(config.run_dir)):
        raise ConfigError(
            f"{config.run_dir} is no run, so it has no validation data. Pass --data PATH."
        )
    config, recipe = make_recipe(config)
    if not has_validation(recipe):
        raise ConfigError(f"{config.run_dir} has no validation data. Pass --data PATH.")
    if predictions:
        require(config, recipe, "predictions_fn", "write predictions")
    check = functools.partial(same_data.check_evaluation, recipe) if data is None else None

    loaders = as_validation(assembly.val_loader(config, recipe))
    is_own = is_loader(recipe.val_tasks)
    loader = assembly.train_loader(config, recipe) if is_own else loaders[""]
    if is_own or recipe.step_fn:  # Neither is fitted to memory.
        accumulation = config.train.accumulation or 1
        mesh = data_parallel_mesh(loader.batch_size, accumulation)
    else:
        mesh, accumulation = _mesh_and_accumulation(config, recipe)
    trainer = Trainer(
        open_state(config, recipe, checkpoint, mesh, check),
        recipe.loss_fn,
        loader,
        loaders,
        recipe.callbacks,
        predict_fn=recipe.predict_fn,
        metrics=recipe.metrics,
        perplexity=recipe.perplexity,
        batch_fn=recipe.batch_fn,
        **assembly.step_arguments(config, recipe, accumulation),
    )
    results = trainer.evaluate()
    if predictions and recipe.predictions_fn:
        found = recipe.predictions_fn(trainer.state.ema_model)
        lines = "".join(f"{json.dumps(one, ensure_ascii=False)}\n" for one in found)
        if trainer.is_main_process:
            write_file(predictions, lines)
    return results


def _mesh_and_accumulation(config: Config, recipe: Recipe) -> tuple[Mesh, int]:
    """The devices at hand may not be the run's. FSDP lets a large model fit on any number."""
    batch_size, available = config.data.batch_size, jax.device_count()
    is_alone = jax.process_count() == 1
    if not tuning.on_cpu():
        mesh = make_mesh(1, math.gcd(available, batch_size) if is_alone else available)
        return mesh, fitting.accumulation_for_eval(config, recipe, mesh)
    # With the run's own microbatches, a loss that draws noise draws what it did in the run.
    wanted = fitting.on_cpu(config, recipe, config.cpu.devices or available)
    accumulation = math.gcd(wanted, batch_size if is_alone else batch_size // available)
    count = math.gcd(available, batch_size // accumulation) if is_alone else available
    return make_mesh(data=count), accumulation


def _with_only(config: Config, path: str, name: str | None) -> Config:
    """The config with `path` as its one task, read as the run's task `name`.

    Without a name, that is the run's only task, or the one that has this file.
    """
    known = config.data.tasks
    if name is not None and name not in known:
        choices = one_line(", ".join(known))
        raise ConfigError(f"--task is {name!r}, but the run's tasks are: {choices}.")
    tasks = [task for key, task in known.items() if name in (None, key)]
    if len(tasks) > 1:
        tasks = [task for task in tasks if _has_file(task, path)]
    with_fields = [one_line(key) for key, task in known.items() if task.fields]
    if len(tasks) != 1 and with_fields:
        logger.warning(
            "%s is read without any task's fields. To read it as %s is read, pass --task %s.",
            path,
            " or ".join(with_fields),
            with_fields[0],
        )
    like = tasks[0] if len(tasks) == 1 else Task(path=task_name(path))
    keys = {"path": path, "val_path": path, "encoding": "auto", "image_root": _root(like, path)}
    task = like.model_copy(update=keys)
    return config.changed(data={"tasks": {task_name(path): task}})


def _root(task: Task, path: str) -> str | None:
    """The `image_root` for another file. Pictures of its own may have the names of the task's."""
    if task.image_root is None or _has_file(task, path) or not os.path.exists(path):
        return task.image_root
    old = Path(task.path if isinstance(task.path, str) else task.path[0]).resolve()
    new = Path(path).resolve()
    old, new = (file if file.is_dir() else file.parent for file in (old, new))
    root = Path(task.image_root).resolve()
    if new == old:
        return task.image_root
    if root != old and root.is_relative_to(old) and (alike := new / root.relative_to(old)).is_dir():
        return str(alike)
    files = new.glob("*") if root.is_relative_to(new) else new.rglob("*")
    has_own = any(file.suffix.lower() in PICTURE_SUFFIXES for file in files)
    return None if has_own else task.image_root


def _has_file(task: Task, path: str) -> bool:
    lists = ([given] if isinstance(given, str) else given for given in (task.path, task.val_path))
    return any(
        Path(own).resolve() == Path(path).resolve() for paths in lists for own in paths or ()
    )
