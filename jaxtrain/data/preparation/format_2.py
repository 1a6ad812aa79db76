"""The fingerprints of records in runs of formats 1 and 2, which a resume of one must match.

Each is one running hash over all of a task's files, so it cannot be put together from shards.
"""

import hashlib
import json
from collections.abc import Iterator

import numpy as np

from jaxtrain.data.preparation.encoding import Encoded
from jaxtrain.data.preparation.index import Index
from jaxtrain.data.preparation.layout import RowLayout
from jaxtrain.data.preparation.paired import Paired
from jaxtrain.data.preparation.pictured import Pictured, within
from jaxtrain.data.preparation.reading import as_bytes, read_again
from jaxtrain.storage.cache import cached, digest


def task_hashes(index: Index, encoded: Encoded, layout: RowLayout, seq_len: int) -> dict[str, str]:
    """A hash of all records of each task."""

    def build(_: object) -> dict[str, str]:
        hashes = {task: hashlib.sha256() for task in index.tasks}
        for task, content in _contents(index, encoded, layout, seq_len):
            hashes[task].update(content)
        return {task: found.hexdigest() for task, found in hashes.items()}

    return cached("format-2-hashes", [encoded.key, seq_len], build).metadata


def fingerprint(
    task_hash: str,
    layout: RowLayout,
    pack: bool,
    split: tuple[np.ndarray, int, str] | None,
    is_empty: bool,
) -> str | None:
    """Of a part. `split` is the held-out numbers, the seed, and "train" or "val", if it is one."""
    if split is not None:
        drawn, seed, side = split
        if isinstance(layout, Paired | Pictured):
            task_hash = digest([task_hash, drawn.tolist(), side])
        else:
            task_hash = digest([[task_hash, len(drawn), seed if len(drawn) else None], side])
    if isinstance(layout, Paired):
        return task_hash
    return None if is_empty else digest(task_hash if layout.shows_pictures else [task_hash, pack])


def _contents(
    index: Index, encoded: Encoded, layout: RowLayout, seq_len: int
) -> Iterator[tuple[str, bytes]]:
    if not isinstance(layout, Pictured):
        for _, (_, _, task, record, *_) in read_again(index.shards):
            sides = [side.stored for side in record.sides]
            yield task, json.dumps(sides).encode() if record.rejected else as_bytes(record)
        return
    for task, records in index.tasks.items():
        examples = encoded.of(records)
        for one, inputs in enumerate(examples.cut(seq_len)[0].tolist()):
            ids = examples.ids(one, inputs + 1 if inputs else 0)
            is_scored = examples.tokens.is_scored(examples.start[one] + np.arange(len(ids)))
            spans = np.flatnonzero(np.diff(is_scored, prepend=False, append=False)).reshape(-1, 2)
            pictures, _ = examples.tokens.pictures(examples.number[one])
            shown = [p.sha256 for p in within(pictures, layout.tiling, layout.count_tiles(ids))]
            yield task, json.dumps([ids.tolist(), spans.tolist(), shown]).encode()
