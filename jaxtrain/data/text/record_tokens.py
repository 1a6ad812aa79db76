"""From records to rows: tokenized once into the cache, then cut to length and packed."""

import array
import collections
import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxtrain.data.cache import cached, digest
from jaxtrain.data.mapped_arrays import map_file
from jaxtrain.data.records.record import Record
from jaxtrain.data.text.packing import WINDOW, pack
from jaxtrain.data.text.passages import encode_passages
from jaxtrain.data.text.record_rows import RecordRows
from jaxtrain.data.text.record_sets import RecordSet
from jaxtrain.data.text.record_text import render_record
from jaxtrain.data.text.spec import Part, RecordCounts
from jaxtrain.data.text.token_rows import token_dtype
from jaxtrain.data.tokenizer.tokenizer import Tokenizer
from jaxtrain.errors import DataError

logger = logging.getLogger(__name__)

_BATCH_CHARS = 1 << 18


def record_part(records: RecordSet, tokenizer: Tokenizer, seq_len: int, packed: bool) -> Part:
    """At least one record, as rows. Unless `packed`, each has a row to itself."""
    key = ["passages", records.sha256, tokenizer.fingerprint]
    tokens = cached("record-tokens", key, lambda folder: _tokenize(folder, records, tokenizer))
    layout = cached(
        "record-rows",
        [key, seq_len, packed],
        lambda folder: _lay_out(folder, tokens.folder, seq_len, packed),
    )
    totals = collections.Counter(layout.metadata)
    dtype = token_dtype(tokenizer.vocab_size)
    rows = RecordRows(tokens.folder, dtype, layout.folder, totals["rows"], seq_len, packed)
    counts = RecordCounts(
        records=len(records),
        truncated=totals["truncated"],
        dropped=totals["dropped"],
        fill=totals["positions"] / max(totals["rows"] * seq_len, 1),
        **tokens.metadata,
    )
    return Part(rows, totals["targets"], digest([records.sha256, packed]), counts)


def _tokenize(folder: Path, records: RecordSet, tokenizer: Tokenizer) -> dict[str, Any]:
    logger.info("Tokenizing %s records", f"{len(records):,}")
    formats: collections.Counter[str] = collections.Counter()
    notes: collections.Counter[str] = collections.Counter()
    passage_tokens, record_passages = array.array("q", [0]), array.array("q", [0])
    dtype, stream = token_dtype(tokenizer.vocab_size), iter(records)
    batch_sizes = np.bincount(np.cumsum(records.index["chars"]) // _BATCH_CHARS)
    with (folder / "tokens.bin").open("wb") as tokens, (folder / "scored.bin").open("wb") as scored:
        for size in batch_sizes[batch_sizes > 0].tolist():
            batch = list(itertools.islice(stream, size))
            formats.update(record.format for _, record in batch)
            try:
                rendered = [render_record(record, tokenizer) for _, record in batch]
                passages = [passage for record in rendered for passage in record.passages]
                encoded = encode_passages(tokenizer, passages)
            except DataError as error:
                raise _first_failure(batch, tokenizer) or error from None
            notes.update(note for record in rendered for note in record.notes)
            sizes = np.array([len(ids) for ids in encoded])
            flags = [piece.scored for passage in passages for piece in passage.pieces]
            tokens.write(np.fromiter(itertools.chain.from_iterable(encoded), dtype).tobytes())
            scored.write(np.repeat(flags, sizes).tobytes())
            first_pieces = np.cumsum([0] + [len(passage.pieces) for passage in passages[:-1]])
            passage_tokens.extend(np.add.reduceat(sizes, first_pieces).tolist())
            record_passages.extend(len(record.passages) for record in rendered)
    firsts = np.cumsum(record_passages, dtype="<i8")
    firsts.tofile(folder / "records.bin")
    np.cumsum(passage_tokens, dtype="<i8").tofile(folder / "passages.bin")
    lengths = np.maximum.reduceat(np.asarray(passage_tokens)[1:], firsts[:-1])
    spread = np.quantile(lengths, [0, 0.5, 0.95, 1], method="inverted_cdf").tolist()
    return {
        "formats": dict(formats),
        "template_notes": dict(notes),
        "lengths": dict(zip(("min", "median", "p95", "max"), spread, strict=True)),
    }


def _first_failure(batch: Sequence[tuple[str, Record]], tokenizer: Tokenizer) -> DataError | None:
    for place, record in batch:
        try:
            encode_passages(tokenizer, render_record(record, tokenizer).passages)
        except DataError as error:
            return DataError(f"cannot tokenize {place}. {error}")
    return None


def _lay_out(folder: Path, tokens: Path, seq_len: int, packed: bool) -> dict[str, Any]:
    counts: collections.Counter[str] = collections.Counter()
    stream, done = _stretches(tokens, seq_len, counts), 0
    with (folder / "stretches.bin").open("wb") as out, (folder / "rows.bin").open("wb") as starts:
        starts.write(np.zeros(1, "<i8").tobytes())
        while len(window := np.array(list(itertools.islice(stream, WINDOW)), "<i8")):
            rows = pack(window[:, 1], seq_len) if packed else [[n] for n in range(len(window))]
            out.write(window[list(itertools.chain.from_iterable(rows))].tobytes())
            starts.write((done + np.cumsum([len(row) for row in rows])).astype("<i8").tobytes())
            done += len(window)
            counts.update(rows=len(rows), positions=int(window[:, 1].sum()))
    return dict(counts)


def _stretches(
    tokens: Path, seq_len: int, counts: collections.Counter[str]
) -> Iterator[tuple[int, int]]:
    """The first token and the number of targets of each stretch that fits a row."""
    scored = map_file(tokens / "scored.bin", "?")
    bounds = itertools.pairwise(map(int, map_file(tokens / "passages.bin", "<i8")))
    for passages in map(int, np.diff(map_file(tokens / "records.bin", "<i8"))):
        is_kept = is_cut = False
        for start, stop in itertools.islice(bounds, passages):
            if scored[start]:  # A text has no prompt to stay with, so it goes on in more rows.
                is_kept = True
                counts["targets"] += stop - start - 1
                for first in range(start, stop - 1, seq_len):
                    yield first, min(seq_len, stop - 1 - first)
                continue
            is_cut |= stop - start - 1 > seq_len
            targets = scored[start + 1 : min(stop, start + 1 + seq_len)].nonzero()[0]
            if len(targets):
                is_kept = True
                counts["targets"] += len(targets)
                yield start, int(targets[-1]) + 1
        if not is_kept:
            counts["dropped"] += 1
        elif is_cut:
            counts["truncated"] += 1
