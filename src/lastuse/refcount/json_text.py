"""A program's value as JSON, however deep it is."""

from __future__ import annotations

import json
import math
from decimal import Decimal
from typing import Any

from torch import Tensor

from lastuse.refcount.objects import Cell


class _Text(str):
    """Punctuation that waits on the stack among values."""


_COMMA, _END_LIST, _END_CELL = _Text(", "), _Text("]"), _Text("}")


def json_text(root: Any) -> str:
    """Format a value as JSON.

    What JSON cannot hold becomes a string: `"nan"`, `"inf"`, `"<closure>"`, `"<ref>"`, `"<weak>"`.
    """
    pieces = []
    pending = [root]
    while pending:
        value = pending.pop()
        if type(value) is Cell:
            pieces.append(f"{{{json.dumps(value.constructor.name)}: ")
            pending += [_END_CELL, value.fields]
        elif isinstance(value, Tensor):
            pending.append(value.to_dense().tolist())
        elif isinstance(value, tuple | list):
            pieces.append("[")
            pending += [_END_LIST, *[part for item in reversed(value) for part in (_COMMA, item)][1:]]
        else:
            pieces.append(value if type(value) is _Text else _leaf_text(value))
    return "".join(pieces)


def _leaf_text(value: Any) -> str:
    if type(value) is int:
        return str(Decimal(value))  # `str` itself refuses long integers
    if value is None or type(value) is bool or (type(value) is float and math.isfinite(value)):
        return json.dumps(value)
    return json.dumps(
        str(value) if isinstance(value, float | complex) else f"<{type(value).__name__.lower()}>"
    )
