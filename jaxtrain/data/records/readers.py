"""Streams the rows of a JSONL, JSON, CSV, TSV, Parquet or Arrow file."""

import functools
import logging
from collections.abc import Iterator
from pathlib import Path

from jaxtrain.data.files.paths import format_suffix
from jaxtrain.data.records.columnar import COLUMNAR_SUFFIXES, read_columnar
from jaxtrain.data.records.json_files import read_json
from jaxtrain.data.records.lines import Row
from jaxtrain.data.records.tables import Columns, Tell, read_table

logger = logging.getLogger(__name__)

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", *COLUMNAR_SUFFIXES)


def read_rows(
    path: Path, encoding: str, columns: Columns, advice: str = "", tell: Tell | None = None
) -> Iterator[Row]:
    """Yields each row. Raises a DataError for damage that hides where the next row starts.

    `advice` says how to repair a table whose header does not fit `columns`. Warnings are logged,
    unless there is a `tell` to get them.
    """
    tell = tell or functools.partial(logger.warning, "%s: %s", path)
    suffix = format_suffix(path)
    if suffix in COLUMNAR_SUFFIXES:
        return read_columnar(path)
    if suffix in (".csv", ".tsv"):
        return read_table(path, encoding, columns, tell, advice)
    return read_json(path, encoding)
