"""What the start of a run and `inspect` show of prepared tasks, whatever their layout."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxtrain.data.preparation.layout import RowLayout
from jaxtrain.data.preparation.spec import Parts
from jaxtrain.data.preparation.tasks import PreparedTasks
from jaxtrain.data.records.notices import with_counts
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import one_line

Figures = dict[str, Any]

_SHOWN_CHARS = 300


def summary(name: str, parts: Parts) -> str:
    """A task in one line."""
    train, val = parts
    line = f"{one_line(name)}: {train.targets:,} training and {val.targets if val else 0:,} "
    line += "validation tokens"
    if counts := train.records:
        fill = counts.positions / (len(train.rows) * train.rows.seq_len)
        line += f"; {counts.records:,} training records in rows that are {fill:.0%} full"
    return line


def inspect_tasks(
    prepared: PreparedTasks,
    layout: RowLayout,
    tokenizer: Tokenizer | None,
    tasks: Mapping[str, Figures],
) -> dict[str, tuple[Figures, dict[str, str]]]:
    """The figures and lines that `inspect` adds to those of `tasks`; none if they were replaced."""
    sizes = {name: len(rows) for name, rows in prepared.train.items()}
    if {name: task["rows"] for name, task in tasks.items()} != sizes:
        return {}
    found = {name: _figures(prepared.parts[name], layout, tokenizer) for name in tasks}
    seen = {name: tasks[name]["passes"] * found[name]["targets"] for name in tasks}
    for name, figures in found.items():
        figures["target_share"] = seen[name] / sum(seen.values())
    return {name: (figures, _lines(tasks[name] | figures)) for name, figures in found.items()}


def _figures(parts: Parts, layout: RowLayout, tokenizer: Tokenizer | None) -> Figures:
    (train, val), room = parts, len(parts.train.rows) * parts.train.rows.seq_len
    figures: Figures = {"targets": train.targets, "val_targets": val.targets if val else 0}
    if getattr(train.rows, "stride", None):  # Overlapping windows are whole, and repeat targets.
        figures["targets"] = room
    if train.records:
        figures |= dataclasses.asdict(train.records) | {"longest": train.records.lengths["max"] - 1}
        val_counts = dataclasses.asdict(val.records) if val and val.records else {"left_out": {}}
        for key in ("records", "truncated", "dropped", "left_out"):
            figures[f"val_{key}"] = val_counts.get(key, 0)
    figures["packing_efficiency"] = figures.pop("positions", figures["targets"]) / room
    return figures | layout.describe(train.rows, tokenizer)


def _lines(task: Figures) -> dict[str, str]:
    lines = {
        "share": "{row_share:.1%} of rows, {target_share:.1%} of targets".format_map(task),
        "targets": "{targets:,} training, {val_targets:,} validation".format_map(task),
    }
    if "records" in task:
        lines["records"] = (
            "{records:,} training ({truncated:,} truncated, {dropped:,} dropped), "
            "{val_records:,} validation ({val_truncated:,} truncated, {val_dropped:,} "
            "dropped), {skipped:,} bad ones skipped".format_map(task)
        )
        if task["left_out"]:
            lines["left out"] = with_counts(task["left_out"])
        if task["unused"]:
            lines["unused"] = with_counts(task["unused"])
        lengths = ", ".join(f"{key} {count:,}" for key, count in task["lengths"].items())
        lines["lengths"] = f"{lengths} tokens"
    padding = f", padded to {task['padded_to']:,} tokens" if "padded_to" in task else ""
    lines["packing"] = f"rows are {task['packing_efficiency']:.1%} full{padding}"
    if "tiles" in task:
        lines["tiles"] = "{tiles:,} in all; rows are padded to {most_tiles:,}".format_map(task)
    for label, value in task.items():
        if isinstance(value, list):
            lines[label] = "".join(map(_marked, value))
    return lines | {"scored": "what stands in double brackets"}


def _marked(piece: Mapping[str, Any]) -> str:
    """A stretch of a row on one line, in double brackets if it is scored."""
    text, half = piece["text"].replace("\n", "\\n"), _SHOWN_CHARS // 2
    text = text if len(text) <= _SHOWN_CHARS else f"{text[:half]} ... {text[-half:]}"
    return f"[[{text}]]" if piece["scored"] else text
