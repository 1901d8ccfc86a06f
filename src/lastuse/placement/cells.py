"""Text and integers in CSV files, as spreadsheets save and open them."""

from __future__ import annotations

import codecs
import re

DELIMITERS = ",;\t|"

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_FORMULA = r"'*(?!-\d+\Z)\s*[=+\-@]"
_NEEDS_ESCAPE = re.compile(_FORMULA)
_IS_ESCAPED = re.compile("'" + _FORMULA)
_NEEDS_QUOTES = re.compile(f'["\r\n{DELIMITERS}]')
_PLAIN_INTEGER = re.compile(r"([+-]?[0-9]{1,30})(?:[.,](?!000\Z)0+)?")
_GROUPED_INTEGER = re.compile(r"([+-]?[1-9][0-9]{0,2}(?P<mark>[.,'’\s])[0-9]{3}(?:(?P=mark)[0-9]{3}){0,8})")


def decode(data: bytes) -> str:
    """Text in the encoding that its byte-order mark names, or else UTF-8, or else Windows' own."""
    marked = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), None)
    try:
        return data.decode(marked or "utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def format_text(text: str) -> str:
    """A cell for `text`. An apostrophe goes before what a spreadsheet would run as a formula."""
    if _NEEDS_ESCAPE.match(text):
        text = "'" + text
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def parse_text(cell: str) -> str:
    """Undo the apostrophe of `format_text`."""
    return cell[1:] if _IS_ESCAPED.match(cell) else cell


def parse_integer(cell: str, delimiter: str) -> int | None:
    """The integer in `cell`. `None` if there is none, or if it could be read in two ways, as 1.024 can."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    if plain := _PLAIN_INTEGER.fullmatch(cell):
        return int(plain[1])
    if grouped := _GROUPED_INTEGER.fullmatch(cell):
        mark = grouped["mark"]
        may_be_fraction = mark in ".," and mark != delimiter and cell.count(mark) == 1
        return None if may_be_fraction else int(cell.replace(mark, ""))
    return None
