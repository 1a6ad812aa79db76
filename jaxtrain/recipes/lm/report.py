"""What `inspect` shows of a language model's tasks: tokens, records and an example."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from jaxtrain.data.records.notices import with_counts
from jaxtrain.data.text.spec import Rows
from jaxtrain.data.text.tasks import TaskInfo
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import one_line
from jaxtrain.recipes.recipe import Figures

_SHOWN_CHARS = 300


def inspect_tasks(
    rows: Mapping[str, Rows],
    info: Mapping[str, TaskInfo],
    tokenizer: Tokenizer | None,
    tasks: Mapping[str, Figures],
) -> dict[str, tuple[Figures, dict[str, str]]]:
    """The figures and lines that `inspect` shows of each task; none if the tasks were replaced."""
    if {name: task["rows"] for name, task in tasks.items()} != {n: len(rows[n]) for n in rows}:
        return {}
    found = {name: _token_figures(rows[name], info[name], tokenizer) for name in tasks}
    seen = {name: tasks[name]["passes"] * found[name]["targets"] for name in tasks}
    for name, figures in found.items():
        figures["target_share"] = seen[name] / sum(seen.values())
    return {name: (figures, _lines(tasks[name] | figures)) for name, figures in found.items()}


def summary(name: str, info: TaskInfo) -> str:
    """A task in one line."""
    tokens = f"{info.train_tokens:,} training and {info.val_tokens:,} validation tokens"
    line = f"{one_line(name)}: {tokens}"
    if counts := info.records:
        line += f"; {counts.records:,} training records in rows that are {counts.fill:.0%} full"
    return line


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
    lines["packing"] = f"rows are {task['packing_efficiency']:.1%} full"
    lines["example"] = "".join(map(marked, task["example"]))
    lines["scored"] = "what stands in double brackets"
    return lines


def marked(piece: Mapping[str, Any]) -> str:
    """One of `scored_pieces` on a line, in double brackets if it is scored."""
    text, half = piece["text"].replace("\n", "\\n"), _SHOWN_CHARS // 2
    text = text if len(text) <= _SHOWN_CHARS else f"{text[:half]} ... {text[-half:]}"
    return f"[[{text}]]" if piece["scored"] else text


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
    return scored_pieces(row["inputs"][0], row["targets"][first], row["mask"][first], tokenizer)


def scored_pieces(
    start: int, targets: Iterable[int], mask: Iterable[bool], tokenizer: Tokenizer | None
) -> list[dict[str, Any]]:
    """The `text` of a first token and its targets, in stretches that are `scored` or not."""
    tokens = [(start, False), *zip(targets, mask, strict=True)]
    pieces, before = [], list[int]()
    for scored, run in itertools.groupby(tokens, key=lambda token: bool(token[1])):
        ids = [int(id_) for id_, _ in run]
        words = tokenizer.stream(ids, before) if tokenizer else (f"{id_} " for id_ in ids)
        pieces.append({"text": "".join(words), "scored": scored})
        before = ids
    return pieces
