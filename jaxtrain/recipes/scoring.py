"""Evaluates a stored model, for `jaxtrain eval`."""

import functools
import logging
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jaxtrain.config.schema import Config, Task
from jaxtrain.config.sources import task_name, with_settings
from jaxtrain.config.targets import names_a_module
from jaxtrain.core import tuning
from jaxtrain.core.sharding import make_mesh
from jaxtrain.data.records.media import PICTURE_SUFFIXES
from jaxtrain.data.records.references import as_json
from jaxtrain.errors import ConfigError, one_line
from jaxtrain.recipes import assembly, fitting, same_data
from jaxtrain.recipes.building import make_recipe
from jaxtrain.recipes.loading import Check, open_state
from jaxtrain.recipes.parts.scores import AnswerScores, find_score
from jaxtrain.recipes.recipe import Recipe, has_validation, is_loader
from jaxtrain.storage.paths import as_path
from jaxtrain.training.devices import data_parallel_mesh
from jaxtrain.training.iterables.loader import as_validation
from jaxtrain.training.run_folder import is_run, write_file
from jaxtrain.training.trainer import Trainer

logger = logging.getLogger(__name__)


def evaluate(
    config: Config,
    checkpoint: int | str,
    predictions: Path | None = None,
    scores: Sequence[str] | None = None,
) -> dict[str, float]:
    """The `val/` figures on the run's held-out part, or on all that `with_only` has chosen.

    The model's answers go to the new file `predictions`. `scores` replace those of each task.
    """
    if predictions and (predictions.exists() or not predictions.parent.is_dir()):
        raise ConfigError(f"--predictions {predictions} must be a new file in an existing folder.")
    is_other = config.purpose == "eval"
    if not (is_other or is_run(as_path(config.run_dir))):
        raise ConfigError(
            f"{config.run_dir} is no run, so it has no validation data. Pass --data PATH."
        )
    for score in scores or ():
        find_score(score)
    config, recipe = make_recipe(_with_scores(config, scores, bool(predictions)))
    scorers = [callback for callback in recipe.callbacks if isinstance(callback, AnswerScores)]
    if not (has_validation(recipe) or recipe.predictions_fn):
        raise ConfigError(f"{config.run_dir} has no validation data. Pass --data PATH.")
    if (scores and not scorers) or (predictions and not recipe.predictions_fn):
        raise ConfigError(
            f"Nothing can be answered: no record has a prompt, or the recipe {config.recipe} has "
            "no predictions_fn. Check the task's `fields`."
        )
    if not has_validation(recipe):
        if needing := [name for name in scores or () if not names_a_module(name)]:
            raise ConfigError(
                f"{needing[0]} needs true answers, and no record has one. Check its `fields`."
            )
        logger.warning("No record has a true answer, so there is no loss and no built-in score.")
    check = None if is_other else functools.partial(same_data.check_evaluation, recipe)
    if has_validation(recipe):
        trainer = _trainer(config, recipe, checkpoint, check)
        results, state = trainer.evaluate(), trainer.state
    else:  # No record has an answer, so there is no loss.
        state = open_state(config, recipe, checkpoint, make_mesh(1, -1), check)
        results = scorers[0].results(state.ema_model) if scorers else {}
    if predictions and recipe.predictions_fn:
        lines = [f"{as_json(one)}\n" for one in recipe.predictions_fn(state.ema_model)]
        if jax.process_index() == 0:
            write_file(predictions, "".join(lines))
        logger.info("Wrote %s predictions to %s", f"{len(lines):,}", predictions)
    if scorers and results.get("val/cut"):
        logger.warning(
            "%d of %d answers did not end within their limit. To raise it, set "
            "samples.max_new_tokens.",
            *(results["val/cut"], results["val/answered"]),
        )
    return results


def _with_scores(config: Config, scores: Sequence[str] | None, writes: bool) -> Config:
    """The config with each task's scores. Predictions need no true answers, nor may a user's."""
    tasks = {}
    for name, task in config.data.tasks.items():
        own = list(scores) if scores else task.scores
        changes: dict[str, Any] = {"scores": own}
        if config.purpose == "eval" and (writes or any(map(names_a_module, own or ()))):
            changes["optional_answers"] = True
        tasks[name] = task.model_copy(update=changes)
    return config.changed(data={"tasks": tasks})


def _trainer(config: Config, recipe: Recipe, checkpoint: int | str, check: Check) -> Trainer:
    loaders = as_validation(assembly.val_loader(config, recipe))
    is_own = is_loader(recipe.val_tasks)
    loader = assembly.train_loader(config, recipe) if is_own else loaders[""]
    if is_own or recipe.step_fn:  # Neither is fitted to memory.
        accumulation = config.train.accumulation or 1
        mesh = data_parallel_mesh(loader.batch_size, accumulation)
    else:
        mesh, accumulation = _mesh_and_accumulation(config, recipe)
    return Trainer(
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


def with_only(config: Config, path: str, name: str | None, changes: Mapping[str, Any]) -> Config:
    """The config to evaluate with `path` as its one task, read as the run's task `name`.

    Without a name, that is the run's only task, or the one that has this file. `changes` are the
    user's keys of that task, under any one name.
    """
    known = config.data.tasks
    if not isinstance(changes, dict) or len(changes) > 1:
        raise ConfigError(
            "--data is one task. Set its keys as in data.tasks.test.fields.text=body."
        )
    label, given = next(iter(changes.items()), (None, {}))
    name = label if name is None and label in known else name
    if name is not None and name not in known:
        choices = one_line(", ".join(known))
        raise ConfigError(f"--task is {name!r}, but the run's tasks are: {choices}.")
    tasks = [task for key, task in known.items() if name in (None, key)]
    if len(tasks) > 1:
        tasks = [task for task in tasks if _has_file(task, path)]
    with_fields = [one_line(key) for key, task in known.items() if task.fields]
    if len(tasks) != 1 and with_fields and not given:
        logger.warning(
            "%s is read without any task's fields. To read it as %s is read, pass --task %s.",
            path,
            " or ".join(with_fields),
            with_fields[0],
        )
    like = tasks[0] if len(tasks) == 1 else Task(path=task_name(path))
    keys = {"path": path, "val_path": path, "encoding": "auto", "image_root": _root(like, path)}
    task = like.model_copy(update=keys)
    config = config.changed(data={"tasks": {task_name(path): task}})
    own: dict[str, Any] = {"data": {"tasks": {task_name(path): given}}}
    return with_settings(config, own).with_purpose("eval")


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
