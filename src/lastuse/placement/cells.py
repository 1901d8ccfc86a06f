"""Text and integers in CSV files, as spreadsheets save and open them."""

from __future__ import annotations

import re

DELIMITERS = ",;\t|"

_FORMULA = r"'*(?!-\d+\Z)\s*[=+\-@]"
_NEEDS_ESCAPE = re.compile(_FORMULA)
_IS_ESCAPED = re.compile("'" + _FORMULA)
_NEEDS_QUOTES = re.compile(f'["\r\n{DELIMITERS}]')
_PLAIN_INTEGER = re.compile(r"([+-]?[0-9]{1,30})(?:[.,](?!000\Z)0+)?")
_GROUPED_INTEGER = re.compile(r"([+-]?[1-9][0-9]{0,2}(?P<mark>[.,'’\s])[0-9]{3}(?:(?P=mark)[0-9]{3}){0,8})")


def format_text(text: str) -> str:
    """Format text as a cell. An apostrophe goes before what a spreadsheet would run as a formula."""
    return "'" + text if _NEEDS_ESCAPE.match(text) else text


def needs_quotes(cell: str) -> bool:
    """Return whether a spreadsheet would split `cell`, under any of the delimiters that it may expect."""
    return _NEEDS_QUOTES.search(cell) is not None


def parse_text(cell: str) -> str:
    """Undo the apostrophe of `format_text`."""
    return cell[1:] if _IS_ESCAPED.match(cell) else cell


def parse_integer(cell: str, delimiter: str) -> int | None:
    """Read an integer. None if the cell has none, or if it could be read in two ways, as 1.024 can."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if plain := _PLAIN_INTEGER.fullmatch(cell):
        return int(plain[1])
    if grouped := _GROUPED_INTEGER.fullmatch(cell):
        mark = grouped["mark"]
        may_be_fraction = mark in ".," and mark != delimiter and cell.count(mark) == 1
        return None if may_be_fraction else int(cell.replace(mark, ""))
    return None
