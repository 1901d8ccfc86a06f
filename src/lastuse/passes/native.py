"""Bring in the native kernels, once the budget search has settled the size of every tile."""

from __future__ import annotations

from lastuse.analysis.profile import iteration
from lastuse.ir.nodes import Block, Op, map_blocks
from lastuse.ir.operators import Operators
from lastuse.ir.sizes import Sizes, evaluate
from lastuse.passes.fuse import fuse
from lastuse.passes.products import Native, choose_products


def use_native_kernels(block: Block, operators: Operators, sizes: Sizes, native: Native) -> Block:
    def inside(op: Op) -> Op:
        inner = sizes
        if op.name == "for":
            inner = iteration(op, sizes, min(evaluate(arg, sizes) for arg in op.args))
        return map_blocks(op, lambda body: use_native_kernels(body, operators, inner, native))

    block = choose_products(block.with_ops(map(inside, block.ops)), operators, sizes, native)
    return fuse(block, operators, sizes)
