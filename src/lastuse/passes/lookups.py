"""Hoist a lookup through the operations that made its table, so that only the rows it reads are computed.

An operation that changes some rows of a table, such as `index_copy`, runs on a short table instead. That has
the rows which are read, and one spare row which takes the changes to all others. The same serves backward,
where the gradient of the changed rows is a lookup in the table's gradient.

For example,

    def @main(%weight: Tensor[(9999, 64), float32], %ids: Tensor[(4,), int64]) {
      let %table: Tensor[(9999, 64), float32] = aten.mul.Tensor(%weight, 8);
      let %found: Tensor[(4, 64), float32] = aten.embedding.default(%table, %ids, -1, false, false);
      %found
    }

becomes

      ...
      let %embedding: Tensor[(4, 64), float32] =
          aten.embedding.default(%weight, %index_select, -1, false, false);
      let %table: Tensor[(4, 64), float32] = aten.mul.Tensor(%embedding, 8);
      ...
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from lastuse.analysis.aliases import aliases_in
from lastuse.analysis.profile import bytes_of
from lastuse.ir.builder import Builder, dense, resized
from lastuse.ir.nodes import Block, Name, Op, Var, variables
from lastuse.ir.operators import Operators
from lastuse.ir.sizes import Size, Sizes, normal
from lastuse.ir.types import tensor
from lastuse.passes.dead_code import remove_dead_code
from lastuse.passes.slices import axis_along, on_any_rows

_LEAST_BYTES = 1 << 20  # of a table that is worth the trouble
_DEEPEST = 16
_INDEX, _INDEX_PUT = "aten.index.Tensor", "aten.index_put.default"
_GRADIENT = "aten.embedding_dense_backward.default"
_FILL = "aten.index_fill.int_Scalar"
_UPDATES = ("aten.index_copy.default", "aten.index_add.default", _FILL)


class _Indexing(NamedTuple):
    """The dimension of a table that an operation indexes, and the indices."""

    dim: int
    indices: Var
    wraps: bool = False  # negative indices count from the end


def hoist_lookups(block: Block, operators: Operators, sizes: Sizes) -> Block:
    """Rewrite each lookup that reads at most half of a large temporary table."""
    if not any(map(_lookup, block.ops)):
        return block
    hoister, ops = _LookupHoister(block, operators, sizes), list[Op]()
    for position, op in enumerate(block.ops):
        ops += hoister.rewritten(position) or [op]
    return block if len(ops) == len(block.ops) else remove_dead_code(block.with_ops(ops), operators)


def _lookup(op: Op) -> _Indexing | None:
    """How a call reads rows of its first operand, if that is all it does."""
    if op.name == "aten.embedding.default":
        return _Indexing(0, op.args[1])
    if op.name == "aten.index_select.default" and op.result.tensor.rank:
        return _Indexing(op.args[1] % op.result.tensor.rank, op.args[2])
    return _by_one_index(op) if op.name == _INDEX else None


def _update(op: Op) -> _Indexing | None:
    """How a call changes rows of its first operand, or of zeros."""
    if op.name in _UPDATES and op.args[2].tensor.rank == 1 and op.result.tensor.rank:
        return _Indexing(op.args[1] % op.result.tensor.rank, op.args[2], wraps=op.name == _FILL)
    if op.name == _GRADIENT:
        return _Indexing(0, op.args[1])
    return _by_one_index(op) if op.name == _INDEX_PUT else None


def _by_one_index(op: Op) -> _Indexing | None:
    indices, *others = variables(op.args[1])
    if others or indices.tensor.dtype in ("bool", "uint8"):
        return None
    is_beside = indices.tensor.device == op.result.tensor.device
    return _Indexing(op.args[1].index(indices), indices, wraps=True) if is_beside else None


class _LookupHoister:
    """The rewriter of one block's lookups. The operations that it emits for a lookup take its place."""

    def __init__(self, block: Block, operators: Operators, sizes: Sizes) -> None:
        self._ops, self._operators, self._sizes = block.ops, operators, sizes
        self._aliases, self._returned = aliases_in(block, operators), set(block.returned)
        self._producers = {var: at for at, op in enumerate(block.ops) for var in op.results}
        self._readers: dict[Var, list[Op]] = defaultdict(list)
        for op in block.ops:
            for var in op.uses:
                self._readers[var].append(op)

    def rewritten(self, position: int) -> list[Op]:
        """Return the operations that replace the one at `position`, or none if it stays."""
        op = self._ops[position]
        lookup = _lookup(op)
        if lookup is None or not op.result.tensor.is_contiguous or not self._is_mostly_unread(op.args[0]):
            return []
        self._position, self._builder = position, Builder(op.source)
        rows = self._made_anew(op.args[0], lookup.dim, self._checked(lookup, op.args[0]), depth=0)
        if rows is None:
            return []
        type_, call = op.result.tensor, self._builder.call
        rows = call("aten.contiguous.default", tensor(type_.dtype, rows.tensor.shape, type_.device), rows)
        shaped = call("aten.reshape.default", type_, rows, type_.shape)
        self._builder.define(op.result, "aten.clone.default", shaped)
        return self._builder.ops

    def _is_mostly_unread(self, table: Var) -> bool:
        """Whether it is a large temporary of which lookups alone read at most half."""
        readers, is_made = self._readers[table], self._producers.keys() >= set(self._aliases.roots(table))
        if not is_made or any(op.depends_on_data or not _lookup(op) for op in readers):
            return False
        read, size = sum(bytes_of(op.result, self._sizes) for op in readers), bytes_of(table, self._sizes)
        return all(op.args[0] is table for op in readers) and size >= max(_LEAST_BYTES, 2 * read)

    def _made_anew(self, var: Var, dim: int, rows: Var, depth: int) -> Var | None:
        """Recompute these rows of `var` from rows of its operands, or return None if that is impossible."""
        position = self._producers.get(var)
        if position is None or depth > _DEEPEST or var in self._returned or not self._can_move(position):
            return None
        op = self._ops[position]
        if (update := _update(op)) and update.dim == dim:
            return self._updated(op, update, rows, depth)
        if (axis := axis_along(op, dim, self._operators)) is None:
            return None
        pairs = zip(op.operands, axis.operands, strict=True)
        operands = [item if cut is None else self._rows(item, cut, rows, depth) for item, cut in pairs]
        is_view = self._aliases.facts[position].is_view
        result = var.with_type(resized(var.tensor, dim, rows.tensor.numel, is_view))
        calls = on_any_rows(op.with_operands(operands, (result,)), axis, self._operators)
        self._builder.ops += calls or ()
        return result if calls else None

    def _can_move(self, position: int) -> bool:
        """Whether the call gives the same at the lookup as where it stands."""
        op, aliases = self._ops[position], self._aliases
        if not op.is_kernel or op.unpack or op.depends_on_data or not aliases.facts[position].is_pure:
            return False
        roots = aliases.roots_of((*op.operands, *op.results))
        writers = (at for root in roots for at in aliases.writers.get(root, ()))
        is_changed = any(position < at < self._position for at in writers)
        return not is_changed and not any(map(aliases.has_escaped, roots))

    def _rows(self, var: Var, dim: int, rows: Var, depth: int) -> Var:
        made = self._made_anew(var, dim, rows, depth + 1) if len(self._readers[var]) == 1 else None
        return made or self._selected(var, dim, rows)

    def _selected(self, var: Var, dim: int, rows: Var) -> Var:
        shape = resized(var.tensor, dim, rows.tensor.numel).shape
        type_ = tensor(var.tensor.dtype, shape, var.tensor.device)
        if dim == 0 and type_.rank == 2:  # this form can read rows from a file
            return self._builder.call("aten.embedding.default", type_, var, rows, -1, False, False)
        return self._builder.call("aten.index_select.default", type_, var, dim, rows)

    def _updated(self, op: Op, update: _Indexing, rows: Var, depth: int) -> Var:
        """Compute these rows of an update's result, by way of the short table."""
        table, spare = op.result.tensor, rows.tensor.numel
        slots = self._slots(rows, table.shape[update.dim])
        short = op.result.with_type(resized(table, update.dim, spare + 1))
        if op.name == _GRADIENT:
            self._short_gradient(op, slots, spare, short)
        else:
            longer = resized(rows.tensor, 0, spare + 1)
            with_spare = self._builder.call("aten.constant_pad_nd.default", longer, rows, (0, 1), 0)
            base = self._rows(op.args[0], update.dim, with_spare, depth)
            operands = [base, self._looked_up(slots, update), *op.operands[2:]]
            self._builder.ops.append(op.with_operands(operands, (short,)))
        return self._selected(short, update.dim, self._looked_up(slots, _Indexing(0, rows)))

    def _slots(self, rows: Var, size: Size) -> Var:
        """For each of `size` rows, a position that it has among `rows`; their number for those not there."""
        count, type_ = rows.tensor.numel, resized(rows.tensor, 0, size)
        options = {"dtype": Name("int64"), "device": type_.device}
        unread = self._builder.call("aten.full.default", type_, (size,), count, **options)
        return self._builder.call(
            _INDEX_PUT, type_, unread, (rows,), self._arange(count, type_.device), False
        )

    def _short_gradient(self, op: Op, slots: Var, spare: Size, short: Var) -> None:
        """An embedding's gradient for the rows that have `slots`. The padding's goes to the `spare` row."""
        gradient, ids, _, padding, by_frequency = op.args
        targets = self._looked_up(slots, _Indexing(0, ids, wraps=True))
        if padding >= 0:
            is_padding = self._builder.call("aten.eq.Scalar", dense(ids.tensor, "bool"), ids, padding)
            targets = self._builder.call("aten.masked_fill.Scalar", targets.type, targets, is_padding, spare)
        self._builder.define(short, _GRADIENT, gradient, targets, normal(spare + 1), -1, by_frequency)

    def _checked(self, lookup: _Indexing, table: Var) -> Var:
        """The rows that a lookup reads, in one list. An index that is out of range still raises its error."""
        flat = tensor(lookup.indices.tensor.dtype, (lookup.indices.tensor.numel,), table.tensor.device)
        indices = self._builder.call("aten.reshape.default", flat, lookup.indices, flat.shape)
        every_row = self._arange(table.tensor.shape[lookup.dim], table.tensor.device)
        return self._looked_up(every_row, lookup._replace(indices=indices))

    def _looked_up(self, integers: Var, lookup: _Indexing) -> Var:
        type_ = dense(lookup.indices.tensor, "int64")
        if lookup.wraps:
            return self._builder.call(_INDEX, type_, integers, (lookup.indices,))
        return self._builder.call("aten.index_select.default", type_, integers, 0, lookup.indices)

    def _arange(self, count: Size, device: str) -> Var:
        return self._builder.call(
            "aten.arange.default",
            tensor("int64", (count,), device),
            count,
            dtype=Name("int64"),
            device=device,
        )
