"""Streams the rows of a Parquet or Arrow file, a few at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxtrain.data.files.content import open_bytes
from jaxtrain.data.files.paths import format_suffix
from jaxtrain.data.records.lines import Row
from jaxtrain.errors import DataError

COLUMNAR_SUFFIXES = (".parquet", ".arrow")

_ROWS = 256
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def read_columnar(path: Path) -> Iterator[Row]:
    """Yields each row as a dict."""
    rows = (row for batch in read_batches(path) for row in _as_dicts(batch, path))
    return (Row(f"row {number}", row) for number, row in enumerate(rows, 1))


def read_batches(path: Path) -> Iterator[Any]:
    """Yields the file as small `pyarrow.RecordBatch`es."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise DataError(f"{path} needs pyarrow. Run: pip install 'jaxtrain[parquet]'") from None
    kind = "Parquet" if format_suffix(path) == ".parquet" else "Arrow"
    with open_bytes(path) as file:
        try:
            if kind == "Parquet":
                reader = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                yield from reader.iter_batches(_ROWS, use_threads=False)
            else:
                for batch in _arrow_batches(file):
                    batch.validate(full=True)  # Arrow trusts a file's offsets otherwise.
                    yield from (batch.slice(at, _ROWS) for at in range(0, len(batch), _ROWS))
        except (pyarrow.ArrowException, ValueError, OverflowError, OSError, MemoryError) as error:
            raise DataError(f"{path} is not a whole {kind} file ({error}).") from error


def _arrow_batches(file: Any) -> Iterator[Any]:
    """Arrow has a file format, and a stream format, which `datasets` writes."""
    import pyarrow.ipc

    if file.peek(6).startswith(b"ARROW1"):
        reader = pyarrow.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
        return
    yield from pyarrow.ipc.open_stream(file)
    # A stream that is cut between two batches reads without an error.
    file.seek(file.tell() - len(_END_OF_STREAM))
    if file.read(len(_END_OF_STREAM) + 1) != _END_OF_STREAM:
        raise ValueError("it does not end with the end marker")


def _as_dicts(batch: Any, path: Path) -> list[dict[str, Any]]:
    try:
        return batch.to_pylist()
    except (ValueError, OverflowError) as error:
        raise DataError(f"{path} holds a damaged value ({error}). Save it again.") from error
