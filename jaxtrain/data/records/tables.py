"""CSV and TSV files as spreadsheets and people save them."""

import collections
import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from jaxtrain.data.files.paths import format_suffix
from jaxtrain.data.records.fields import plain_name
from jaxtrain.data.records.lines import MAX_RECORD_CHARS, BadRecord, Row, read_lines
from jaxtrain.data.records.shapes import FIELDS_ADVICE, is_usual_name
from jaxtrain.errors import DataError

_DELIMITERS = ",;\t|"
_HEAD_LINES = 50
# Excel's way to name the delimiter. Saving the file again can quote the line, or pad it.
_SEP_LINE = re.compile(r'(?i)"?sep=([^\w\n"])"?[,;\s]*')


Tell = Callable[[str], None]
"""Gets a warning about a file, without the file's name."""


class Columns(Protocol):
    """What a table is expected to hold, by which its header and its delimiter are found."""

    @property
    def by_number(self) -> bool:
        """Whether it has no header."""

    def fits(self, names: Iterable[str | int]) -> bool:
        """Whether rows with these columns can be read."""

    def used(self, names: Sequence[str]) -> list[str]:
        """Those of the columns that are read."""

    def describe(self) -> str:
        """The columns that are needed, for a message."""


def read_table(
    path: Path, encoding: str, columns: Columns, tell: Tell, advice: str = ""
) -> Iterator[Row]:
    """Yields rows as dicts by header name, or as lists if `columns` has column numbers.

    `advice` replaces the usual explanation of a header that does not fit.
    """

    def lines(skip: int = 0) -> Iterator[str]:
        return itertools.islice(read_lines(path, encoding), skip, None)

    if not any(line.strip() for line in lines()):
        return
    head = list(itertools.islice(lines(), _HEAD_LINES))
    usual = "\t" if format_suffix(path) == ".tsv" else ","
    delimiters, skip = sorted(_DELIMITERS, key=lambda delimiter: delimiter != usual), 0
    if named := _SEP_LINE.fullmatch(head[0]):
        delimiters, skip, head[0] = [named[1]], 1, "\n"
    if columns.by_number:
        delimiter, width = _regular_delimiter(path, head, delimiters, columns)
        header, examples = list[str](), [line for line in head if line.strip()]
    else:
        skip, delimiter, header = _find_header(path, head, delimiters, columns, tell, advice)
        width = max(column + 1 for column, name in enumerate(header) if name.strip())
        examples = [head[skip]]
    # `a, b` in the header, or without one in every line, makes the space part of the delimiter.
    is_spaced = all(line.count(f"{delimiter} ") >= max(width - 1, 1) for line in examples)
    is_spaced &= bool(header) or (width > 1 and delimiter != "\t")
    plain_header = list(map(plain_name, header))
    is_quoted = delimiter != "\t" or _uses_quoting(lines(skip), width)
    rows = _parse(path, lines(skip), skip, delimiter, is_quoted, is_spaced)
    for index, (line, cells) in enumerate(rows):
        value: Any = cells
        if isinstance(cells, BadRecord):
            pass
        elif "".join(cells[width:]).strip():
            value = BadRecord(
                f"has {len(cells)} cells in a table of {width} columns. Put a cell that holds "
                f"{delimiter!r} in quotation marks."
            )
        elif header:
            may_be_header = plain_name(cells[-1]) == plain_header[-1]
            if index == 0 or (may_be_header and list(map(plain_name, cells)) == plain_header):
                continue  # The header comes again in files that were joined.
            value = {
                name if name.strip() else number: cell
                for number, (name, cell) in enumerate(zip(header, cells, strict=False))
                if name.strip() or cell.strip()
            }
        elif index == 0 and all(map(is_usual_name, cells[:width])):
            tell(f"line {line} is taken for a header, not a record")
            continue
        yield Row(f"line {line}", value)


def _rows(reader: Iterator[list[str]]) -> Iterator[list[str]]:
    """Allows long cells. The limit of `csv` is process-wide, so it is put back after each row."""
    while True:
        previous = csv.field_size_limit(MAX_RECORD_CHARS)
        try:
            cells = next(reader, None)
        finally:
            csv.field_size_limit(previous)
        if cells is None:
            return
        yield cells


def _split_leniently(lines: Iterable[str], delimiter: str) -> list[list[str]]:
    options: dict[str, Any]
    options = {"quoting": csv.QUOTE_NONE} if delimiter == "\t" else {"skipinitialspace": True}
    try:
        return list(_rows(csv.reader(lines, delimiter=delimiter, **options)))
    except csv.Error:
        return [[]]


