"""The order in which the algorithms are tried, and what they have achieved so far."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count, cycle

import numpy as np

from lastuse.placement import native
from lastuse.placement.effort import UNLIMITED, Effort
from lastuse.placement.problem import Integers, Problem
from lastuse.placement.promotion import GreedyPlacer, greedy_placers
from lastuse.placement.windows import refute, repair, search_work

_FIRST_WORK = 4_000_000
_EARLY_SEARCH_WORK = 200_000_000
_LAST_DOUBLING = 36
_TARGETS_PER_ROUND = 4


class Descent:
    """The state of a solve: the lowest layout found, its `height`, and a `bound` below which is none."""

    def __init__(self, problem: Problem, bound: int) -> None:
        self.problem = problem
        self.bound = bound
        self._placers = cycle(greedy_placers(problem))
        offsets = next(self._placers).place(Effort(UNLIMITED))
        assert offsets is not None
        self.offsets = offsets
        self.height = problem.height_bytes(offsets)

    def steps(self, capacity: int | None, effort: Effort) -> Iterator[None]:
        """Work towards `capacity`, or else towards the lowest layout, for as long as the caller iterates.

        It yields before each step. Searches and heuristics take turns, with more work in each round.
        """
        yield
        # This layout has the long lives at the bottom, out of the way of repairs.
        draft = self._place(next(self._placers), effort)
        for turn in count():
            work = _FIRST_WORK << min(turn, _LAST_DOUBLING)
            if native.available() and draft is not None:
                yield from self._searches(draft, capacity, work, turn, effort)
                yield
                self._refute(self.height - 1 if capacity is None else capacity, work // 2, turn, effort)
            enough = effort.left - work // 2
            while effort.left > enough:
                yield
                self._place(next(self._placers), effort)

    def _searches(
        self, draft: Integers, capacity: int | None, work: int, turn: int, effort: Effort
    ) -> Iterator[None]:
        """Search the whole problem if `work` is enough for that, and windows of it if not."""
        needed = search_work(self.problem)
        targets = self._targets() if capacity is None else [capacity]
        for target in targets:
            yield
            if needed <= work:
                self._search(target, work, turn, effort)
            else:
                self._repair(draft, target, work, turn, effort)
        yield
        if turn == 0 and work < needed <= min(effort.left, _EARLY_SEARCH_WORK):
            # Windows cannot move long lives, so the whole search gets one try before it is due.
            target = self.bound + (self.height - self.bound) // 16 if capacity is None else capacity
            self._search(target, min(4 * needed, effort.left * 3 // 4), turn, effort)

    def _place(self, placer: GreedyPlacer, effort: Effort) -> Integers | None:
        offsets = placer.place(effort)
        if offsets is not None:
            self._offer(offsets)
        return offsets

    def _targets(self) -> Iterator[int]:
        """The bound, which can most often be met, and then a bisection of what lies above it."""
        padded = self.problem.peak * self.problem.unit_bytes
        target = padded if self.bound < padded < self.height else self.bound
        low = self.bound
        for _ in range(_TARGETS_PER_ROUND):
            yield target
            low = max(self.bound, target + 1 if self.height > target else low)
            if low >= self.height:
                return
            target = (low + self.height) // 2

    def _repair(self, draft: Integers, capacity: int, work: int, seed: int, effort: Effort) -> None:
        layouts = [draft]
        if not np.array_equal(draft, self.offsets):
            layouts.append(self.offsets.copy())
        for offsets in layouts:
            if self.height > capacity:
                repair(self.problem, offsets, capacity, work, seed, effort)
                self._offer(offsets)

    def _search(self, capacity: int, work: int, seed: int, effort: Effort) -> None:
        with effort.at_most(work):
            status, offsets = native.search(self.problem, capacity, seed, effort)
        if status is native.SearchStatus.FOUND:
            self._offer(offsets)
        elif status is native.SearchStatus.IMPOSSIBLE:
            self.bound = self.problem.next_height_bytes(capacity)

    def _refute(self, capacity: int, work: int, seed: int, effort: Effort) -> None:
        with effort.at_most(work):
            if refute(self.problem, self.offsets, capacity, seed, effort):
                self.bound = self.problem.next_height_bytes(capacity)

    def _offer(self, offsets: Integers) -> None:
        height = self.problem.height_bytes(offsets)
        if height < self.height:
            self.offsets, self.height = offsets.copy(), height
