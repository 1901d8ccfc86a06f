"""Order operations so that the peak is lower.

An operation runs as soon as it frees more than it makes. One that makes more than it reads waits until
something needs it. All others keep the program's order. The caller keeps the better of the two orders.

For example,

    def @main(%x: Tensor[(512, 64), float32]) {
      let %a: Tensor[(512, 64), float32] = aten.sin.default(%x);
      let %b: Tensor[(512, 64), float32] = aten.cos.default(%x);
      let %sum_a: Tensor[(), float32] = aten.sum.default(%a);
      let %sum_b: Tensor[(), float32] = aten.sum.default(%b);
      (%sum_a, %sum_b)
    }

becomes

      let %a: Tensor[(512, 64), float32] = aten.sin.default(%x);
      let %sum_a: Tensor[(), float32] = aten.sum.default(%a);
      let %b: Tensor[(512, 64), float32] = aten.cos.default(%x);
      let %sum_b: Tensor[(), float32] = aten.sum.default(%b);
      (%sum_a, %sum_b)
"""

from __future__ import annotations

from collections import Counter

from lastuse.analysis.dependence import Dependence
from lastuse.analysis.liveness import Liveness
from lastuse.analysis.profile import bytes_of
from lastuse.ir.nodes import Block, Var
from lastuse.ir.sizes import Sizes


def schedule(liveness: Liveness, sizes: Sizes) -> Block:
    """Return the block with its operations reordered, respecting their dependences."""
    scheduler = _Scheduler(liveness, sizes)
    positions = range(len(liveness.block.ops))
    for position in (*(at for at in positions if not scheduler.waits[at]), *positions):
        scheduler.demand(position)
    return liveness.block.with_ops(liveness.block.ops[position] for position in scheduler.order)


class _Scheduler:
    """A list scheduler for one block, which orders by memory."""

    def __init__(self, liveness: Liveness, sizes: Sizes) -> None:
        block, aliases = liveness.block, liveness.aliases
        dependence = Dependence(block, aliases)
        self.order: dict[int, None] = {}
        self._needs = [list(dict.fromkeys(dependence.predecessors(at))) for at in range(len(block.ops))]
        self._size = {root: bytes_of(root, sizes) for root in liveness.born}
        self._reads = [[root for root in roots if root in self._size] for roots in aliases.reads]
        self._made = [
            sum(self._size.get(var, 0) for var in op.results) if facts.allocates else 0
            for op, facts in zip(block.ops, aliases.facts, strict=True)
        ]
        self._is_view = [facts.is_view for facts in aliases.facts]
        self._accumulates = [facts.accumulates for facts in aliases.facts]
        self._stays = [
            facts.ordered or not op.is_kernel for op, facts in zip(block.ops, aliases.facts, strict=True)
        ]
        self._readers = Counter(aliases.roots_of(block.returned))
        self._readers.update(
            root for at, roots in enumerate(self._reads) if not self._is_view[at] for root in roots
        )
        self.waits = [self._waits(at) for at in range(len(block.ops))]
        # Views, and the totals that the host hands out, come when they are needed: they hold nobody up.
        self._free: list[bool] = []
        self._blockers: list[set[int]] = []
        self._blocks: list[list[int]] = [[] for _ in block.ops]
        for position, needs in enumerate(self._needs):
            self._blockers.append({at for need in needs for at in self._blocking(need)})
            reads_data = bool(aliases.reads[position])
            handed_out = aliases.facts[position].opaque and not reads_data and not self._stays[position]
            self._free.append(self._is_view[position] or handed_out)
            for blocker in self._blockers[position]:
                self._blocks[blocker].append(position)
        self._users: dict[Var, list[int]] = {root: [] for root in self._size}
        for position, roots in enumerate(self._reads):
            for root in roots:
                self._users[root].append(position)

    def _blocking(self, position: int) -> set[int]:
        return self._blockers[position] if self._free[position] else {position}

    def _waits(self, position: int) -> bool:
        read = sum(self._size[root] for root in self._reads[position])
        return self._is_view[position] or (self._made[position] > 2 * read and not self._stays[position])

    def demand(self, position: int) -> None:
        """Run an operation, after all that it needs, and then whatever has become worth running."""
        stack = [position]
        while stack:
            current = stack[-1]
            missing = (
                [] if current in self.order else [at for at in self._needs[current] if at not in self.order]
            )
            if missing:
                stack += sorted(missing, key=lambda at: (self.waits[at], at), reverse=True)
                continue
            stack.pop()
            if current not in self.order:
                paying = filter(self._pays, self._run(current))
                stack += sorted(paying, key=self._urgency, reverse=True)

    def _urgency(self, position: int) -> tuple[bool, bool, int]:
        """First what only frees; then additions to totals, each of which may bring its total into being."""
        return self._made[position] > 0, self._accumulates[position], position

    def _run(self, position: int) -> set[int]:
        """Schedule an operation, and return those that may have become worth running."""
        self.order[position] = None
        affected = set(self._blocks[position])
        for other in affected:
            self._blockers[other].discard(position)
        if not self._is_view[position]:
            for root in self._reads[position]:
                self._readers[root] -= 1
                if self._readers[root] == 1:
                    affected.update(self._users[root])
        return affected

    def _pays(self, position: int) -> bool:
        if (
            position in self.order
            or self._blockers[position]
            or self._is_view[position]
            or self._stays[position]
        ):
            return False
        freed = sum(self._size[root] for root in self._reads[position] if self._readers[root] == 1)
        return self._accumulates[position] or freed >= max(self._made[position], 1)
