"""MiniMalloc's CSV format: a row for each buffer, with columns that are matched by name."""

from __future__ import annotations

import csv
import io
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import charset_normalizer

from lastuse.errors import FormatError, UsageError
from lastuse.placement.buffers import Buffer
from lastuse.placement.cells import DELIMITERS, format_text, needs_quotes, parse_integer, parse_text

_REQUIRED = ("id", "lower", "upper", "size")
_SYNONYMS = {"buffer": "id", "buffer_id": "id", "start": "lower", "begin": "lower", "end": "upper"}
_KNOWN = (*_REQUIRED, "alignment", "offset", "gaps")
_TOTALS = ("total", "totals", "grand total", "sum")
_ENCODINGS = ["utf_8", "utf_32", "utf_16", "cp1252", "latin_1"]  # the first that reads the whole file counts
_MOST_TITLE_ROWS = 100
_END = "\0"  # A row after the last, which a quotation mark that is left open swallows.


@dataclass(frozen=True)
class Table:
    """The buffers of a file. Those in `ids_with_gaps` have idle times, but are taken as alive throughout."""

    ids: list[str]
    buffers: list[Buffer]
    ids_with_gaps: list[str]


@dataclass(frozen=True)
class _Header:
    """The row of a file that names its columns, and the delimiter that it uses."""

    row: int
    delimiter: str
    names: list[str]

    @property
    def columns(self) -> list[str]:
        return [_SYNONYMS.get(name, name) for name in self.names]

    @property
    def missing(self) -> list[str]:
        return [column for column in _REQUIRED if column not in self.columns]


def read_csv(path: str | os.PathLike[str]) -> Table:
    """Read a problem. Raises `FormatError`, naming the row at fault."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from None
    readings = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    text = str(min(readings, key=lambda reading: _ENCODINGS.index(reading.encoding))).removesuffix("\x1a")
    if "\0" in text:
        raise FormatError(f"{path} is not a text file: save it as CSV")
    try:
        return _read_table(text, _find_header(text))
    except FormatError as error:
        raise FormatError(f"{path}, {error}") from None


def write_csv(
    path: str | os.PathLike[str],
    buffers: Sequence[Buffer],
    ids: Sequence[str] | None = None,
    offsets: Sequence[int] | None = None,
) -> None:
    """Write a problem, with its layout if `offsets` is given. Without `ids`, buffers are numbered."""
    columns: dict[str, Sequence[object]] = {
        "id": range(len(buffers)) if ids is None else [format_text(str(name)) for name in ids],
        **{name: [getattr(buffer, name) for buffer in buffers] for name in ("lower", "upper", "size")},
    }
    if any(buffer.alignment != 1 for buffer in buffers):
        columns["alignment"] = [buffer.alignment for buffer in buffers]
    if offsets is not None:
        columns["offset"] = offsets
    elif any(buffer.offset is not None for buffer in buffers):
        columns["offset"] = ["" if buffer.offset is None else buffer.offset for buffer in buffers]
    for name, values in columns.items():
        if len(values) != len(buffers):
            raise UsageError(f"there are {len(buffers)} buffers, but {len(values)} {name}s")
    text = io.StringIO()
    plain = csv.writer(text, lineterminator="\n")
    quoted = csv.writer(text, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    plain.writerow(columns)
    for row in zip(*columns.values(), strict=True):
        writer = quoted if needs_quotes(str(row[0])) else plain
        writer.writerow(row)
    try:
        Path(path).write_text(text.getvalue(), encoding="utf-8", newline="")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the number that a spreadsheet gives it."""
    number = 0
    lines = io.StringIO(f"{text}\n{_END}", newline="")
    try:
        for number, cells in enumerate(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 1):
            if cells == [_END]:
                return
            if cells and cells[-1].endswith(_END):
                raise FormatError(f"row {number}: a quotation mark is left open")
            if any(stripped := [cell.strip() for cell in cells]):
                yield number, stripped
    except csv.Error as error:
        raise FormatError(f"row {number + 1}: {error}; is a quotation mark left open?") from None


def _find_header(text: str) -> _Header:
    """The first of the rows that name the most columns, under any delimiter."""
    headers = [
        _Header(number, delimiter, ["_".join(cell.lower().replace("-", " ").split()) for cell in cells])
        for delimiter in DELIMITERS
        for number, cells in _first_rows(text, delimiter)
    ]
    header = min(headers, key=lambda header: (len(header.missing), header.row), default=_Header(1, ",", []))
    if header.missing:
        missing = " or ".join(map(repr, header.missing))
        raise FormatError(
            f"row {header.row}: no column {missing}; the header must name {', '.join(_REQUIRED)}"
        )
    for column in _KNOWN:
        same = [name for name in header.names if _SYNONYMS.get(name, name) == column]
        if len(same) > 1:
            raise FormatError(f"row {header.row}: columns {same[0]!r} and {same[1]!r} both give {column}")
    return header


def _first_rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    try:
        yield from islice(_rows(text, delimiter), _MOST_TITLE_ROWS + 1)
    except FormatError:
        return  # If this is the file's delimiter, reading the rows will report it.


def _read_table(text: str, header: _Header) -> Table:
    table = Table([], [], [])
    columns = header.columns
    rows_by_id: dict[str, int] = {}
    for number, cells in _rows(text, header.delimiter):
        if number <= header.row:
            continue
        named = dict(zip(columns, cells, strict=False))
        name = parse_text(named.get("id", ""))
        try:
            if any(cells[len(columns) :]):
                raise UsageError(f"there are {len(cells)} values, but {len(columns)} columns")
            if not name:
                raise UsageError("id is empty")
            if rows_by_id.setdefault(name, number) != number:
                raise UsageError(f"duplicate id {name!r}, which is also in row {rows_by_id[name]}")
            table.buffers.append(_read_buffer(named, header))
        except UsageError as error:
            raise FormatError(f"row {number}: {error}") from None
        table.ids.append(name)
        if named.get("gaps"):
            table.ids_with_gaps.append(name)
    if _ends_with_total(table):
        raise FormatError(f"row {rows_by_id[table.ids[-1]]}: this is the total of the rows above; remove it")
    return table


def _ends_with_total(table: Table) -> bool:
    if len(table.ids) < 3 or table.ids[-1].lower().rstrip(":") not in _TOTALS:
        return False
    return table.buffers[-1].size == sum(buffer.size for buffer in table.buffers[:-1])


def _read_buffer(cells: dict[str, str], header: _Header) -> Buffer:
    def integer(column: str) -> int:
        cell = cells.get(column, "")
        value = parse_integer(cell, header.delimiter)
        if value is None:
            found = repr(cell[:40]) if cell else "empty"
            raise UsageError(f"{column} must be a whole number in plain digits, but is {found}")
        return value

    includes_upper = "end" in header.names
    return Buffer(
        integer("lower"),
        integer("upper") + includes_upper,
        integer("size"),
        integer("alignment") if cells.get("alignment") else 1,
        integer("offset") if cells.get("offset") else None,
    )
