"""Fetch each input that lives in a file at the point where it is used.

Assumes canonical views, and that nothing but the optimizer writes such an input or sees its layout. Views
stay views of the handle, and every other use gets a fetch of its own, which dies with that use. Of a table
only the rows are read. A product reads its weight itself, and takes half precision as it is.

For example,

    def @main(%ids: Tensor[(4,), int64], %table: Tensor[(999, 8), float32], %scale: Tensor[(8,), float32]) {
      let %rows: Tensor[(4, 8), float32] = aten.embedding.default(%table, %ids, -1, false, false);
      let %y: Tensor[(4, 8), float32] = aten.mul.Tensor(%rows, %scale);
      %y
    }

becomes, if `%table` and `%scale` are stored,

      let %rows: Tensor[(4, 8), float32] = lastuse.read_rows(%table, %ids, float32, false);
      let %scale_1: Tensor[(8,), float32] = lastuse.fetch(%scale, float32);
      let %y: Tensor[(4, 8), float32] = aten.mul.Tensor(%rows, %scale_1);
      %y
"""

from __future__ import annotations

from collections.abc import Mapping

from lastuse.analysis.aliases import Aliases
from lastuse.ir.builder import Builder, dense
from lastuse.ir.cut import CUT
from lastuse.ir.devices import is_host
from lastuse.ir.fetching import (
    FETCH,
    GROUPED_PRODUCT,
    READ,
    READ_ROWS,
    STREAMED_PRODUCT,
    Stored,
)
from lastuse.ir.nodes import Block, Name, Op, Var
from lastuse.ir.operators import Facts
from lastuse.ir.types import tensor
from lastuse.passes.native.formulas import is_float
from lastuse.passes.native.products import as_linear
from lastuse.passes.stage import Pass, PassContext, Stage

_HALVES = ("bfloat16", "float16")
_HANDLE_VIEWS = frozenset(
    """permute t transpose reshape view squeeze unsqueeze alias detach slice narrow select split
    split_with_sizes unbind""".split()
)
_NAMING = ("lastuse.update", CUT)  # they name a parameter for the host or the caller, and do not read it


def fetch_weights(block: Block, stored: Mapping[Var, Stored], context: PassContext) -> Block:
    """Insert a fetch for each use of a `stored` input."""
    step = Pass("fetch_weights", lambda block, context: _Fetcher(block, stored, context).run())
    return Stage("fetch", (step,)).run(block, context)


def is_handle_view(op: Op) -> bool:
    """Return whether the call is a view that can be taken of a stored tensor without reading it."""
    return op.name.startswith("aten.") and op.name.split(".")[1] in _HANDLE_VIEWS


