"""A block with its modelled memory, as the search holds it between two rewrites."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from math import inf
from typing import TypeVar

import sympy

from lastuse.analysis.dependence import Dependence
from lastuse.analysis.profile import Estimator, MemoryProfile
from lastuse.analysis.splits import Cut
from lastuse.ir.cut import find_cut
from lastuse.ir.fetching import FETCH
from lastuse.ir.nodes import Block, Op, Var
from lastuse.ir.operators import may_slide_window
from lastuse.ir.sizes import Size, Sizes, evaluate, exact_quotient, normal
from lastuse.passes.dead_code import remove_dead_code
from lastuse.passes.recompute import Recomputer

_T = TypeVar("_T")
_EXTENTS = 3  # tried for one dimension: its size, then factors that more operations share
_OVERLAP_ROWS = (4, 32)  # a unit of this many rows can pass through as many strides


class ProfiledBlock:
    """A block with its memory profile, and the analyses that rewrites of it need."""

    def __init__(
        self,
        estimator: Estimator,
        block: Block,
        given: Sequence[Var],
        sizes: Sizes,
        depth: int = 0,
        has_arena: bool = False,
    ) -> None:
        """`given` are the inputs that the block may free. `depth` counts the loops of tiles around it."""
        self.estimator, self.block, self.sizes, self.depth = estimator, block, sizes, depth
        self._given = list(filter(set(block.params).__contains__, given))
        self.liveness = estimator.liveness(block, self._given)
        self.profile = estimator.profile(self.liveness, sizes)
        self.result_bytes = max(self.profile.before[-1], 0) if depth == 0 else 0  # no rewrite can save these
        self._has_arena = has_arena
        self.cut_beside_arena = find_cut(block.ops) if has_arena and depth == 0 else None
        if self.cut_beside_arena is not None:
            self.profile = self._beside_arena(self.cut_beside_arena)

    def _beside_arena(self, cut: int) -> MemoryProfile:
        """The profile where temporaries lie in an arena, and results, windows and saved values beside it.

        The arena cannot use what those have freed, so they count at their peak throughout.
        """
        born, dies, ops = self.liveness.born, self.liveness.dies, self.block.ops
        on_heap = self.entering(
            root
            for root in born
            if born[root] < cut < dies[root] or dies[root] == len(ops) or ops[born[root]].name == FETCH
        )
        most = max(on_heap)
        before = [level + most - held for level, held in zip(self.profile.before, on_heap, strict=True)]
        # What an operation adds to the heap is among the `most` already.
        during = [
            level + most - max(held, after)
            for level, held, after in zip(self.profile.during, on_heap, on_heap[1:], strict=False)
        ]
        return MemoryProfile(self.liveness, before, during)

    def changed(self, block: Block) -> ProfiledBlock:
        """Profile a rewrite of this block, after removing the code that it has left dead."""
        if block is self.block:
            return self
        return self.inner(remove_dead_code(block, self.estimator.operators), self.sizes, self.depth)

    def inner(self, block: Block, sizes: Sizes, depth: int) -> ProfiledBlock:
        """Profile another block of the same program."""
        return ProfiledBlock(self.estimator, block, self._given, sizes, depth, self._has_arena)

    @cached_property
    def dependence(self) -> Dependence:
        """The block's dependence graph."""
        return Dependence(self.block, self.liveness.aliases)

    @cached_property
    def recomputer(self) -> Recomputer:
        """The rewriter that drops and recomputes the block's values."""
        return Recomputer(self.liveness, self.sizes)

    @cached_property
    def root_bytes(self) -> dict[Var, int]:
        """The bytes that each root counts for against the budget."""
        return {root: self.estimator.operators.held_bytes(root, self.sizes) for root in self.liveness.born}

    @cached_property
    def temporaries(self) -> list[Var]:
        """The roots that the block both makes and frees."""
        born, dies = self.liveness.born, self.liveness.dies
        return [root for root in born if born[root] >= 0 and dies[root] < len(self.block.ops)]

    def entering(self, roots: Iterable[Var]) -> list[int]:
        """Return the bytes of `roots` that are alive just before each operation, and at the end."""
        changes = [0] * (len(self.block.ops) + 2)
        for root in roots:
            changes[self.liveness.born[root] + 1] += self.root_bytes[root]
            changes[self.liveness.dies[root] + 1] -= self.root_bytes[root]
        return list(accumulate(changes))[:-1]

    def small_bytes(self, most: int) -> int:
        """Return the largest size such that the temporaries up to that size never take more than `most`
        together.
        """
        sizes = sorted({0, *(self.root_bytes[root] for root in self.temporaries)})

        def level(size: int) -> int:
            return max(self.entering(root for root in self.temporaries if self.root_bytes[root] <= size))

        return sizes[max(bisect_right(sizes, most, key=level) - 1, 0)]

    def each_cut(
        self, seed: Var, follow: Callable[[Cut, Size | None], tuple[list[_T], list[Size]]]
    ) -> Iterator[_T]:
        """Call `follow` for each dimension of `seed` and each likely extent, and yield what it finds.

        `follow` also returns the sizes that its extent did not divide, whose common factors are tried next.
        """
        for dim, size in enumerate(seed.tensor.shape):
            extents = [size] if evaluate(size, self.sizes) > 1 else []
            for extent in extents:
                found, refused = follow(Cut(dim, exact_quotient(size, extent)), extent)
                yield from found
                for factor in (normal(sympy.gcd(extent, other)) for other in dict.fromkeys(refused)):
                    if factor not in extents and evaluate(factor, self.sizes) > 1 and len(extents) < _EXTENTS:
                        extents.append(factor)
            if isinstance(size, int) and dim >= self._first_window_dim:
                for rows in (rows for rows in _OVERLAP_ROWS if size >= 6 * rows):
                    yield from follow(Cut(dim, rows), None)[0]

    @cached_property
    def _first_window_dim(self) -> float:
        """The first dimension in which tiles may overlap. 0 is a batch, unless a window slides along it."""
        axes = (
            axis for op in self.block.ops if may_slide_window(op) for axis in self.liveness.operators.axes(op)
        )
        return min((int(axis.operands[0] != 0) for axis in axes if axis.window), default=inf)

    def during(self, span: range, ops: tuple[Op, ...]) -> tuple[list[int], list[int]]:
        """Return the bytes alive before and during each of `ops`, if they replaced those in `span`."""
        liveness, old = self.liveness, self.block.ops[span.start : span.stop]
        read = liveness.aliases.roots_of([var for op in old for var in op.uses])
        given = [
            root
            for root in read
            if liveness.born.get(root, span.start) < span.start and liveness.dies[root] < span.stop
        ]
        returned, consumers = set(self.block.returned), self.dependence.consumers
        results = [
            var
            for op in old
            for var in op.results
            if var in returned or consumers.get(var, [0])[-1] >= span.stop
        ]
        segment = self.estimator.liveness(Block((), ops, tuple(results)), given, liveness.aliases)
        profile, base = self.estimator.profile(segment, self.sizes), self.profile.before[span.start]
        return [base + item for item in profile.before], [base + item for item in profile.during]
