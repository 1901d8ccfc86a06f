"""Arguments whose strides are not those that a capture with variable sizes expects.

Results do not rest on strides, but allocations do: a view becomes a copy, and a kernel takes other scratch.
So under a budget a slice gets a plan of its own, which copies it and counts the copy. A tensor whose
dimensions lie in another order does not get here: it is captured anew.
"""

from __future__ import annotations

from lastuse.capture.guards import FEW_ELEMENTS
from lastuse.ir.nodes import Function, Name, Op, Var
from lastuse.ir.sizes import evaluate
from lastuse.ir.types import TensorType
from lastuse.jit.call import BoundCall


def unexpected_strides(call: BoundCall) -> tuple[int, ...]:
    """Return the positions of the inputs whose strides are not those of their types."""
    if not call.sizes:
        return ()
    found = []
    for position, leaf in enumerate(call.capture.passed):
        if leaf in call.entry.guard.extended:
            continue
        type_, item = call.capture.block.params[position].type, call.inputs[position]
        if not isinstance(type_, TensorType) or item.numel() <= FEW_ELEMENTS:
            continue
        if type_.is_contiguous and item.is_contiguous():
            continue
        dims = zip(item.shape, item.stride(), type_.strides, strict=True)
        if any(size > 1 and stride != evaluate(expected, call.sizes) for size, stride, expected in dims):
            found.append(position)
    return tuple(found)


def with_copies(function: Function, positions: tuple[int, ...]) -> Function:
    """Copy each input at one of the `positions` into its expected strides, just before its first use."""
    if not positions:
        return function
    body = function.body
    pending = {body.params[position] for position in positions}
    copies: dict[Var, Var] = {}
    ops = []
    for op in body.ops:
        for var in (var for var in op.uses if var in pending and var not in copies):
            copies[var] = var.with_type(var.type)
            options = {"memory_format": Name("contiguous_format")}
            ops.append(Op("aten.clone.default", (var,), options, (copies[var],), op.source))
        ops.append(op.substitute(copies))
    return function.with_body(body.with_ops(ops))