def _find_header(
    path: Path,
    head: Sequence[str],
    delimiters: Sequence[str],
    columns: Columns,
    tell: Tell,
    advice: str,
) -> tuple[int, str, list[str]]:
    """The number of lines above the header, the delimiter, and the header's names."""
    for (skip, line), delimiter in itertools.product(enumerate(head), delimiters):
        names = [cell.strip().strip('"') for cell in _split_leniently([line], delimiter)[0]]
        if not columns.fits(names):
            continue
        if title := "".join(head[:skip]).strip(f"{_DELIMITERS} \n"):
            tell(f"skipping {title!r:.60} above the header in line {skip + 1}")
        counts = collections.Counter(map(plain_name, names))
        if twice := [name for name in columns.used(names) if counts[plain_name(name)] > 1]:
            raise DataError(f"{path} line {skip + 1} has two columns {twice[0]!r}. Rename one.")
        return skip, delimiter, names
    first = next((line.strip() for line in head if line.strip()), "")
    if advice:
        raise DataError(f"{path} has no fitting header; it starts with {first!r:.120}. {advice}")
    raise DataError(
        f"{path} has no header with {columns.describe()}; it starts with {first!r:.120}. "
        f"{FIELDS_ADVICE} Without a header, use column numbers: {{prompt: 0, completion: 1}}."
    )


def _regular_delimiter(
    path: Path, head: Sequence[str], delimiters: Sequence[str], columns: Columns
) -> tuple[str, int]:
    """The delimiter that gives the most rows the same number of cells, and that number.

    The first of `delimiters` is the usual one for the file.
    """
    found, usual = {}, delimiters[0]
    for delimiter in delimiters:
        rows = _split_leniently(head, delimiter)
        widths = [len(row) for row in rows if "".join(row).strip()] or [1]
        ((width, count),) = collections.Counter(widths).most_common(1)
        found[delimiter] = width, count / len(widths) if width > 1 else 0
    # Text is full of commas, so they split nothing that is whole enough as it is.
    if columns.fits(range(found[usual][0])) and (usual == "\t" or found[usual][0] == 1):
        return usual, found[usual][0]
    fitting = {d: share for d, (width, share) in found.items() if columns.fits(range(width))}
    best = [d for d, share in fitting.items() if share == max(fitting.values()) > 0] or [usual]
    if "\t" in best:
        best = ["\t"]
    if len(best) > 1:
        raise DataError(
            f"{path} can be split at {best[0]!r} as well as at {best[1]!r}. Add a header, and "
            "give `fields` by name."
        )
    return best[0], found[best[0]][0]


def _uses_quoting(lines: Iterator[str], width: int) -> bool:
    """Whether a TSV's quotation marks are a spreadsheet's, all through, and not its text's."""
    raw: list[str] = []
    is_needed = False

    def remembered() -> Iterator[str]:
        for line in lines:
            raw.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter="\t", strict=True)
    try:
        for number, cells in enumerate(_rows(reader)):
            text = "".join(raw)
            merges_rows = len(raw) > 1 and all(line.count("\t") + 1 == width for line in raw)
            raw.clear()
            if '"' not in text:
                continue
            if merges_rows:
                return False
            quoted, at = [], 0
            for cell in cells:
                if text.startswith('"', at):
                    quoted.append(cell)
                    at += 2 + cell.count('"')
                elif '"' in cell:
                    return False
                at += len(cell) + 1
            is_needed |= any(mark in cell for cell in quoted for mark in '"\t\n,')
            is_needed |= number == 0 and quoted == cells
    except csv.Error:
        return False
    return is_needed


def _parse(
    path: Path, lines: Iterator[str], skip: int, delimiter: str, is_quoted: bool, is_spaced: bool
) -> Iterator[tuple[int, list[str] | BadRecord]]:
    """The rows that are not empty, each with the number of its first line."""
    quoting: Any = csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=quoting, skipinitialspace=is_spaced, strict=True
    )
    while True:
        line = skip + reader.line_num + 1
        try:
            cells = next(_rows(reader))
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise DataError(
                    f"{path} line {line} starts a cell of over {MAX_RECORD_CHARS:,} characters. "
                    "Close its quotation mark, or split it."
                ) from None
            problem = (
                f"has a stray quotation mark ({error}). Put the whole cell in quotation marks, "
                "and double those inside it."
            )
            if skip + reader.line_num > line:  # Skipping it could lose good rows uncounted.
                raise DataError(f"{path} line {line} {problem}") from None
            yield line, BadRecord(problem)
        else:
            if "".join(cells).strip():
                yield line, cells
