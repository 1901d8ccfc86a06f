"""Replace `x[mask]` by masked arithmetic on all rows, if everything computed from it ends in sums.

`x[mask]` has a size that depends on data, so it ends every loop over the rows of `x`, and `x` is held whole.
Here the other rows become zeros, go through the same calls, and are left out of each sum. That is worth it
only where `x` is large, and those calls are cheap beside it: none may be a product, or make anything larger.

For example,

    def @main(%x: Tensor[(64, 8), float32], %mask: Tensor[(64,), bool]) {
      let %wide: Tensor[(64, 8), float32] = aten.sin.default(%x);
      let %kept: Tensor[(u0, 8), float32] = aten.index.Tensor(%wide, [%mask]);
      let %exp: Tensor[(u0, 8), float32] = aten.exp.default(%kept);
      let %total: Tensor[(), float32] = aten.sum.default(%exp);
      %total
    }

becomes

      ...
      let %masked_fill: Tensor[(64, 8), float32] = aten.masked_fill.Scalar(%wide, %logical_not, 0);
      let %exp: Tensor[(64, 8), float32] = aten.exp.default(%masked_fill);
      ...
      let %masked_fill_1: Tensor[(64, 8), float32] = aten.masked_fill.Scalar(%exp, %logical_not_1, 0);
      let %total: Tensor[(), float32] = aten.sum.default(%masked_fill_1);
      ...
"""

from __future__ import annotations

from dataclasses import replace

from lastuse.analysis.aliases import aliases_in
from lastuse.analysis.profile import bytes_of
from lastuse.ir.nodes import Block, Name, Op, Var
from lastuse.ir.operators import SUM, Axis, Operators
from lastuse.ir.sizes import Size, Sizes, depends_on_data, evaluate, is_symbol, symbols_of
from lastuse.ir.types import INT, tensor
from lastuse.passes.arithmetic import Arithmetic
from lastuse.passes.counts import SIZE, has_count
from lastuse.passes.slices import on_any_rows

_LARGE_SHARE = 8  # `x` is large if it is more than one such part of the block's largest tensor
_SUMS = ("aten.sum.default", "aten.sum.dim_IntList")
# Calls that sum over labels, with the arguments that are the labels and the label to ignore.
_OVER_LABELS = {"nll_loss": (1, 4), "nll_loss_nd": (1, 4), "nll_loss_forward": (1, 4), "total_weight": (0, 2)}
# These would raise an error for a row of zeros.
_CHECK_VALUES = (
    "aten.linalg_",
    "aten.floor_divide.",
    "aten.remainder.",
    "aten.fmod.",
    "aten.div.Tensor_mode",
)


class _MustCompact(Exception):
    """The signal that some operation needs the selected rows gathered."""


def leave_rows_in_place(block: Block, operators: Operators, sizes: Sizes) -> Block:
    """Rewrite each boolean selection of a large tensor for which that is possible."""
    selections = [(op.args[0], mask) for op in block.ops if (mask := _selecting_mask(op))]
    if not selections:
        return block
    made = {var: bytes_of(var, sizes) for op in block.ops for var in op.results}
    largest = max((size for var, size in made.items() if not has_count(var)), default=0)
    for mask in dict.fromkeys(
        mask for data, mask in selections if made.get(data, 0) * _LARGE_SHARE > largest
    ):
        try:
            block = _Masker(block, operators, sizes, mask).run()
        except _MustCompact:
            continue
    return block


def _selecting_mask(op: Op) -> Var | None:
    """The mask of `x[mask]`, if that covers the leading dimensions of `x`."""
    if op.name not in ("aten.index.Tensor", "aten.masked_select.default") or not has_count(op.result):
        return None
    mask = _leading_mask(op)
    return mask if mask and is_symbol(op.result.tensor.shape[0]) else None


def _leading_mask(op: Op) -> Var | None:
    data, given = op.args[0].tensor, op.args[1]
    mask, *others = given if isinstance(given, tuple) else (given,)
    if others or mask is None or mask.tensor.dtype != "bool" or data.depends_on_data:
        return None
    covered = data.shape[: mask.tensor.rank] if isinstance(given, tuple) else data.shape
    return mask if covered == mask.tensor.shape and covered and 0 not in covered else None


