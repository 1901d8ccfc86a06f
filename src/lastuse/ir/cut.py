"""The cut: the point between forward and backward in one program, where control returns to the caller.

    gradients = cut(results, written)

The caller takes `results`, and comes back later with the gradients of some of them. `written` are the inputs
that forward changes. Another call may change them again meanwhile, so the cut counts as writing them.
No kernel runs a cut: a finished program is split there, and its halves run apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from lastuse.ir.nodes import Block, Function, Op, Var
from lastuse.ir.types import is_tensor

CUT = "lastuse.cut"


class Halves(NamedTuple):
    """A program split at its cut.

    `forward` gives the cut's results and then the `saved` values. `backward` takes the program's inputs,
    the saved values and the gradients, and starts at the program's instruction `resumes_at`.
    """

    forward: Function
    backward: Function
    cut: Op
    saved: tuple[Var, ...]
    resumes_at: int


def find_cut(ops: Sequence[Op]) -> int | None:
    """Return the position of the cut, or None if the program has none."""
    return next((position for position, op in enumerate(ops) if op.name == CUT), None)


def split(function: Function) -> Halves:
    """Split a function at its cut. Its drops must have been placed, and all its inputs be borrowed."""
    body, position = function.body, find_cut(function.body.ops)
    assert position is not None
    before, cut, after = body.ops[:position], body.ops[position], body.ops[position + 1 :]
    dropped = {var for op in before if op.name == "drop" for var in op.args}
    used = {var for op in after for var in op.uses}
    alive = [var for op in before for var in op.results if var not in dropped]
    saved = tuple(var for var in alive if var in used or is_tensor(var.type))
    forward = Block(body.params, before, (*cut.args[0], *saved))
    backward = Block((*body.params, *saved, *cut.results), after)
    resumes_at = sum(1 for _ in forward.walk()) + 1
    return Halves(function.with_body(forward), function.with_body(backward), cut, saved, resumes_at)