class _Fetcher:
    """One rewrite of a block. `handles` has the stored inputs and the views of them that are met."""

    def __init__(self, block: Block, stored: Mapping[Var, Stored], context: PassContext) -> None:
        self._block, self._context = block, context
        self._aliases = Aliases(block, context.operators)
        self._handles = dict(stored)

    def run(self) -> Block:
        ops: list[Op] = []
        for op, facts in zip(self._block.ops, self._aliases.facts, strict=True):
            builder = Builder(op.source, ops)
            if self._handles.keys().isdisjoint(op.uses) or op.name in _NAMING:
                ops.append(op)
            elif facts.is_view and self._stays_handle(op):
                self._handles.update(dict.fromkeys(op.results, self._handles[op.args[0]]))
                ops.append(op)
            elif not (
                self._by_rows(op, builder) or self._by_groups(op, builder) or self._by_product(op, builder)
            ):
                used = [var for var in op.uses if var in self._handles]
                values = {var: self._value(var, builder, self._must_copy(var, facts)) for var in used}
                ops.append(op.substitute(values))
        return self._block.with_ops(ops)

    def _stays_handle(self, op: Op) -> bool:
        """An expanded weight is fetched before it is expanded, unless the caller gets that view."""
        returned = self._aliases.roots_of(self._block.returned)
        is_plain_view = is_handle_view(op) and op.results[0].tensor.is_static
        return op.args[0] in self._handles and (
            is_plain_view or self._aliases.roots(op.args[0])[0] in returned
        )

    def _must_copy(self, var: Var, facts: Facts | None = None) -> bool:
        """Return whether a weight must be copied and not mapped.

        A mapped window would show a later update, and its alignment is not eager's, which can change bits.
        """
        is_written = any(root in self._aliases.writers for root in self._aliases.roots(var))
        may_escape = facts is not None and bool(facts.escapes or (facts.views and facts.allocates))
        return is_written or may_escape or self._context.exact or not self._handles[var].is_mappable

    def _fetched(self, var: Var, builder: Builder, copies: bool) -> Var:
        """The weight in its file's dtype."""
        dtype = self._handles[var].dtype
        return builder.define(
            Var(var.name, dense(var.tensor, dtype)),
            READ if copies else FETCH,
            var,
            Name(dtype),
            **self._decoding(var),
        )

    def _decoding(self, var: Var) -> dict[str, bool]:
        is_encoded = self._handles[var].encoded_size is not None
        return {"decodes": True} if is_encoded and not is_host(var.tensor.device) else {}

    def _value(self, var: Var, builder: Builder, copies: bool) -> Var:
        """The weight in its own dtype. Widening makes a copy anyway, so it is part of the read."""
        if var not in self._handles:
            return var
        if self._handles[var].dtype == var.tensor.dtype:
            return self._fetched(var, builder, copies)
        return builder.define(Var(var.name, dense(var.tensor)), READ, var, Name(var.tensor.dtype))

    def _by_rows(self, op: Op, builder: Builder) -> bool:
        if op.name == "aten.embedding.default":
            indices = op.args[1]
        elif op.name == "aten.index_select.default" and op.args[1] == 0 and op.args[2].tensor.rank == 1:
            indices = op.args[2]
        elif op.name == "aten.index.Tensor" and len(op.args[1]) == 1:
            (indices,) = op.args[1]
        else:
            return False
        table, made = op.args[0], op.result.tensor
        is_lookup = (
            table in self._handles and indices.tensor.dtype in ("int32", "int64") and table.tensor.rank > 0
        )
        if not is_lookup or indices in self._handles or made != tensor(made.dtype, made.shape, made.device):
            return False
        builder.define(op.result, READ_ROWS, table, indices, Name(made.dtype), op.name == "aten.index.Tensor")
        return True

    def _by_groups(self, op: Op, builder: Builder) -> bool:
        if op.name != "aten._grouped_mm.default" or self._context.exact or len(op.operands) != 3:
            return False
        data, weight, ends = op.operands
        is_plain = (
            data.tensor.rank == 2 and weight.tensor.rank == 3 and op.result.tensor.dtype == data.tensor.dtype
        )
        if (
            not is_plain
            or op.args[2] is not ends
            or [var for var in op.operands if var in self._handles] != [weight]
        ):
            return False
        builder.define(
            op.result,
            GROUPED_PRODUCT,
            data,
            weight,
            ends,
            *self._kernel_for(weight, data),
            **self._decoding(weight),
        )
        return True

    def _by_product(self, op: Op, builder: Builder) -> bool:
        linear = None if self._context.exact else as_linear(op)
        if linear is None or linear.matrix not in self._handles:
            return False
        data = self._value(linear.input, builder, copies=True)
        bias = linear.bias and self._value(linear.bias, builder, copies=True)
        dtype, natively = self._kernel_for(linear.matrix, data)
        args = (data, linear.matrix, bias, dtype, linear.is_transposed, natively)
        builder.define(op.result, STREAMED_PRODUCT, *args)
        return True

    def _kernel_for(self, weight: Var, data: Var) -> tuple[Name, bool]:
        """The dtype in which a product takes its blocks, and whether the native kernel multiplies them."""
        own, in_file, native = weight.tensor.dtype, self._handles[weight].dtype, self._context.native
        natively = native is not None and is_float(data) and native.suits(data, self._context.sizes)
        return Name(in_file if natively and own == "float32" and in_file in _HALVES else own), natively
