"""`jaxtrain eval`."""

import argparse
import json
import logging
import math
from pathlib import Path

from jaxtrain.cli import runtime, settings
from jaxtrain.config.schema import Config, Task
from jaxtrain.config.sources import resolve, task_name
from jaxtrain.errors import ConfigError, printable
from jaxtrain.training.run_folder import is_run

logger = logging.getLogger(__name__)


def run(arguments: argparse.Namespace) -> None:
    """Prints the `val/` figures of a checkpoint."""
    if arguments.data == "":
        raise ConfigError("--data is empty. Give a file, a folder or a glob.")
    if arguments.task is not None and arguments.data is None:
        raise ConfigError("--task says how to read --data. Pass both, or neither.")
    config = settings.source_config(arguments.source)
    if arguments.exact_match is not None:
        config = resolve({"train": {"exact_match": arguments.exact_match}}, under=config)
    config = runtime.tune_cpu(config)
    runtime.start_jax()
    import jax

    from jaxtrain.core.sharding import make_mesh
    from jaxtrain.recipes import assembly, diffusion, lm
    from jaxtrain.recipes.loading import find_weights, open_state
    from jaxtrain.recipes.recipe import make_recipe
    from jaxtrain.training.checkpoints import checkpoint
    from jaxtrain.training.trainer import Trainer

    folder = find_weights(config.run_dir, arguments.checkpoint)
    if arguments.data is None and not is_run(Path(config.run_dir)):
        raise ConfigError(
            f"{arguments.source} is no run, so it has no validation data. Pass --data PATH."
        )
    if arguments.data is not None:
        config = _with_only(config, arguments.data, arguments.task)
    whole = {"lm": lm.evaluation_recipe, "diffusion": diffusion.evaluation_recipe}
    is_whole = arguments.data is not None and config.recipe in whole
    recipe = whole[config.recipe](config) if is_whole else make_recipe(config)
    if not recipe.val_tasks:
        raise ConfigError(f"{arguments.source} has no validation data. Pass --data PATH.")
    if arguments.data is None:
        stored = checkpoint.read_info(folder)["callbacks"].get("RunRecord", {})
        if changed := [k for k, v in stored.items() if recipe.fingerprints.get(k, v) != v]:
            raise ConfigError(
                f"The content of {', '.join(changed)} has changed since the run, so its held-out "
                "part is no longer the same. Pass --data PATH to evaluate on a whole file."
            )

    # The devices at hand may not be the run's. FSDP lets a large model fit on any number of them.
    count = math.gcd(jax.device_count(), config.data.batch_size)
    if jax.process_count() > 1:
        count = jax.device_count()
    mesh = make_mesh(data=count) if jax.default_backend() == "cpu" else make_mesh(1, count)
    loader = assembly.val_loader(config, recipe, recipe.val_tasks)
    results = Trainer(
        open_state(config, folder, recipe.init_model, mesh),
        recipe.loss_fn,
        loader,
        loader,
        recipe.callbacks,
        compute_dtype=assembly.compute_dtype(config),
        predict_fn=recipe.predict_fn,
        metrics=recipe.metrics,
        perplexity=recipe.perplexity,
    ).evaluate()
    if jax.process_index() != 0:
        return
    if arguments.json:
        print(json.dumps({k: v if math.isfinite(v) else None for k, v in results.items()}))
    else:
        for key, value in results.items():
            print(printable(f"{key}  {value if isinstance(value, int) else f'{value:.6g}'}"))


def _with_only(config: Config, path: str, name: str | None) -> Config:
    """The config with `path` as its one task, read as the run's task `name`.

    Without a name, that is the run's only task, or the one that has this file.
    """
    known = config.data.tasks
    if name is not None and name not in known:
        raise ConfigError(f"--task is {name!r}, but the run's tasks are: {', '.join(known)}.")
    tasks = [task for key, task in known.items() if name in (None, key)]
    if len(tasks) > 1:
        tasks = [task for task in tasks if _has_file(task, path)]
    with_fields = [key for key, task in known.items() if task.fields]
    if len(tasks) != 1 and with_fields:
        logger.warning(
            "%s is read without any task's fields. To read it as %s is read, pass --task %s.",
            path,
            " or ".join(with_fields),
            with_fields[0],
        )
    like = tasks[0] if len(tasks) == 1 else Task(path=task_name(path))
    task = like.model_copy(update={"path": path, "val_path": path, "encoding": "auto"})
    return config.changed(data={"tasks": {task_name(path): task}})


def _has_file(task: Task, path: str) -> bool:
    lists = ([given] if isinstance(given, str) else given for given in (task.path, task.val_path))
    return any(
        Path(own).resolve() == Path(path).resolve() for paths in lists for own in paths or ()
    )
