"""Run attention's backward in float32, on a CPU that cannot multiply in half precision.

There ATen's kernel is many times as slow in half precision. The pass comes before the budget search, which
can then tile the copies by head.

For example,

    def @main(%x: Tensor[(1, 1, 8, 4), float16], %sums: Tensor[(1, 1, 8), float32]) {
      let (%q: Tensor[(1, 1, 8, 4), float16], %k: Tensor[(1, 1, 8, 4), float16],
           %v: Tensor[(1, 1, 8, 4), float16]) =
          aten._scaled_dot_product_flash_attention_for_cpu_backward.default(
              %x, %x, %x, %x, %x, %sums, 0.0, true);
      %q
    }

becomes

      let %x_1: Tensor[(1, 1, 8, 4), float32] = aten._to_copy.default(%x, dtype=float32);
      let (%q: Tensor[(1, 1, 8, 4), float32], ...) =
          aten._scaled_dot_product_flash_attention_for_cpu_backward.default(%x_1, ...);
      let %q_1: Tensor[(1, 1, 8, 4), float16] = aten._to_copy.default(%q, dtype=float16);
      %q_1
"""

from __future__ import annotations

from lastuse.analysis.splits import is_half
from lastuse.ir.attention import ON_CPU_BACKWARD
from lastuse.ir.builder import Builder
from lastuse.ir.nodes import Block, Op
from lastuse.ir.operators import Operators
from lastuse.passes.native.products import Native
from lastuse.passes.precision import converted, widened


def widen_attention(block: Block, operators: Operators, native: Native | None) -> Block:
    """Widen the operands of each such call, and round its results."""
    if native is None:
        return block
    ops: list[Op] = []
    for op in block.ops:
        is_narrow = op.name == ON_CPU_BACKWARD and is_half(op.results[0])
        if not is_narrow or native.has_instructions(op.results[0].tensor.dtype):
            ops.append(op)
            continue
        builder = Builder(op.source, ops)
        ops.append(wide := widened(op, builder, operators))
        for made, result in zip(wide.results, op.results, strict=True):
            converted(builder, made, result.tensor.dtype, result)
    return block.with_ops(ops)
