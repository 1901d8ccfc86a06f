"""Instrument a program for the cycle collector, if its types allow a cycle.

Assumes a program without releases. A write to a ref whose type can reach itself or a closure is marked
`cyclic`. If there is one, each new tensor is reported with `poll`, so that a few cycles that hold many
bytes are collected as promptly as many small ones.

For example,

    def @main(%slot: Ref[fn() -> Int], %f: fn() -> Int, %x: Tensor) {
      let %done: () = ref_write(%slot, %f);
      let %y: Tensor = aten.sin.default(%x);
      %y
    }

becomes

      let %done: () = ref_write(%slot, %f, cyclic=true);
      let %y: Tensor = aten.sin.default(%x);
      poll(%y);
      %y
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from lastuse.ir.nodes import Block, Op, Program, map_blocks
from lastuse.ir.ownership import Counting, counting
from lastuse.ir.reach import Reach


def mark_suspects(program: Program) -> Program:
    """Mark the writes that may close a cycle, and report each new tensor to the collector."""
    reach = Reach(program.types)

    def is_suspect(op: Op) -> bool:
        return op.name == "ref_write" and reach.can_cycle(op.args[0].type)

    ops = [op for function in program.functions.values() for op in function.body.walk()]
    if not any(map(is_suspect, ops)) or any(op.kwargs.get("cyclic") for op in ops):
        return program
    return program.map_functions(lambda function: function.with_body(_mark(function.body, is_suspect)))


def _mark(block: Block, is_suspect: Callable[[Op], bool]) -> Block:
    ops = []
    for op in block.ops:
        marked = replace(op, kwargs={"cyclic": True}) if is_suspect(op) else op
        ops.append(map_blocks(marked, lambda inner: _mark(inner, is_suspect)))
        made = tuple(var for var in op.results if counting(var.type) is not Counting.NOTHING)
        if made and (op.is_kernel or op.name == "extern"):
            ops.append(Op("poll", made, source=op.source))
    return block.with_ops(ops)
