"""Helpers that compute a tile's partial sums in float32.

A kernel adds half-precision numbers in float32 and rounds once, at the end. A tile's share of that sum can
be far larger than the whole, so rounding it could overflow, or lose all that is left once the shares cancel.
"""

from __future__ import annotations

from dataclasses import replace

from lastuse.analysis.splits import HALF, is_half
from lastuse.ir.builder import Builder, dense
from lastuse.ir.devices import Feature
from lastuse.ir.nodes import Argument, Name, Op, Var
from lastuse.ir.operators import Operators
from lastuse.ir.sizes import product
from lastuse.ir.types import tensor
from lastuse.passes.views import PERMUTE, RESHAPE

_FLOAT32 = Name("float32")
_WIDE_PRODUCT = "aten.mm.dtype"


def converted(builder: Builder, var: Var, dtype: str, result: Var | None = None) -> Var:
    """Cast `var` to a dtype, defining `result` if that is given."""
    if result is None and var.tensor.dtype == dtype:
        return var
    result = result or var.with_type(dense(var.tensor, dtype))
    return builder.define(result, "aten._to_copy.default", var, dtype=Name(dtype))


def widened(op: Op, builder: Builder, operators: Operators) -> Op:
    """Return the same call in float32, with new results. `builder` gets the conversions of its operands."""
    if _is_matrix_product(op) and operators.device(op.result.tensor.device).has(Feature.WIDE_PRODUCTS):
        return _wide_product(op, builder)
    asked = next((arg.text for arg in (*op.args, *op.kwargs.values()) if _names_half(arg)), None)
    operands = {var: var for var in op.operands}
    if asked:  # a reduction with `dtype=` converts its input first
        operands[op.operands[0]] = converted(builder, op.operands[0], asked)
    operands = {
        old: converted(builder, var, "float32") if is_half(var) else var for old, var in operands.items()
    }
    op = op.substitute(operands)
    return replace(
        op,
        args=tuple(_FLOAT32 if _names_half(arg) else arg for arg in op.args),
        kwargs={key: _FLOAT32 if _names_half(arg) else arg for key, arg in op.kwargs.items()},
        results=tuple(
            var.with_type(dense(var.tensor, "float32")) if is_half(var) else var for var in op.results
        ),
    )


def _is_matrix_product(op: Op) -> bool:
    if op.name not in ("aten.mm.default", "aten.linear.default", "aten.matmul.default"):
        return False
    return len(op.operands) == 2 and op.operands[1].tensor.rank == 2 and op.operands[0].tensor.rank >= 2


def _wide_product(op: Op, builder: Builder) -> Op:
    """The operands stay in half precision, in which such a device multiplies many times as fast."""
    left, right = op.operands
    result = op.result.with_type(tensor("float32", op.result.tensor.shape, op.result.tensor.device))
    if op.name == "aten.linear.default":
        flipped = replace(right.tensor, shape=right.tensor.shape[::-1], strides=right.tensor.strides[::-1])
        right = builder.call(PERMUTE, flipped, right, (1, 0))
    if left.tensor.rank == 2:
        return Op(_WIDE_PRODUCT, (left, right, _FLOAT32), {}, (result,), op.source)
    type_ = left.tensor
    rows, device = product(type_.shape[:-1]), type_.device
    matrix = tensor(type_.dtype, (rows, type_.shape[-1]), device)
    if not type_.is_contiguous:
        packed = tensor(type_.dtype, type_.shape, device)
        left = builder.call("aten.clone.default", packed, left, memory_format=Name("contiguous_format"))
    left = builder.call(RESHAPE, matrix, left, matrix.shape)
    flat = builder.call(
        _WIDE_PRODUCT, tensor("float32", (rows, right.tensor.shape[1]), device), left, right, _FLOAT32
    )
    return Op(RESHAPE, (flat, result.tensor.shape), {}, (result,), op.source)


def _names_half(argument: Argument) -> bool:
    return isinstance(argument, Name) and argument.text in HALF
