"""Streams the rows of a JSONL, JSON, CSV, TSV, Parquet or Arrow file."""

from collections.abc import Iterator
from pathlib import Path

from jaxtrain.data.files.paths import format_suffix
from jaxtrain.data.records.columnar import COLUMNAR_SUFFIXES, read_columnar
from jaxtrain.data.records.json_files import read_json
from jaxtrain.data.records.lines import Row
from jaxtrain.data.records.tables import Columns, read_table

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", *COLUMNAR_SUFFIXES)


def read_rows(path: Path, encoding: str, layout: Columns, advice: str = "") -> Iterator[Row]:
    """Yields each row. Raises a DataError for damage that hides where the next row starts.

    `advice` says how to repair a table whose header does not fit `layout`.
    """
    suffix = format_suffix(path)
    if suffix in COLUMNAR_SUFFIXES:
        return read_columnar(path)
    if suffix in (".csv", ".tsv"):
        return read_table(path, encoding, layout, advice)
    return read_json(path, encoding)
