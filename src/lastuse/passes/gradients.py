"""The operations with which a program adds a gradient to its caller's `.grad`."""

from __future__ import annotations

from lastuse.ir.builder import Builder
from lastuse.ir.fetching import STORED_GRADIENT
from lastuse.ir.nodes import Var
from lastuse.ir.operators import ADD_TO


def add_to_grad(builder: Builder, host: Var, index: int, total: Var, gradient: Var, is_stored: bool) -> None:
    """Emit `total = <the host's gradient number index>; total += gradient`, in memory or in a store."""
    builder.define(total, STORED_GRADIENT if is_stored else "lastuse.gradient", host, index)
    builder.do(ADD_TO, total, gradient, **({"stored": True} if is_stored else {}))
