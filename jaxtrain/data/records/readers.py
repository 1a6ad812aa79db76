"""Streams the rows of a JSONL, JSON, CSV, TSV or Parquet file."""

from collections.abc import Iterator
from pathlib import Path

from jaxtrain.data.files.content import open_bytes
from jaxtrain.data.files.paths import format_suffix
from jaxtrain.data.records.json_files import read_json
from jaxtrain.data.records.lines import Row
from jaxtrain.data.records.shapes import Layout
from jaxtrain.data.records.tables import read_table
from jaxtrain.errors import DataError

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")

_PARQUET_ROWS = 256


def read_rows(path: Path, encoding: str, layout: Layout, advice: str = "") -> Iterator[Row]:
    """Yields each row. Raises a DataError for damage that hides where the next row starts.

    `advice` says how to repair a table whose header does not fit `layout`.
    """
    suffix = format_suffix(path)
    if suffix == ".parquet":
        return _read_parquet(path)
    if suffix in (".csv", ".tsv"):
        return read_table(path, encoding, layout, advice)
    return read_json(path, encoding)


def _read_parquet(path: Path) -> Iterator[Row]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise DataError(f"{path} needs pyarrow. Run: pip install 'jaxtrain[parquet]'") from None
    with open_bytes(path) as file:
        try:
            reader = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20)
            batches = reader.iter_batches(_PARQUET_ROWS, use_threads=False)
            for number, row in enumerate((r for batch in batches for r in batch.to_pylist()), 1):
                yield Row(f"row {number}", row)
        except (pyarrow.ArrowException, ValueError, OverflowError) as error:
            raise DataError(f"{path} is not a whole Parquet file ({error}).") from error
