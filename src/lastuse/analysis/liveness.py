"""Liveness analysis: when each storage is allocated and dies, and which results can reuse an operand's."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from lastuse.analysis.aliases import Aliases, aliases_in
from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.operators import Operators

_FEW = 4


class Liveness:
    """The live range of each storage root in a block.

    Covers the roots that the block makes, and those from outside that it is `given` to free.

    Positions count operations. A given root is born at -1, and a returned one dies at `len(block.ops)`.
    """

    def __init__(
        self, block: Block, operators: Operators, given: Iterable[Var] = (), outer: Aliases | None = None
    ) -> None:
        self.block, self.operators = block, operators
        self.aliases = aliases = Aliases(block, operators, outer) if outer else aliases_in(block, operators)
        self.born: dict[Var, int] = dict.fromkeys(given, -1)
        self.dies: dict[Var, int] = dict(self.born)
        dies = self.dies
        for position, op in enumerate(block.ops):
            for root in aliases.reads[position]:
                if root in dies:
                    dies[root] = position
            if aliases.facts[position].allocates:
                for root in aliases.roots_of(op.results):
                    self.born[root] = dies[root] = position
        dies.update({root: len(block.ops) for root in aliases.roots_of(block.returned) if root in dies})
        self._params = frozenset(block.params)
        freeing = set(self.dies.values())
        self.overwrites: dict[int, Var] = {
            position: operand
            for position, op in enumerate(block.ops)
            if position in freeing and op.is_kernel and (operand := self._overwritten(position, op))
        }

    @cached_property
    def derived(self) -> frozenset[int]:
        """The positions of repeatable calls that are within a few steps of the inputs, such as casts."""
        steps: dict[Var, int] = {var: _FEW for op in self.block.ops for var in op.results}
        found = set()
        for position, op in enumerate(self.block.ops):
            count = (
                max((steps.get(var, 0) for var in op.uses), default=0)
                + self.aliases.facts[position].allocates
            )
            plain = count < _FEW and op.is_kernel and self.operators.repeatable(op) is op
            if plain and not any(
                root in self.born and not self.aliases.is_plain(root)
                for root in self.aliases.roots_of(op.results)
            ):
                steps.update(dict.fromkeys(op.results, count))
                found.add(position)
        return frozenset(found)

    def may_overwrite(self, var: Var) -> bool:
        """Return whether `var` is all of a storage that is this block's alone."""
        roots = self.aliases.roots(var)
        return (
            len(roots) == 1
            and roots[0] in self.dies
            and roots[0] not in self._params
            and self.aliases.is_whole(var)
            and not self.aliases.has_escaped(roots[0])
            and not (self.born[roots[0]] >= 0 and self.aliases.facts[self.born[roots[0]]].read_only)
        )

    def _overwritten(self, position: int, op: Op) -> Var | None:
        """Return the operand over which this call may write its result, if there is one.

        No other operand may view the same storage, since it could read an element after that is written.
        """
        roots = self.aliases.roots
        for operand in self.operators.overwritable(op):
            if self.may_overwrite(operand) and not self.aliases.has_escaped(op.result):
                (root,) = roots(operand)
                alone = all(var is operand or root not in roots(var) for var in op.operands)
                if alone and self.dies[root] == position:
                    return operand
        return None
