"""Give each use of a work buffer a tensor of its own, which later passes can tile and free.

A work buffer is allocated once and overwritten again and again, as in a chunked loss. The rewrite is valid if
all that is read of the buffer comes through the view that was last overwritten whole.

For example,

    def @main(%x: Tensor[(8, 4), float32], %w: Tensor[(4, 99), float32]) {
      let %buffer: Tensor[(64, 99), float32] = aten.empty.memory_format([64, 99]);
      let %part: Tensor[(8, 99), float32] = aten.narrow.default(%buffer, 0, 0, 8);
      aten.mm.out(%x, %w, out=%part);
      let %total: Tensor[(), float32] = aten.sum.default(%part);
      %total
    }

becomes

      let %part: Tensor[(8, 99), float32] = aten.mm.default(%x, %w);
      let %total: Tensor[(), float32] = aten.sum.default(%part);
      %total
"""

from __future__ import annotations

from lastuse.analysis.aliases import Aliases, aliases_in
from lastuse.ir.builder import Builder, dense
from lastuse.ir.nodes import Block, Name, Op, Var
from lastuse.ir.operators import Operators

_PRODUCTS = {f"aten.{name}.out": f"aten.{name}.default" for name in ("mm", "bmm", "addmm")}
_COPY = "aten.copy_.default"
_SLICES = ("aten.slice.Tensor", "aten.narrow.default", "aten.select.int", "aten.alias.default")


def split_work_buffers(block: Block, operators: Operators) -> Block:
    """Replace the `out=` products and copies into each work buffer by calls that allocate."""
    if not any(op.name in _PRODUCTS for op in block.ops):
        return block
    aliases = aliases_in(block, operators)
    buffers = _work_buffers(block, aliases)
    renamed: dict[Var, Var] = {}
    ops: list[Op] = []
    for op in block.ops:
        target = _overwritten(op)
        if target is not None and aliases.roots(target)[0] in buffers:
            renamed[target] = _made_anew(op.substitute(renamed), target, Builder(op.source, ops))
        else:
            ops.append(op.substitute(renamed))
    return block.with_ops(ops)


def _overwritten(op: Op) -> Var | None:
    """The tensor that a call sets whole, whatever it held."""
    target = op.kwargs["out"] if op.name in _PRODUCTS else op.args[0] if op.name == _COPY else None
    if target is None or op.results or op.operands.count(target) > 1 or target.tensor.depends_on_data:
        return None
    source = (op.args[1] if op.name == _COPY else op.args[0]).type
    is_alike = getattr(source, "device", None) == target.tensor.device and (
        source.shape == target.tensor.shape if op.name == _COPY else source.dtype == target.tensor.dtype
    )
    return target if is_alike and target.tensor.order == tuple(range(target.tensor.rank)) else None


def _work_buffers(block: Block, aliases: Aliases) -> set[Var]:
    """The roots that a product is written into, and of which nothing older than the last write is read."""
    products = (op for op in block.ops if op.name in _PRODUCTS)
    written = set(aliases.roots_of([op.kwargs["out"] for op in products]))
    made = {var for op in block.ops for var in op.results}
    found = {root for root in written & made if not aliases.has_escaped(root)}
    found -= set(aliases.roots_of(block.returned))
    slices = set(found)  # each a buffer or a part of one, in which no element comes twice
    current: dict[Var, set[Var]] = {root: set() for root in found}  # the last target and later views of it
    for op, facts in zip(block.ops, aliases.facts, strict=True):
        target = _overwritten(op)
        for var in op.uses:
            for root in found.intersection(aliases.roots(var)):
                if facts.is_view and var in facts.views:
                    slices.update(op.results if op.name in _SLICES and var in slices else ())
                    current[root].update(op.results if var in current[root] else ())
                elif var not in (slices if var is target else current[root]):
                    found.discard(root)
        if target is not None and (root := aliases.roots(target)[0]) in found:
            current[root] = {target}
    return found


def _made_anew(op: Op, target: Var, builder: Builder) -> Var:
    fresh = target.with_type(dense(target.tensor))
    if op.name == _COPY:
        options = {"dtype": Name(target.tensor.dtype), "memory_format": Name("contiguous_format")}
        return builder.define(fresh, "aten._to_copy.default", op.args[1], **options)
    options = {key: value for key, value in op.kwargs.items() if key != "out"}
    return builder.define(fresh, _PRODUCTS[op.name], *op.args, **options)
