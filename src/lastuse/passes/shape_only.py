"""Give a call that reads only a tensor's shape an empty placeholder, so that the tensor can die earlier.

For example,

    def @main(%x: Tensor[(64, 64), float32]) {
      let %large: Tensor[(64, 64), float32] = aten.sin.default(%x);
      let %zeros: Tensor[(4,), float32] = aten.new_zeros.default(%large, [4]);
      %zeros
    }

becomes

      let %element: Tensor[(), float32] = lastuse.empty([], [], float32, "cpu");
      let %zeros: Tensor[(4,), float32] = aten.new_zeros.default(%element, [4]);
      %zeros
"""

from __future__ import annotations

from lastuse.analysis.aliases import aliases_in
from lastuse.ir.builder import Builder
from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.operators import Operators
from lastuse.ir.types import TensorType, dense_strides, tensor

# These look at no stride of their operand, so one element, expanded, stands for it.
_ANY_LAYOUT = ("aten.new_", "aten.nll_loss")


def replace_shape_only(block: Block, operators: Operators) -> Block:
    """Replace the temporaries that calls read only for their metadata by uninitialised tensors."""
    aliases = aliases_in(block, operators)
    local = {var for op in block.ops for var in op.results}
    unread = [set(operators.shape_only(op)) if op.is_kernel else set() for op in block.ops]
    last_read = {
        root: position
        for position, op in enumerate(block.ops)
        for place, var in enumerate(op.operands if op.is_kernel else op.uses)
        if place not in unread[position]
        for root in aliases.roots(var)
    }
    last_read.update(dict.fromkeys(aliases.roots_of(block.returned), len(block.ops)))
    ops: list[Op] = []
    for position, op in enumerate(block.ops):
        builder = Builder(op.source, ops)
        operands = list(op.operands)
        for place in (
            unread[position] if not aliases.facts[position].escapes or aliases.facts[position].opaque else ()
        ):
            var = operands[place]
            # While a later call is about to read the tensor anyway, a placeholder would only add to it.
            soon = not _takes_any_layout(op, var) and any(
                position <= last_read.get(root, -1) <= position + 1 for root in aliases.roots(var)
            )
            if local.issuperset(aliases.roots(var)) and not soon and not aliases.facts[position].views:
                operands[place] = _placeholder(var, op, builder)
        ops.append(op.with_operands(operands) if unread[position] else op)
    return block.with_ops(ops)


def _takes_any_layout(op: Op, var: Var) -> bool:
    is_contiguous = isinstance(var.type, TensorType) and var.type.is_contiguous
    return op.name.startswith(_ANY_LAYOUT) or (is_contiguous and op.name.endswith("_like.default"))


def _placeholder(var: Var, op: Op, builder: Builder) -> Var:
    type_ = var.type
    if not isinstance(type_, TensorType):
        return var
    if op.name.startswith("aten.new_"):
        return builder.allocate(Var("element", tensor(type_.dtype, (), type_.device)))
    if type_.depends_on_data:
        return var
    if _takes_any_layout(op, var):
        element = builder.allocate(Var("element", tensor(type_.dtype, (), type_.device)))
        expanded = TensorType(type_.dtype, type_.shape, (0,) * type_.rank, type_.device)
        return builder.call("aten.expand.default", expanded, element, type_.shape)
    if not type_.has_strides(dense_strides(type_.shape, type_.order)):
        return var
    return builder.allocate(Var(f"{var.name}_shape", type_))
