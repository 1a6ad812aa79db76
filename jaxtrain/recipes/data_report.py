"""What a run would be trained on, task by task, as plain data and as text."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxtrain.config.schema import Config
from jaxtrain.data.loader.loader import TaskLoader
from jaxtrain.data.text.spec import Rows
from jaxtrain.data.text.tasks import TaskInfo
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.recipes.assembly import total_steps, train_loader
from jaxtrain.recipes.lm import LanguageRecipe
from jaxtrain.recipes.recipe import Recipe

# The mixture of a longer run is judged from this many steps, spread over all of it.
_COUNTED_STEPS = 5000
_SHOWN_CHARS = 300


def data_report(config: Config, recipe: Recipe) -> dict[str, Any]:
    """Sizes and the mixture, ready for JSON. A language model's tasks also have token figures."""
    loader = train_loader(config, recipe)
    steps = total_steps(config, len(loader))
    drawn = _rows_drawn(loader, steps)
    val = (
        recipe.val_tasks if isinstance(recipe.val_tasks, Mapping) else {"default": recipe.val_tasks}
    )
    tasks: dict[str, dict[str, Any]] = {}
    for (name, size), rows in zip(loader.sampler.sizes.items(), drawn.tolist(), strict=True):
        tasks[name] = {
            "rows": size,
            "val_rows": 0 if val.get(name) is None else len(val[name]),
            "row_share": rows / float(drawn.sum()),
            "passes": rows / size,
        }
    if isinstance(recipe, LanguageRecipe) and tasks.keys() == recipe.info.keys():
        for name, task in tasks.items():
            task |= _token_figures(recipe.tasks[name], recipe.info[name], recipe.tokenizer)
        seen = {name: task["passes"] * task["targets"] for name, task in tasks.items()}
        for name, task in tasks.items():
            task["target_share"] = seen[name] / sum(seen.values())
    return {
        "steps": steps,
        "steps_per_epoch": len(loader),
        "batch_size": config.data.batch_size,
        "seq_len": recipe.row_tokens,
        "strategy": loader.sampler.strategy,
        "tasks": tasks,
    }


def describe_data(report: Mapping[str, Any]) -> list[str]:
    """The lines that show a `data_report`."""
    lines = [
        "{steps:,} steps of {batch_size:,} rows, {strategy}; {steps_per_epoch:,} steps an "
        "epoch".format_map(report)
    ]
    for name, task in report["tasks"].items():
        facts = {"rows": "{rows:,} training, {val_rows:,} validation".format_map(task)}
        if "targets" in task:
            facts["targets"] = "{targets:,} training, {val_targets:,} validation".format_map(task)
        if "records" in task:
            facts["records"] = (
                "{records:,} training ({truncated:,} truncated, {dropped:,} dropped), "
                "{val_records:,} validation ({val_truncated:,} truncated, {val_dropped:,} "
                "dropped), {skipped:,} bad ones skipped".format_map(task)
            )
            facts["lengths"] = ", ".join(f"{key} {n:,}" for key, n in task["lengths"].items())
        facts["share"] = f"{task['row_share']:.1%} of rows"
        facts["passes"] = f"{task['passes']:,.2f}"
        if "targets" in task:
            facts["share"] += f", {task['target_share']:.1%} of targets"
            facts["packing"] = f"rows are {task['packing_efficiency']:.1%} full"
            facts["example"] = "".join(map(_marked, task["example"]))
        lines += ["", name, *(f"  {label:8} {text}" for label, text in facts.items())]
    if any("example" in task for task in report["tasks"].values()):
        lines += ["", "Lengths are in tokens. [[Brackets]] mark what is scored."]
    return lines


def _marked(piece: Mapping[str, Any]) -> str:
    text, half = piece["text"].replace("\n", "\\n"), _SHOWN_CHARS // 2
    text = text if len(text) <= _SHOWN_CHARS else f"{text[:half]} ... {text[-half:]}"
    return f"[[{text}]]" if piece["scored"] else text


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


def _token_figures(rows: Rows, info: TaskInfo, tokenizer: Tokenizer | None) -> dict[str, Any]:
    targets = info.train_tokens
    if getattr(rows, "stride", None):  # Overlapping windows are whole, and repeat their targets.
        targets = len(rows) * rows.seq_len
    figures: dict[str, Any] = {
        "targets": targets,
        "val_targets": info.val_tokens,
        "packing_efficiency": targets / (len(rows) * rows.seq_len),
        "example": _example(rows, tokenizer),
    }
    if info.records:
        figures |= dataclasses.asdict(info.records) | {"skipped": info.skipped}
        figures["packing_efficiency"] = figures.pop("fill")
        for key in ("records", "truncated", "dropped"):
            figures[f"val_{key}"] = getattr(info.val_records, key, 0)
    return figures


def _example(rows: Rows, tokenizer: Tokenizer | None) -> list[dict[str, Any]]:
    """The first record or window, decoded from the very row that the model would get."""
    row = dataclasses.replace(rows, segmented=True)[0]
    first = row["segment_ids"] == 1
    tokens = [
        (row["inputs"][0], False),
        *zip(row["targets"][first], row["mask"][first], strict=True),
    ]
    pieces, before = [], list[int]()
    for scored, run in itertools.groupby(tokens, key=lambda token: bool(token[1])):
        ids = [int(id_) for id_, _ in run]
        words = tokenizer.stream(ids, before) if tokenizer else (f"{id_} " for id_ in ids)
        pieces.append({"text": "".join(words), "scored": scored})
        before = ids
    return pieces
