"""Find regions of a block that can run as one loop over a dimension.

A dimension is followed from a seed value through the operators' axes. An edge between two operations is
*tight* if the one makes exactly the part that the other reads. A set of operations is a region if every
path between two of them has only tight edges: nothing then needs the whole of a value made inside it.
"""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count

from lastuse.analysis.dependence import Dependence
from lastuse.analysis.liveness import Liveness
from lastuse.analysis.profile import bytes_of
from lastuse.analysis.splits import Cut, Part, Split, Splitter
from lastuse.ir.nodes import Op, Var
from lastuse.ir.sizes import Size, Sizes

# A larger region is worth trying as well if the bytes at its boundary are below this share of the last one's.
_NOTABLY_LESS = 0.8


@dataclass(frozen=True)
class Region:
    """A set of operations that can run as one loop, with the way in which each is tiled.

    The loop counts `extent` units, or None if tiles overlap. `boundary` is the bytes that stay whole.
    """

    extent: Size | None
    splits: dict[int, Split]
    boundary: int

    def gauge(self, ops: Sequence[Op]) -> tuple[Var, int] | None:
        """Find a tensor from outside the region, and a dimension of it whose size is the extent."""
        made = {var for position in self.splits for var in ops[position].results}
        cuts = (item for position, split in self.splits.items() for item in split.cuts(ops[position]))
        outside = ((var, cut) for var, cut in cuts if var not in made and isinstance(cut, Cut))
        return next(((var, cut.dim) for var, cut in outside if cut.rows == 1), None)


class Regions:
    """A finder of regions among the operations in `window`."""

    def __init__(self, liveness: Liveness, dependence: Dependence, sizes: Sizes, window: range) -> None:
        self._ops, self._liveness = liveness.block.ops, liveness
        self._dependence, self._sizes, self._window = dependence, sizes, window
        self._weights: dict[Var, int] = {}

    def label(self, seed: Var, cut: Cut, splitter: Splitter) -> dict[int, Split]:
        """Propagate a cut of `seed` through the block, and return the split of each operation reached.

        Larger values are followed first, so their cuts win where two disagree.
        """
        splits: dict[int, Split] = {}
        tick = count()
        queue: list[tuple[int, int, Var, Part]] = [(0, next(tick), seed, cut)]
        seen: set[tuple[Var, Part]] = {(seed, cut)}
        while queue:
            _, _, var, part = heapq.heappop(queue)
            for position in self._touching(var):
                split = None if position in splits else self._split(position, var, part, splitter)
                if split is None:
                    continue
                splits[position] = split
                for item in split.cuts(self._ops[position]):
                    if item not in seen and self._weight(item[0]):
                        seen.add(item)
                        heapq.heappush(queue, (-self._weight(item[0]), next(tick), *item))
        return splits

    def _split(self, position: int, var: Var, cut: Part, splitter: Splitter) -> Split | None:
        op, facts = self._ops[position], self._liveness.aliases.facts[position]
        if not op.is_kernel or (facts.views and facts.allocates):
            return None
        if facts.is_view and not self._may_view(op.results[0], position):
            return None
        if facts.ordered and (splitter.extent is None or self._draw_count > 1):
            return None  # a draw can be made in pieces only if none is made twice, or between another's
        return splitter.split(op, var, cut)

    @cached_property
    def _draw_count(self) -> int:
        facts, axes = self._liveness.aliases.facts, self._liveness.operators.axes
        return sum(facts[position].ordered and bool(axes(self._ops[position])) for position in self._window)

    def _may_view(self, view: Var, position: int) -> bool:
        """A tile of a view may be a copy, so nothing may write to its storage from here on."""
        writers = self._liveness.aliases.writers
        return all(writers.get(root, [-1])[-1] < position for root in self._liveness.aliases.roots(view))

    def _touching(self, var: Var) -> Iterator[int]:
        producer = self._dependence.producer.get(var)
        for position in (producer, *self._dependence.consumers.get(var, ())):
            if position is not None and position in self._window:
                yield position

    def _weight(self, var: Var) -> int:
        """The bytes that `var` keeps alive, if they are the block's. Other views barely count."""
        if var not in self._weights:
            roots = [root for root in self._liveness.aliases.roots(var) if root in self._liveness.born]
            made = var in self._dependence.producer
            self._weights[var] = sum(bytes_of(root, self._sizes) for root in roots) or int(made)
        return self._weights[var]

    def grow(self, seed: Var, splits: dict[int, Split], extent: Size | None) -> list[Region]:
        """Grow a region from `seed`, and return the stages with the smallest boundaries, and the last."""
        paths = _Paths(self._liveness, self._dependence, splits)
        boundary = _Boundary(self._liveness, self._dependence, self._sizes, splits)
        members: list[int] = []
        records: list[tuple[int, int]] = []
        tick = count()
        queue = [(0, next(tick), position) for position in self._touching(seed) if position in splits]
        while queue:
            added = paths.add(heapq.heappop(queue)[2])
            for position in added:
                boundary.add(position)
                for var, _ in splits[position].cuts(self._ops[position]):
                    if not self._weight(var):
                        continue
                    producer = self._dependence.producer.get(var)
                    for other in self._touching(var):
                        if other in splits and other not in paths.members:
                            # One that merely reads the same input saves nothing by joining, so it comes last.
                            is_linked = other == producer or producer in paths.members
                            heapq.heappush(queue, (-self._weight(var) * is_linked, next(tick), other))
            members += added
            if added and (not records or boundary.total < records[-1][1]):
                records.append((len(members), boundary.total))
        chosen = _notable(records)
        if records and len(members) > records[-1][0]:
            chosen.append((len(members), boundary.total))
        return [
            Region(extent, {at: splits[at] for at in sorted(members[:size])}, held) for size, held in chosen
        ]


