"""What the start of a run and `inspect` show of the pairs."""

from collections.abc import Mapping

from jaxtrain.data.records.notices import with_counts
from jaxtrain.data.text.pair_tasks import PairTask
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import one_line
from jaxtrain.recipes.lm.report import marked, scored_pieces
from jaxtrain.recipes.recipe import Figures


def summary(name: str, task: PairTask) -> str:
    """A task in one line."""
    rows, val = task.train.rows, len(task.val.rows) if task.val else 0
    return (
        f"{one_line(name)}: {len(rows):,} training and {val:,} validation pairs, "
        f"each side padded to {rows.widths.side:,} tokens"
    )


def inspect_tasks(
    tasks: Mapping[str, PairTask], tokenizer: Tokenizer, known: Mapping[str, Figures]
) -> dict[str, tuple[Figures, dict[str, str]]]:
    """The figures and lines that `inspect` shows of each task; none if the tasks were replaced."""
    sizes = {name: len(task.train.rows) for name, task in tasks.items()}
    if {name: figures["rows"] for name, figures in known.items()} != sizes:
        return {}
    return {name: _describe(task, tokenizer) for name, task in tasks.items()}


def _describe(task: PairTask, tokenizer: Tokenizer) -> tuple[Figures, dict[str, str]]:
    figures: Figures = {
        "left_out": task.train.left_out,
        "val_left_out": task.val.left_out if task.val else {},
        "longest": task.train.longest,
        "padded_to": task.train.rows.widths.side,
    }
    lines = {
        "left out": f"training: {with_counts(figures['left_out']) or 'none'}; "
        f"validation: {with_counts(figures['val_left_out']) or 'none'}",
        "lengths": "the longest side has {longest:,} tokens; those kept are padded to "
        "{padded_to:,}".format_map(figures),
    }
    row = task.train.rows[0]
    for index, side in enumerate(("chosen", "rejected")):
        inputs, targets, mask = (row[name][index] for name in ("inputs", "targets", "mask"))
        end = mask.nonzero()[0][-1] + 1
        figures[side] = scored_pieces(inputs[0], targets[:end], mask[:end], tokenizer)
        lines[side] = "".join(map(marked, figures[side]))
    return figures, lines | {"scored": "what stands in double brackets"}
