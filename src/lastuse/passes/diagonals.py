"""Compute a matrix's diagonal without the matrix, by hoisting it through elementwise calls and products.

Where it can go no further, it becomes a `gather` from each row, and its gradient a `where`. Unlike the view
and its gradient, those can be tiled along the diagonal.

For example,

    def @main(%a: Tensor[(512, 8), float32], %b: Tensor[(8, 512), float32]) {
      let %scores: Tensor[(512, 512), float32] = aten.mm.default(%a, %b);
      let %diagonal: Tensor[(512,), float32] = aten.diagonal_copy.default(%scores, 0, 0, 1);
      %diagonal
    }

becomes

      let %permute: Tensor[(512, 8), float32, strides=(1, 512)] = aten.permute.default(%b, [1, 0]);
      let %mul: Tensor[(512, 8), float32] = aten.mul.Tensor(%a, %permute);
      let %sum: Tensor[(512, 1), float32] = aten.sum.dim_IntList(%mul, [1], true);
      let %diagonal: Tensor[(512,), float32] = aten.reshape.default(%sum, [512]);
      %diagonal
"""

from __future__ import annotations

from collections import Counter

from lastuse.analysis.aliases import aliases_in
from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.operators import Operators
from lastuse.ir.types import TensorType, tensor
from lastuse.passes.arithmetic import Arithmetic
from lastuse.passes.slices import row_axes
from lastuse.passes.views import PERMUTE

_DIAGONALS = ("aten.diagonal.default", "aten.diagonal_copy.default")
_TRACE, _BACKWARD = "aten.trace.default", "aten.diagonal_backward.default"
_PRODUCTS = ("aten.mm.default", "aten.bmm.default", "aten.matmul.default")


def hoist_diagonals(block: Block, operators: Operators) -> Block:
    """Rewrite each main diagonal, trace and diagonal's gradient in the block."""
    if not any(op.name in (*_DIAGONALS, _TRACE, _BACKWARD) for op in block.ops):
        return block
    return _DiagonalHoister(block, operators).run()


class _DiagonalHoister:
    """One rewrite of a block. A diagonal is kept as a column, so that operands keep their rank."""

    def __init__(self, block: Block, operators: Operators) -> None:
        self._block, self._operators, self._aliases = block, operators, aliases_in(block, operators)
        self._producers = {var: op for op in block.ops for var in op.results}
        self._readers = Counter([*(var for op in block.ops for var in op.uses), *block.returned])
        self._returned = self._aliases.roots_of(block.returned)

    def run(self) -> Block:
        ops: list[Op] = []
        for op in self._block.ops:
            math = Arithmetic(op.source, ops)
            if op.name in _DIAGONALS and _is_main(op.args[0], *op.args[1:]) and self._may_copy(op):
                math.give(op.result, self._column(op.args[0], math))
            elif op.name == _TRACE and _is_main(op.args[0], 0, 0, 1) and self._may_copy(op):
                math.give(op.result, math.sum(self._column(op.args[0], math), [0]))
            elif op.name == _BACKWARD and _is_main(op.result, *op.args[2:]):
                _spread(op, math)
            else:
                ops.append(op)
        return self._block.with_ops(ops)

    def _may_copy(self, op: Op) -> bool:
        """A caller who gets the matrix too could tell a copy from a view."""
        matrix, roots = op.args[0], self._aliases.roots(op.args[0])
        is_shared = any(root in self._returned for root in roots) and any(
            var is not op.result and set(roots) & set(self._aliases.roots(var))
            for var in self._block.returned
        )
        is_own = all(root in self._producers for root in roots) and self._aliases.is_plain(matrix)
        return is_own and not is_shared and matrix.tensor.is_floating

    def _column(self, matrix: Var, math: Arithmetic) -> Var:
        """The diagonal of a matrix, or of what broadcasts to one."""
        rows, columns = (1, 1, *matrix.tensor.shape)[-2:]
        if columns == 1:
            return matrix
        shape = (*matrix.tensor.shape[:-2], columns if rows == 1 else rows, 1)
        if rows == 1:
            return math.view(matrix, shape)
        column, op = tensor(matrix.tensor.dtype, shape, matrix.tensor.device), self._producers.get(matrix)
        if (
            op
            and rows == columns
            and self._readers[matrix] == 1
            and (made := self._through(op, column, math))
        ):
            return made
        repeated = TensorType("int64", shape, (*[0] * (len(shape) - 2), 1, 1), column.device)
        places = math.call(
            "aten.expand.default", repeated, math.view(math.arange(rows, column.device), (rows, 1)), shape
        )
        return math.call("aten.gather.default", column, matrix, len(shape) - 1, places)

    def _through(self, op: Op, column: TensorType, math: Arithmetic) -> Var | None:
        """The diagonal of a call's result, made without the rest; None if it cannot be."""
        last = column.rank - 1
        if not op.is_kernel or not all(map(self._aliases.is_plain, op.operands)):
            return None
        if op.name == PERMUTE and op.args[1] == (*range(last - 1), last, last - 1):
            return self._column(op.args[0], math)
        if op.name in _PRODUCTS and all(var.tensor.rank > 1 for var in op.operands):
            terms = math.map("mul.Tensor", math.wide(op.args[0]), math.transposed(math.wide(op.args[1])))
            return math.convert(math.sum(terms, [last]), column.dtype)
        if not self._is_elementwise(op):
            return None
        operands = [
            self._column(var, math) if isinstance(var.type, TensorType) else var for var in op.operands
        ]
        call = op.with_operands(operands, (op.result.with_type(column),))
        if not self._is_elementwise(call):  # a batch norm's vectors, say, only seemed to broadcast
            return None
        math.ops.append(call)
        return call.result

    def _is_elementwise(self, op: Op) -> bool:
        """Whether each dimension comes from the operands that broadcast to it, and no argument is a size."""
        if len(op.results) != 1 or any(isinstance(arg, tuple) for arg in op.args):
            return False
        facts, rank = self._operators.facts(op), op.result.tensor.rank
        passing = {(axis.operands, axis.results) for axis in row_axes(op, self._operators)}
        return (
            facts.is_pure
            and not facts.views
            and op.name.startswith("aten.")
            and all(
                (tuple(_aligned(var, dim - rank) for var in op.operands), (dim,)) in passing
                for dim in range(rank)
            )
        )


def _aligned(var: Var, from_end: int) -> int | None:
    shape = getattr(var.type, "shape", ())
    return len(shape) + from_end if len(shape) >= -from_end and shape[from_end] != 1 else None


def _is_main(matrix: Var, offset: int, first: int, second: int) -> bool:
    """Whether it is the main diagonal of the last two dimensions, and meets each of several rows."""
    type_ = matrix.tensor
    rows, columns = type_.shape[-2:]
    is_last = {first % type_.rank, second % type_.rank} == {type_.rank - 2, type_.rank - 1}
    covers = rows == columns or (type_.is_static and rows < columns)
    return bool(offset == 0 and is_last and covers and rows not in (0, 1) and not type_.depends_on_data)


def _spread(op: Op, math: Arithmetic) -> None:
    gradient, made = op.args[0], op.result.tensor
    rows, columns = (math.arange(size, made.device) for size in made.shape[-2:])
    is_diagonal = math.map("eq.Tensor", math.view(rows, (made.shape[-2], 1)), columns, dtype="bool")
    math.define(
        op.result, "aten.where.ScalarOther", is_diagonal, math.view(gradient, (*made.shape[:-1], 1)), 0
    )
