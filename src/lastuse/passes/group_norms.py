"""Give group norm's kernels the dense layout that they assume without checking.

They read their tensors as dense, with the channels first or last according to the input's strides. Torch
calls `contiguous` before them, but where that changed nothing a capture has no trace of it. A tile, or a
result whose real strides are not those of its type, would then be misread.

For example,

    def @main(%x: Tensor[(2, 4, 8), float32]) {
      let (%y: Tensor[(2, 4, 8), float32], %mean: Tensor[(2, 2), float32], %rstd: Tensor[(2, 2), float32]) =
          aten.native_group_norm.default(%x, none, none, 2, 4, 8, 2, 1e-05);
      %y
    }

becomes

      let %contiguous: Tensor[(2, 4, 8), float32] = aten.contiguous.default(%x);
      let (%y: ...) = aten.native_group_norm.default(%contiguous, none, none, 2, 4, 8, 2, 1e-05);
      %y
"""

from __future__ import annotations

from lastuse.ir.builder import Builder
from lastuse.ir.nodes import Block, Op, Var, map_blocks
from lastuse.ir.types import channels_last, tensor
from lastuse.passes.views import permuted

# The position of the input. What comes before it, the gradient, must lie as it does.
_INPUTS = {"aten.native_group_norm.default": 0, "aten.native_group_norm_backward.default": 1}


def lay_out_group_norms(block: Block) -> Block:
    """Make the input and gradient of each group norm contiguous, or channels-last if they were."""
    ops: list[Op] = []
    for op in block.ops:
        if op.blocks:
            op = map_blocks(op, lay_out_group_norms)
        elif op.name in _INPUTS:
            data = op.args[_INPUTS[op.name]].tensor
            lay_out = _channels_last if data.rank in (4, 5) and data.order[-1] == 1 else _contiguous
            for position in range(_INPUTS[op.name] + 1):
                op = op.with_arg(position, lay_out(Builder(op.source, ops), op.args[position]))
        ops.append(op)
    return block.with_ops(ops)


def _contiguous(builder: Builder, var: Var) -> Var:
    type_ = var.tensor
    return builder.call("aten.contiguous.default", tensor(type_.dtype, type_.shape, type_.device), var)


def _channels_last(builder: Builder, var: Var) -> Var:
    """Copy a tensor to channels-last if need be, and view it to reset its strides.

    The stride of a batch of one reaches no element, but the kernels choose their layout by it.
    """
    order = channels_last(var.tensor.rank)
    packed = _contiguous(builder, permuted(builder, var, order))
    viewed = builder.call("aten.view_as.default", packed.type, packed, packed)
    return permuted(builder, viewed, tuple(map(order.index, range(len(order)))))