class _Masker:
    """The rewrite of all that follows from one mask."""

    def __init__(self, block: Block, operators: Operators, sizes: Sizes, mask: Var) -> None:
        self._block, self._operators, self._sizes, self._mask = block, operators, sizes, mask
        self._aliases = aliases_in(block, operators)
        selected = [op for op in block.ops if _selecting_mask(op) is mask]
        self._counts = {op.result.tensor.shape[0] for op in selected}
        self._names = {name for size in self._counts for name in symbols_of(size)}
        self._most_elements = max(self._elements(op.args[0]) for op in selected)
        self._whole: dict[Var, Var] = {}  # for each value with selected rows, the one with all rows

    def run(self) -> Block:
        if any(map(self._is_selected, self._block.returned)) or not self._aliases.is_plain(self._mask):
            raise _MustCompact
        ops: list[Op] = []
        for op in self._block.ops:
            touched = list(filter(self._is_selected, (*op.uses, *op.results)))
            if not touched:
                ops.append(op)
            elif op.is_kernel and all(map(self._aliases.is_plain, touched)):
                self._rewrite(op, Arithmetic(op.source, ops))
            else:
                raise _MustCompact
        return self._block.with_ops(ops)

    def _is_selected(self, var: Var) -> bool:
        return has_count(var) and any(symbols_of(size) & self._names for size in var.tensor.shape)

    def _elements(self, var: Var) -> int:
        return evaluate(var.tensor.numel, self._sizes)

    def _row_dim(self, var: Var) -> int | None:
        if not self._is_selected(var):
            return None
        dim, *others = (dim for dim, size in enumerate(var.tensor.shape) if depends_on_data(size))
        if others or var.tensor.shape[dim] not in self._counts:
            raise _MustCompact
        return dim

    def _shape(self, var: Var) -> tuple[Size, ...]:
        dim = self._row_dim(var)
        return tuple(
            self._mask.tensor.numel if at == dim else size for at, size in enumerate(var.tensor.shape)
        )

    def _all_rows(self, var: Var) -> Var:
        if self._is_selected(var) and var not in self._whole:
            raise _MustCompact
        return self._whole.get(var, var)

    def _masked(self, math: Arithmetic, var: Var, rows: Var, filler: int = 0) -> Var:
        """`rows`, which are all those of `var`, with `filler` where they are not selected."""
        dim = self._row_dim(var)
        mask = math.view(
            self._mask, tuple(size if at == dim else 1 for at, size in enumerate(self._shape(var)))
        )
        return math.map("masked_fill.Scalar", rows, math.map("logical_not.default", mask), filler)

    def _rewrite(self, op: Op, math: Arithmetic) -> None:
        name = op.name.split(".")[1]
        if _selecting_mask(op) is self._mask:
            self._whole[op.result] = self._masked(
                math, op.result, math.view(op.args[0], self._shape(op.result))
            )
        elif op.name == SIZE and op.args[0].tensor.shape[op.args[1]] in self._counts:
            total = math.call(
                _SUMS[0], tensor("int64", (), self._mask.tensor.device), self._mask, dtype=Name("int64")
            )
            math.define(op.result, "py.int", math.call("aten._local_scalar_dense.default", INT, total))
        elif name in ("index_put", "masked_scatter") and _leading_mask(op) is self._mask:
            self._put_back(op, math)
        elif name.startswith("new_") and self._is_selected(
            op.args[0]
        ):  # it takes only the dtype and the device
            blank = op.with_arg(
                0, math.allocate(Var("element", replace(op.args[0].tensor, shape=(), strides=())))
            )
            if self._is_selected(op.result):
                self._rewrite(blank, math)
            else:
                math.ops.append(blank)
        else:
            axis = self._axis(op)
            operands = {var: self._all_rows(var) for var in op.operands}
            if SUM in axis.results and op.name in _SUMS:
                operands[op.args[0]] = self._masked(math, op.args[0], operands[op.args[0]])
            elif SUM in axis.results and name in _OVER_LABELS:
                labels, ignored = (op.args[place] for place in _OVER_LABELS[name])
                operands[labels] = self._masked(
                    math, labels, math.convert(operands[labels], "int64"), ignored
                )
            elif any(isinstance(part, str) for part in axis.results):
                raise _MustCompact
            call = op.with_operands(
                map(operands.__getitem__, op.operands), tuple(map(self._result, op.results))
            )
            calls = on_any_rows(call, axis, self._operators)
            if calls is None:
                raise _MustCompact
            math.ops += calls

    def _axis(self, op: Op) -> Axis:
        """The axis along the selected rows. A call that can also be summed over tiles is a product."""
        operands, results = tuple(map(self._row_dim, op.operands)), tuple(map(self._row_dim, op.results))
        axes = self._operators.axes(op)
        is_product = len(op.operands) > 1 and any(
            SUM in axis.results and axis.operands != operands for axis in axes
        )
        if not (is_product or op.name.startswith(_CHECK_VALUES)):
            for axis in axes:
                cut = tuple(dim if isinstance(dim, int) else None for dim in axis.results)
                if (axis.operands, cut) == (operands, results) and axis.window is None and axis.results:
                    return axis
        raise _MustCompact

    def _result(self, var: Var) -> Var:
        if self._is_selected(var):
            type_ = var.tensor
            self._whole[var] = var.with_type(tensor(type_.dtype, self._shape(var), type_.device, type_.order))
            if self._elements(self._whole[var]) > self._most_elements:
                raise _MustCompact
        return self._whole.get(var, var)

    def _put_back(self, op: Op, math: Arithmetic) -> None:
        base, values = op.args[0], op.args[2]
        shape, rank = base.tensor.shape, self._mask.tensor.rank
        if self._row_dim(values) != 0 or values.tensor.shape[1:] != shape[rank:]:
            raise _MustCompact
        rows = math.view(self._all_rows(values), shape)
        if len(op.args) > 3 and op.args[3]:
            rows = math.map("add.Tensor", rows, base)
        mask = math.view(self._mask, (*shape[:rank], *[1] * (len(shape) - rank)))
        math.ops.append(replace(op, name="aten.where.self", args=(mask, rows, base), kwargs={}))