def _notable(records: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """The last record of each stretch over which the boundary hardly changes."""
    chosen: list[tuple[int, int]] = []
    for size, held in reversed(records):
        if not chosen or held * _NOTABLY_LESS > chosen[-1][1]:
            chosen.append((size, held))
    return chosen[::-1]


class _Reach:
    """The operations that paths from a growing set reach in one direction, over a graph's `links`."""

    def __init__(self, links: dict[int, list[tuple[int, bool]]]) -> None:
        self.links = links  # of each operation: its neighbours, and whether each edge is tight
        self.reached: set[int] = set()
        self.barred: set[int] = set()  # those to which some path is not tight

    def spread(self, position: int) -> None:
        """Propagate from a new member. Each operation is visited at most twice in all."""
        pending = [position]
        while pending:
            is_barred = (current := pending.pop()) in self.barred
            for other, is_tight in self.links[current]:
                if other not in self.barred and (is_barred or not is_tight):
                    self.barred.add(other)
                elif other in self.reached:
                    continue
                self.reached.add(other)
                pending.append(other)


class _Paths:
    """A growing set of operations that stays convex: all paths between two of them are tight, and inside."""

    def __init__(self, liveness: Liveness, dependence: Dependence, splits: dict[int, Split]) -> None:
        span = range(min(splits, default=0), max(splits, default=-1) + 1)
        incoming = {
            at: [edge for edge in edges(liveness, dependence, splits, at) if edge[0] in span] for at in span
        }
        outgoing: dict[int, list[tuple[int, bool]]] = {at: [] for at in span}
        for position, found in incoming.items():
            for other, is_tight in found:
                outgoing[other].append((position, is_tight))
        self._above, self._below = _Reach(incoming), _Reach(outgoing)
        self.members: set[int] = set()

    def add(self, position: int) -> list[int]:
        """Add an operation and those between it and the set, if it may join. Returns all that are new."""
        above, below = self._above, self._below
        if position in self.members or position in above.barred or position in below.barred:
            return []
        new = {position}
        for links, beyond in ((above.links, below.reached), (below.links, above.reached)):
            pending = [position]
            while pending:
                for other, _ in links[pending.pop()]:
                    if other in beyond and other not in new and other not in self.members:
                        new.add(other)
                        pending.append(other)
        self.members |= new
        for member in new:
            above.spread(member)
            below.spread(member)
        return sorted(new)


def edges(
    liveness: Liveness, dependence: Dependence, splits: dict[int, Split], position: int
) -> Iterator[tuple[int, bool]]:
    """Yield the operations that one depends on, and whether each edge is tight."""
    ops, split = liveness.block.ops, splits.get(position)
    if split is None:
        yield from ((other, False) for other in dependence.predecessors(position))
        return
    yield from ((other, False) for other in dependence.follows[position])
    for var, cut in zip(ops[position].operands, split.operands, strict=True):
        other = dependence.producer.get(var)
        if other is not None:
            made = splits[other].results[ops[other].results.index(var)] if other in splits else None
            yield other, cut is not None and cut == made


class _Boundary:
    """The bytes of the block's storage that a growing region reads from outside or must hand on."""

    def __init__(
        self, liveness: Liveness, dependence: Dependence, sizes: Sizes, splits: dict[int, Split]
    ) -> None:
        self._liveness, self._dependence, self._sizes, self._splits = liveness, dependence, sizes, splits
        self._returned = frozenset(liveness.block.returned)
        self._members: set[int] = set()
        self._crossing: dict[Var, dict[Var, int]] = {}  # by root: its variables that cross, and their bytes
        self.total = 0

    def add(self, position: int) -> None:
        self._members.add(position)
        op = self._liveness.block.ops[position]
        for var in (*op.uses, *op.results):
            consumers = self._dependence.consumers.get(var, ())
            made_inside = self._dependence.producer.get(var) in self._members
            crosses = not made_inside or var in self._returned or not self._members.issuperset(consumers)
            for root in self._liveness.aliases.roots(var):
                born = self._liveness.born.get(root)
                remade = born in self._liveness.derived and born not in self._splits
                if born is not None and not remade and not self._liveness.aliases.facts[born].opaque:
                    self._set(root, var, bytes_of(var if made_inside else root, self._sizes) * crosses)

    def _set(self, root: Var, var: Var, size: int) -> None:
        crossing, most = self._crossing.setdefault(root, {}), bytes_of(root, self._sizes)
        self.total -= min(most, sum(crossing.values()))
        crossing[var] = size
        self.total += min(most, sum(crossing.values()))
