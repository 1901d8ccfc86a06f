"""The order in which the algorithms are tried, and what they have achieved so far."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import count

import numpy as np

from lastuse.placement import native, portable
from lastuse.placement.effort import UNLIMITED, Effort
from lastuse.placement.problem import FREE, Integers, Problem
from lastuse.placement.repair import repair, searchable_count

Heuristic = Callable[[Problem, Integers, Effort], Integers | None]

_FIRST_SEARCH_WORK = 4_000_000
_BISECTIONS = 4


class Descent:
    """The lowest layout found, and a number of bytes below which there is none.

    It starts with a layout, and each of `steps` may lower `height` or raise `bound`.
    """

    def __init__(self, problem: Problem, bound: int) -> None:
        self.problem = problem
        self.bound = bound
        self._algorithms = native if native.available() else portable
        length, size = problem.last - problem.first, problem.size
        self._keys = [(-length * size.astype(float),), (-size, -length), (-length, -size)]
        offsets = self._algorithms.fill_skyline(problem, self._order(0), Effort(UNLIMITED))
        assert offsets is not None
        self.offsets = offsets
        self.height = problem.height_bytes(offsets)
        self._drafts = [offsets.copy()]

    def steps(self, capacity: int | None, effort: Effort) -> Iterator[None]:
        """Work towards `capacity`, or else towards the lowest layout, pausing before each step."""
        skyline, first_fit = self._algorithms.fill_skyline, self._algorithms.first_fit
        for heuristic, key in [(skyline, 1), (skyline, 2), (first_fit, 1), (first_fit, 0), (first_fit, 2)]:
            yield
            offsets = heuristic(self.problem, self._order(key), effort)
            if offsets is not None:
                self._offer(offsets)
                self._drafts.append(offsets)
        if self._algorithms is not native:
            return
        self._drafts = self._drafts[1:2] + self._drafts[:1] + self._drafts[2:3]
        for turn in count():
            work = _FIRST_SEARCH_WORK << min(2 * turn, 36)
            for target in self._targets() if capacity is None else [capacity]:
                yield
                self._search(target, work, turn, effort)

    def _order(self, key: int) -> Integers:
        return np.lexsort((*self._keys[key], self.problem.fixed == FREE))

    def _targets(self) -> Iterator[int]:
        """The bound, which can most often be met, and then a bisection of what lies above it."""
        padded = int(self.problem.loads.max()) * self.problem.unit_bytes
        target = padded if self.bound < padded < self.height else self.bound
        low = self.bound
        for _ in range(_BISECTIONS):
            yield target
            low = max(self.bound, target + 1 if self.height > target else low)
            if low >= self.height:
                return
            target = (low + self.height) // 2

    def _search(self, capacity: int, work: int, seed: int, effort: Effort) -> None:
        if len(self.problem) > searchable_count(work):
            for draft in self._drafts:
                fits = repair(self.problem, draft, capacity, work, seed, effort)
                self._offer(draft)
                if fits:
                    return
            return
        with effort.at_most(work):
            outcome, offsets = native.search(self.problem, capacity, seed, effort)
        if outcome is native.Outcome.FOUND:
            self._offer(offsets)
        elif outcome is native.Outcome.IMPOSSIBLE:
            self.bound = self.problem.next_height_bytes(capacity)

    def _offer(self, offsets: Integers) -> None:
        height = self.problem.height_bytes(offsets)
        if height < self.height:
            self.offsets, self.height = offsets.copy(), height
