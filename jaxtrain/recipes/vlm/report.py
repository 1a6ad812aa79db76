"""What the start of a run and `inspect` show of the tasks."""

import re
from collections.abc import Mapping

from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import one_line
from jaxtrain.recipes.lm.report import marked, scored_pieces
from jaxtrain.recipes.recipe import Figures
from jaxtrain.recipes.vlm.tasks import Parts, PicturePart


def summary(name: str, train: PicturePart, val: PicturePart | None) -> str:
    """A task in one line."""
    rows = train.rows
    return (
        f"{one_line(name)}: {len(rows):,} training and {len(val.rows) if val else 0:,} validation "
        f"records, each padded to {rows.length:,} tokens and {rows.most_tiles} tile(s)"
    )


def inspect_tasks(
    parts: Parts, tokenizer: Tokenizer, known: Mapping[str, Figures]
) -> dict[str, tuple[Figures, dict[str, str]]]:
    """The figures and lines that `inspect` shows of each task that has not been replaced."""
    return {
        name: _describe(part, tokenizer)
        for name, part in parts.items()
        if known.get(name, {}).get("rows") == len(part.rows)
    }


def _describe(part: PicturePart, tokenizer: Tokenizer) -> tuple[Figures, dict[str, str]]:
    rows, row = part.rows, part.rows[0]
    end, token = rows.index["length"][0], rows.tiling.token
    pieces = scored_pieces(row["inputs"][0], row["targets"][:end], row["mask"][:end], tokenizer)
    for piece in pieces:
        piece["text"] = re.sub(
            f"({re.escape(token)})+", lambda run: f"{token}x{run[0].count(token)}", piece["text"]
        )
    figures = {
        "truncated": part.truncated,
        "dropped": part.dropped,
        "longest": int(rows.index["whole"].max()),
        "padded_to": rows.length,
        "tiles": int(rows.index["tiles"].sum()),
        "most_tiles": rows.most_tiles,
        "example": pieces,
    }
    lines = {
        "records": "{truncated:,} truncated, {dropped:,} dropped",
        "lengths": "the longest has {longest:,} tokens; rows are padded to {padded_to:,}",
        "tiles": "{tiles:,} in all; rows are padded to {most_tiles:,}",
        "scored": "what stands in double brackets",
    }
    lines = {label: line.format_map(figures) for label, line in lines.items()}
    return figures, {"example": "".join(map(marked, pieces)), **lines}
