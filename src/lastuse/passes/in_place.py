"""Write results over operands that die there. Run it last: it ties operations to their order."""

from __future__ import annotations

from lastuse.analysis.liveness import Liveness
from lastuse.ir.nodes import Block, map_blocks
from lastuse.ir.operators import Operators


def reuse_in_place(block: Block, operators: Operators) -> Block:
    overwrites = Liveness(block, operators).overwrites
    return block.with_ops(
        operators.overwrite(op, overwrites[position])
        if position in overwrites
        else map_blocks(op, lambda inner: reuse_in_place(inner, operators))
        for position, op in enumerate(block.ops)
    )
