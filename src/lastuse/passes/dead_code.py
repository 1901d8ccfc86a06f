"""Remove operations that have no effect and whose results nothing reads."""

from __future__ import annotations

from lastuse.analysis.aliases import aliases_in
from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.operators import Operators


def remove_dead_code(block: Block, operators: Operators) -> Block:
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
