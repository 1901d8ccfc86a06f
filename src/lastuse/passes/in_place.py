"""Make calls in-place where an operand dies there. This fixes the order of operations, so it runs last.

For example,

    def @main(%x: Tensor[(8,), float32]) {
      let %a: Tensor[(8,), float32] = aten.sin.default(%x);
      let %b: Tensor[(8,), float32] = aten.relu.default(%a);
      %b
    }

becomes

      let %a: Tensor[(8,), float32] = aten.sin.default(%x);
      let %b: Tensor[(8,), float32] = aten.relu_.default(%a);
      %b
"""

from __future__ import annotations

from lastuse.analysis.liveness import Liveness
from lastuse.ir.nodes import Block, map_blocks
from lastuse.ir.operators import Operators


def reuse_in_place(block: Block, operators: Operators) -> Block:
    """Write each result over a dying operand where liveness allows it, in nested blocks too."""
    overwrites = Liveness(block, operators).overwrites
    return block.with_ops(
        operators.overwrite(op, overwrites[position])
        if position in overwrites
        else map_blocks(op, lambda inner: reuse_in_place(inner, operators))
        for position, op in enumerate(block.ops)
    )
