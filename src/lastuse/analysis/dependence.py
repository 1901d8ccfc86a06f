"""Dependence analysis: which operations must precede which. Operations are named by position in the block."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field

from lastuse.analysis.aliases import Aliases
from lastuse.ir.cut import CUT
from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.operators import Facts


@dataclass
class _History:
    """The accesses to one storage. Those in `latest` are of one kind and commute; they follow `earlier`."""

    kind: str = "read"
    latest: list[int] = field(default_factory=list)
    earlier: list[int] = field(default_factory=list)

    def access(self, position: int, kind: str) -> list[int]:
        if kind != self.kind or kind == "write":
            self.kind, self.earlier, self.latest = kind, self.latest, []
        self.latest.append(position)
        return self.earlier


class Dependence:
    """The dependence graph of a block, through values, storage and effects."""

    def __init__(self, block: Block, aliases: Aliases) -> None:
        self.producer: dict[Var, int] = {var: at for at, op in enumerate(block.ops) for var in op.results}
        self.consumers: dict[Var, list[int]] = defaultdict(list)
        # What each operation must follow for the sake of effects, apart from the producers of its operands.
        self.follows: list[list[int]] = []
        histories: dict[Var | str, _History] = defaultdict(_History)
        escaped_written = any(map(aliases.has_escaped, aliases.writers))
        has_checks = any(facts.checks for facts in aliases.facts)
        for position, (op, facts) in enumerate(zip(block.ops, aliases.facts, strict=True)):
            for var in op.uses:
                self.consumers[var].append(position)
            written = aliases.roots_of(facts.writes)
            accesses: dict[Var | str, str] = {"effects": "write"} if facts.ordered else {}
            if facts.checks:
                accesses = {"checks": "write"}
            elif has_checks and (_is_irrevocable(op, facts) or not self.producer.keys() >= set(written)):
                accesses["checks"] = "read"
            if aliases.writers and not facts.is_view:
                for root in aliases.reads[position]:
                    kind = "read" if root not in written else "add" if facts.accumulates else "write"
                    shared = escaped_written and aliases.has_escaped(root) and not _is_total(root, aliases)
                    if root in aliases.writers or shared:
                        place = "escaped" if shared else root
                        accesses[place] = kind if accesses.get(place, kind) == kind else "write"
            if facts.opaque and facts.ordered and escaped_written:
                accesses["escaped"] = "write"
            self.follows.append(
                [
                    other
                    for place, kind in accesses.items()
                    for other in histories[place].access(position, kind)
                ]
            )
        self._block = block

    def predecessors(self, position: int) -> list[int]:
        """List the operations that must run before this one, for their results or effects."""
        producers = (self.producer.get(var) for var in self._block.ops[position].uses)
        return [*(at for at in producers if at is not None), *self.follows[position]]


def _is_irrevocable(op: Op, facts: Facts) -> bool:
    """Whether it may have an effect other than a draw, which rewinding the generator undoes."""
    return facts.ordered and (facts.opaque or op.name == CUT or not op.is_kernel)


def _is_total(root: Var, aliases: Aliases) -> bool:
    """Return whether a root is an accumulator. Only passes create those, and they overlap nothing else."""
    return any(aliases.facts[position].accumulates for position in aliases.writers.get(root, ()))
