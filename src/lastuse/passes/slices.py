"""Move slices up through the operations that made their operand, so that unused rows are never computed.

With `exact`, only integer and boolean values shrink: a floating-point kernel may round differently on
fewer rows. A small view that is returned is copied, so that it does not keep a large base alive.

For example,

    def @main(%hidden: Tensor[(512, 64), float32], %head: Tensor[(999, 64), float32]) {
      let %logits: Tensor[(512, 999), float32] = aten.linear.default(%hidden, %head, none);
      let %last: Tensor[(999,), float32] = aten.select.int(%logits, 0, -1);
      %last
    }

becomes

      let %hidden_1: Tensor[(1, 64), float32] = aten.narrow.default(%hidden, 0, 511, 1);
      let %logits: Tensor[(1, 999), float32] = aten.linear.default(%hidden_1, %head, none);
      let %last: Tensor[(999,), float32] = aten.select.int(%logits, 0, 0);
      %last
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from lastuse.analysis.aliases import Aliases, aliases_in
from lastuse.analysis.profile import bytes_of
from lastuse.ir.builder import Builder, dense, narrowed, resized
from lastuse.ir.nodes import Block, Op, Var, map_variables
from lastuse.ir.operators import Axis, Operators
from lastuse.ir.sizes import Size, Sizes, normal, same
from lastuse.ir.types import TensorType


class _Rows(NamedTuple):
    """A range along one dimension of a tensor."""

    dim: int
    start: Size
    length: Size


def hoist_slices(block: Block, operators: Operators, exact: bool) -> Block:
    """Compute only the rows of a value that are read, if all its readers take the same ones."""
    aliases = aliases_in(block, operators)
    plans = _plan(block, aliases, operators, exact)
    if not plans:
        return block
    parts: dict[Var, Var] = {}  # the rows that were made, in place of the whole
    ops: list[Op] = []
    for position, op in enumerate(block.ops):
        builder = Builder(op.source, ops)
        if position in plans:
            axis, rows = plans[position]
            operands = [
                var if dim is None else parts.get(var) or narrowed(builder, var, dim, rows.start, rows.length)
                for var, dim in zip(op.operands, axis.operands, strict=True)
            ]
            view = aliases.facts[position].is_view
            parts[op.result] = op.result.with_type(resized(op.result.tensor, rows.dim, rows.length, view))
            ops += operators.resize(op.with_operands(operands, (parts[op.result],)), axis, rows.start)
        elif (rows_read := _sliced_rows(op)) and op.args[0] in parts:
            name = "aten.select.int" if op.name == "aten.select.int" else "aten.alias.default"
            args = (parts[op.args[0]], rows_read.dim, 0)[: 3 if name == op.name else 1]
            ops.append(replace(op, name=name, args=args))
        else:
            ops.append(op)
    return block.with_ops(ops)


def _plan(block: Block, aliases: Aliases, operators: Operators, exact: bool) -> dict[int, tuple[Axis, _Rows]]:
    """The operations of which every reader wants the same rows."""
    wanted: dict[Var, _Rows | None] = dict.fromkeys(block.returned)
    plans = {}
    for position in reversed(range(len(block.ops))):
        op = block.ops[position]
        rows = wanted.get(op.result) if op.is_kernel and len(op.results) == 1 and not op.unpack else None
        allowed = rows and not (exact and op.result.tensor.is_floating) and aliases.is_plain(op.result)
        allowed = allowed and aliases.facts[position].is_pure and not op.result.tensor.depends_on_data
        axis = (
            axis_along(op, rows.dim, operators)
            if rows and allowed and all(map(aliases.is_plain, op.operands))
            else None
        )
        demands: list[tuple[Var, _Rows | None]] = [(var, None) for var in op.uses]
        if rows and axis:
            plans[position] = axis, rows
            pairs = zip(op.operands, axis.operands, strict=True)
            demands = [(var, None if dim is None else rows._replace(dim=dim)) for var, dim in pairs]
        elif rows_read := _sliced_rows(op):
            demands = [(op.args[0], rows_read)]
        for var, demand in demands:
            wanted[var] = demand if wanted.get(var, demand) == demand else None
    return plans


def row_axes(op: Op, operators: Operators) -> Iterator[Axis]:
    """Yield the axes along which each row of the results comes from the same row of the operands."""
    for axis in operators.axes(op):
        if (
            axis.results
            and all(isinstance(dim, int) for dim in axis.results)
            and not (axis.window or axis.groups)
        ):
            pairs = zip((*op.results, *op.operands), (*axis.results, *axis.operands), strict=True)
            size, *others = (var.tensor.shape[dim] for var, dim in pairs if isinstance(dim, int))
            if all(same(other, size) for other in others):
                yield axis


def axis_along(op: Op, dim: int, operators: Operators) -> Axis | None:
    """Return the one of `row_axes` that runs along `dim` of the call's only result."""
    return next((axis for axis in row_axes(op, operators) if axis.results == (dim,)), None)


def on_any_rows(call: Op, axis: Axis, operators: Operators) -> Sequence[Op] | None:
    """Adjust a call to run on other rows than its own, or return None if their positions matter.

    They do if `resize` gives any other operation for another start, as for `tril` or a grouped product.
    """
    mended = [operators.resize(call, axis, start) for start in (0, 1)]
    first, second = ([map_variables(op.args, lambda _: None) for op in ops] for ops in mended)
    return mended[0] if first == second else None


def _sliced_rows(op: Op) -> _Rows | None:
    """The rows that a view takes, if they are fewer than all and their place is certain."""
    if (
        op.name not in ("aten.slice.Tensor", "aten.select.int", "aten.narrow.default")
        or len(op.operands) != 1
    ):
        return None
    source = op.args[0].type
    if not isinstance(source, TensorType) or source.depends_on_data or not isinstance(op.args[2] or 0, int):
        return None
    dim, start = op.args[1] % source.rank, op.args[2] or 0
    size, length = source.shape[dim], 1 if op.name == "aten.select.int" else op.result.tensor.shape[dim]
    if (
        (op.name == "aten.slice.Tensor" and op.args[4] != 1)
        or not isinstance(length, int)
        or length in (0, size)
    ):
        return None
    # A slice that starts before the first row is cut short, so it does not start where it says.
    if (
        start < 0
        and op.name == "aten.slice.Tensor"
        and not (-start == length or (isinstance(size, int) and -start <= size))
    ):
        return None
    return _Rows(dim, normal(size + start) if start < 0 else start, length)


def detach_small_results(block: Block, operators: Operators, sizes: Sizes) -> Block:
    """Clone each result that views at most half of its storage, so that the rest can be freed."""
    aliases = aliases_in(block, operators)
    sources = {var: op.source for op in block.ops for var in op.results}
    sharers = Counter(root for var in set(block.returned) for root in aliases.roots(var))
    ops, copies = list(block.ops), {}
    for var in dict.fromkeys(block.returned):
        root, *others = aliases.roots(var) or (var,)
        alone = not others and root in sources and sharers[root] == 1 and not aliases.has_escaped(root)
        if alone and 0 < 2 * bytes_of(var, sizes) <= bytes_of(root, sizes) and 0 not in var.tensor.strides:
            copies[var] = Builder(sources[var], ops).call("aten.clone.default", dense(var.tensor), var)
    return Block(block.params, tuple(ops), Block((), (), block.results).substitute(copies).results)
