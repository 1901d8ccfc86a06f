"""The JSON form of a capture's symbols, and of the conditions under which the capture holds."""

from __future__ import annotations

from typing import Any

import sympy

from lastuse.capture.symbols import Symbols
from lastuse.ir.printer import type_text
from lastuse.ir.sizes import Size, normal
from lastuse.ir.tokens import Tokens
from lastuse.ir.type_parser import TypeParser
from lastuse.ir.types import SizeType
from lastuse.jit.as_json.plans import decode_values

_CONNECTIVES = {"And": sympy.And, "Or": sympy.Or, "Not": sympy.Not}
_MOST_CHARACTERS = 1 << 16


def encode_symbols(symbols: Symbols) -> dict[str, Any]:
    """Encode the symbols' example values, bounds and conditions as JSON data."""
    return {
        "example": symbols.example,
        "bounds": symbols.bounds,
        "guessed": sorted(symbols.guessed),
        "counted": list(map(_encode_size, symbols.counted)),
        "conditions": list(map(_encode_condition, symbols.conditions)),
    }


def decode_symbols(data: dict[str, Any]) -> Symbols:
    """Read what `encode_symbols` wrote."""
    symbols = Symbols()
    symbols.example, symbols.bounds = decode_values(data["example"]), decode_values(data["bounds"])
    symbols.guessed = set(data["guessed"])
    symbols.counted = list(map(_decode_size, data["counted"]))
    for condition in data["conditions"]:
        symbols.require(_decode_condition(condition))
    return symbols


def _encode_size(size: Size) -> str:
    return type_text(SizeType(normal(size)))


def _decode_size(text: str) -> Size:
    """Parse a size with the IR's own parser, since sympy's would evaluate the text."""
    type_: Any = TypeParser(Tokens(text, "<size>", _MOST_CHARACTERS)).type()
    return type_.size


def _encode_condition(condition: Any) -> list[Any]:
    if type(condition) in _CONNECTIVES.values():
        return [type(condition).__name__, *map(_encode_condition, condition.args)]
    return [condition.rel_op, *map(_encode_size, condition.args)]


def _decode_condition(data: list[Any]) -> Any:
    kind, *parts = data
    if kind in _CONNECTIVES:
        return _CONNECTIVES[kind](*map(_decode_condition, parts))
    left, right = map(_decode_size, parts)
    return sympy.Rel(left, right, kind, evaluate=False)
