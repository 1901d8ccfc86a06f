"""Remove dead code: operations whose results nothing reads, and whose writes nothing can see.

For example,

    def @main(%x: Tensor[(8,), float32]) {
      let %unread: Tensor[(8,), float32] = aten.sin.default(%x);
      aten.relu_.default(%unread);
      let %y: Tensor[(8,), float32] = aten.cos.default(%x);
      %y
    }

becomes

      let %y: Tensor[(8,), float32] = aten.cos.default(%x);
      %y
"""

from __future__ import annotations

from lastuse.analysis.aliases import aliases_in
from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.operators import Operators


def remove_dead_code(block: Block, operators: Operators) -> Block:
    """Return the block without its dead operations. Nested blocks are left as they are."""
    aliases = aliases_in(block, operators)
    local = {var for op in block.ops for var in op.results if var in aliases.writers}
    needed: set[Var] = set(block.returned)
    read = set(aliases.roots_of(block.returned))
    kept: list[Op] = []
    for op, facts, reads in zip(block.ops[::-1], aliases.facts[::-1], aliases.reads[::-1], strict=True):
        seen = facts.writes and any(
            root in read or root not in local or aliases.has_escaped(root)
            for root in aliases.roots_of(facts.writes)
        )
        if facts.ordered or seen or not needed.isdisjoint(op.results):
            kept.append(op)
            needed.update(op.uses)
            read.update(reads)
    return block if len(kept) == len(block.ops) else block.with_ops(reversed(kept))
