"""Outlining of a region: where the operations and values around it go when it becomes a loop."""

from __future__ import annotations

from lastuse.analysis.dependence import Dependence
from lastuse.analysis.liveness import Liveness
from lastuse.analysis.regions import Region
from lastuse.analysis.splits import Part
from lastuse.ir.nodes import Op, Var
from lastuse.ir.operators import UPDATED
from lastuse.ir.sizes import exact_quotient
from lastuse.ir.types import TensorType

_MANY, _LARGE = 2, 1 << 14


class Outline:
    """The place of each operation in a region's `span`, and the values that leave the loop.

    Operations that are `later` wait for the loop, `replayed` views are taken again after it, and those that
    are `sunk` run on each trip. The rest of those outside the region go before it.
    """

    def __init__(self, liveness: Liveness, dependence: Dependence, region: Region) -> None:
        self._liveness, self._dependence, self._splits = liveness, dependence, region.splits
        self._ops, self._aliases = liveness.block.ops, liveness.aliases
        self.span = range(min(self._splits), max(self._splits) + 1)
        self.parts = {
            var: part
            for position, split in self._splits.items()
            for var, part in zip(self._ops[position].results, split.results, strict=True)
        }
        self.later = self._descendants()
        self.outputs: dict[Var, None] = {}
        self.replayed: set[int] = set()
        self._choose_outputs()
        self.sunk = self._invariants()

    @property
    def before(self) -> list[Op]:
        """The operations in the span that run before the loop."""
        placed = self._splits.keys() | self.sunk | self.later
        return [self._ops[position] for position in self.span if position not in placed]

    @property
    def after(self) -> list[Op]:
        """The operations in the span that run after the loop."""
        return [self._ops[position] for position in sorted(self.replayed | self.later)]

    def _descendants(self) -> set[int]:
        """The other operations in the span that must wait for the loop."""
        later: set[int] = set()
        for position in self.span:
            needs = () if position in self._splits else self._dependence.predecessors(position)
            if any(other in self._splits or other in later for other in needs):
                later.add(position)
        return later

    def _invariants(self) -> set[int]:
        """Choose the loop invariants that are recomputed on each trip, such as casts of weights.

        That is done if only the loop reads them and there are many: hoisted, they would all be alive at once.
        """
        updated = [self._ops[at].args[0] for at, split in self._splits.items() if UPDATED in split.results]
        needed_outside, sunk = {*self._liveness.block.returned, *updated}, set[int]()
        for position in reversed(self.span):
            op = self._ops[position]
            if (
                position in self._liveness.derived
                and position not in self._splits
                and needed_outside.isdisjoint(op.results)
            ):
                readers = [at for var in op.results for at in self._dependence.consumers.get(var, ())]
                writers = [
                    at
                    for root in self._aliases.roots_of(op.uses)
                    for at in self._aliases.writers.get(root, ())
                ]
                inside = all(at in sunk or (at in self._splits and at not in self.replayed) for at in readers)
                if inside and not any(at in self.span for at in writers):
                    sunk.add(position)
        made = [var.type for at in sunk if self._aliases.facts[at].allocates for var in self._ops[at].results]
        counts = [item.numel for item in made if isinstance(item, TensorType) and item.is_static]
        return sunk if sum(counts) > _MANY * max(counts, default=0) > _LARGE else set()

    def _choose_outputs(self) -> None:
        returned = set(self._liveness.block.returned)
        wanted = [
            var
            for var in self.parts
            if var in returned
            or any(at not in self._splits for at in self._dependence.consumers.get(var, ()))
        ]
        bases = [root for var in wanted for root in self._aliases.roots(var)]
        stack = wanted[::-1]
        while stack:
            var = stack.pop()
            position = self._dependence.producer[var]
            if not self._aliases.facts[position].is_view or self._is_small_view(var, bases):
                self.outputs[var] = None
            else:
                self.replayed.add(position)
                stack += [operand for operand in self._ops[position].operands if operand in self.parts]

    def _is_small_view(self, var: Var, bases: list[Var]) -> bool:
        root = self._aliases.roots(var)[0]
        share = exact_quotient(root.tensor.numel, var.tensor.numel)
        static = root.tensor.is_static and var.tensor.is_static
        smaller = var.tensor.numel < root.tensor.numel if static else share not in (None, 1)
        return root in self.parts and smaller and bases.count(root) == 1 and self._aliases.is_plain(var)

    def reusable_inputs(self) -> list[tuple[Var, Part | None]]:
        """Return the inputs that die in the loop, and that it reads through one variable, cut one way."""
        reads: dict[Var, set[tuple[Var, Part | None]]] = {}
        for position, split in self._splits.items():
            for var, part in zip(self._ops[position].operands, split.operands, strict=True):
                if var not in self.parts:
                    for root in self._aliases.roots(var):
                        reads.setdefault(root, set()).add((var, part))
        waiting = self._aliases.roots_of([var for op in self.after for var in op.uses])
        return [
            read
            for root, (read, *others) in reads.items()
            if not (others or root in waiting)
            and self._liveness.may_overwrite(read[0])
            and self._liveness.born[root] not in self.sunk
            and self._liveness.dies[root] < self.span.stop
        ]

    def is_last_reader(self, op: Op, var: Var) -> bool:
        """Return whether the loop may write over `var`, which nothing but one operand of `op` reads any
        more.
        """
        if not self._liveness.may_overwrite(var):
            return False
        (root,) = self._aliases.roots(var)
        others = [self._ops[at] for at in (*self._splits, *self.later, *self.sunk) if self._ops[at] is not op]
        reads = [*op.operands[1:], *(item for other in others for item in other.uses)]
        return self._liveness.dies[root] < self.span.stop and root not in self._aliases.roots_of(reads)
