"""What a run would be trained on, task by task, as plain data and as text."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtrain.config.schema import Config
from jaxtrain.data.loader.loader import TaskLoader
from jaxtrain.errors import one_line
from jaxtrain.recipes.assembly import total_steps, train_loader
from jaxtrain.recipes.recipe import Recipe, is_loader

# The mixture of a longer run is judged from this many steps, spread over all of it.
_COUNTED_STEPS = 5000


def data_report(config: Config, recipe: Recipe) -> tuple[dict[str, Any], list[str]]:
    """Sizes, the mixture and what the recipe adds to them: ready for JSON, and as lines."""
    loader = train_loader(config, recipe)
    steps = total_steps(config, len(loader))
    if not isinstance(loader, TaskLoader):
        line = f"{steps:,} steps of {loader.batch_size:,} rows, from the recipe's own loader"
        return {"steps": steps, "batch_size": loader.batch_size, "tasks": {}}, [line]
    drawn = _rows_drawn(loader, steps)
    val = {} if is_loader(recipe.val_tasks) else recipe.val_tasks
    val = val if isinstance(val, Mapping) else {"default": val}
    tasks: dict[str, dict[str, Any]] = {}
    for (name, size), rows in zip(loader.sampler.sizes.items(), drawn.tolist(), strict=True):
        tasks[name] = {
            "rows": size,
            "val_rows": 0 if val.get(name) is None else len(val[name]),
            "row_share": rows / float(drawn.sum()),
            "passes": rows / size,
        }
    extras = recipe.inspect_fn(tasks) if recipe.inspect_fn else {}
    batch_size, strategy = loader.batch_size, loader.sampler.strategy
    lines = [f"{steps:,} steps of {batch_size:,} rows, {strategy}; {len(loader):,} steps an epoch"]
    for name, task in tasks.items():
        figures, texts = extras.get(name, ({}, {}))
        labelled = {
            "rows": "{rows:,} training, {val_rows:,} validation".format_map(task),
            "share": f"{task['row_share']:.1%} of rows",
            "passes": f"{task['passes']:,.2f}",
            **texts,
        }
        lines += ["", one_line(name), *(f"  {label:8} {text}" for label, text in labelled.items())]
        task |= figures
    report = {
        "steps": steps,
        "steps_per_epoch": len(loader),
        "batch_size": batch_size,
        "seq_len": recipe.row_tokens,
        "strategy": strategy,
        "tasks": tasks,
    }
    return report, lines


def _rows_drawn(loader: TaskLoader, steps: int) -> np.ndarray:
    """Each task's rows over the run, `[tasks]`."""
    count = min(steps, _COUNTED_STEPS)
    edges = np.arange(count + 1) * steps // count
    drawn = np.zeros(len(loader.task_names))
    # At random within each stretch: even spacing could fall in step with the tasks' turns.
    chosen = np.random.default_rng(0).integers(edges[:-1], edges[1:])
    for step, width in zip(chosen.tolist(), np.diff(edges), strict=True):
        drawn += width * np.bincount(loader.sampler.draw(step)[0], minlength=len(drawn))
    return drawn
