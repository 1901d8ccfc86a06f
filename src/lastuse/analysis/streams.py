"""The phases of a block along one dimension: which values can pass in tiles, and where a loop must end.

A loop cannot go past a *barrier*: an operation that needs something which all tiles have a part in, such as a
norm's statistics or a loss that couples the batch. The operations from one barrier to the next are a *phase*.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from statistics import median_low

from lastuse.analysis.dependence import Dependence
from lastuse.analysis.liveness import Liveness
from lastuse.analysis.regions import edges
from lastuse.analysis.splits import Cut, Split
from lastuse.ir.nodes import Var


class Stream:
    """The operations that `splits` labels, seen as a series of phases.

    `roots` are made in tiles. `crosswise` has, for some of them, the unlabelled operations that read them.
    """

    def __init__(
        self, liveness: Liveness, dependence: Dependence, splits: dict[int, Split], size: Mapping[Var, int]
    ) -> None:
        self._liveness, self.splits, self._dependence, self._size = liveness, splits, dependence, size
        self.roots: set[Var] = set()
        self.crosswise: dict[Var, list[int]] = defaultdict(list)
        self._tiled: dict[Var, Cut] = {}  # the roots, and the views of them that are cut to match
        for position in range(min(splits, default=0), len(liveness.block.ops)):
            self._visit(position)
        self.roots.difference_update(liveness.aliases.roots_of(liveness.block.returned))

    def _visit(self, position: int) -> None:
        op, split, aliases = (
            self._liveness.block.ops[position],
            self.splits.get(position),
            self._liveness.aliases,
        )
        if split is None:
            if not aliases.facts[position].is_view:
                for root in self.roots.intersection(aliases.roots_of(op.uses)):
                    self.crosswise[root].append(position)
            return
        reads = zip(op.operands, split.operands, strict=True)
        others = [var for var, part in reads if part is None or self._tiled.get(var) != part]
        made = {
            var: part for var, part in zip(op.results, split.results, strict=True) if isinstance(part, Cut)
        }
        if not aliases.facts[position].is_view:
            self.roots.difference_update(aliases.roots_of(others))  # each trip needs all of these
            self.roots.update(made.keys() & self._size.keys())
        elif op.operands[0] in others:
            return
        self._tiled.update(made)

    def is_passing(self, root: Var) -> bool:
        """Return whether one of the `roots` is made and read within one loop."""
        born, dies = self._liveness.born[root], self._liveness.dies[root]
        return root not in self.crosswise and any(born in phase and dies in phase for phase in self.phases)

    @cached_property
    def phases(self) -> list[range]:
        """The ranges of positions between barriers.

        Small values that depend on nothing large, such as a count of labels, can precede every loop and end
        no phase.
        """
        ops = self._liveness.block.ops
        large = median_low([self._size[root] for root in self.roots] or [0])
        starts, looped, waiting = [0], set[int](), set[int]()
        for position in range(min(self.splits, default=0), max(self.splits, default=-1) + 1):
            needs = list(edges(self._liveness, self._dependence, self.splits, position))
            waits = any(
                other >= starts[-1] and (other in waiting or (other in looped and not tight))
                for other, tight in needs
            )
            if position in self.splits and (
                any(other in looped for other, _ in needs)
                or any(var in self.roots and self._size[var] >= large for var in ops[position].results)
            ):
                looped.add(position)
                if waits:
                    starts.append(position)
            elif waits:
                waiting.add(position)
        return [range(start, stop) for start, stop in zip(starts, [*starts[1:], len(ops)], strict=True)]
