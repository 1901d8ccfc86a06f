"""Run the heuristics again and again, each time giving an earlier turn to the buffers that stuck out.

This is known as squeaky wheel optimization. It mends all the layers of a model at once.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from lastuse.placement import native, portable
from lastuse.placement.effort import Effort
from lastuse.placement.problem import FREE, Integers, Problem

Heuristic = Callable[[Problem, Integers, Effort], Integers | None]

_PROMOTION = 4.0
_HIGHEST_PRIORITY = 1e200
_PASS_WORK, _SORT_WORK = 100_000, 150


class GreedyPlacer:
    """A greedy heuristic with a priority for each buffer.

    Fixed buffers go first, and ties to the larger area.
    """

    def __init__(self, problem: Problem, heuristic: Heuristic, priority: NDArray[np.float64]) -> None:
        self._problem = problem
        self._heuristic = heuristic
        self._priority = priority

    def place(self, effort: Effort) -> Integers | None:
        """Make the next layout, and promote the buffers that stick out. None if the effort ran out."""
        problem = self._problem
        effort.spend(_PASS_WORK + _SORT_WORK * len(problem))
        order = np.lexsort((-_areas(problem), -self._priority, problem.fixed == FREE))
        offsets = self._heuristic(problem, order, effort)
        if offsets is not None:
            excess = offsets + problem.size - problem.peak
            self._priority[3 * excess > excess.max(initial=0)] *= _PROMOTION
            if self._priority.max(initial=0) > _HIGHEST_PRIORITY:
                self._priority = np.sqrt(self._priority)
        return offsets


def greedy_placers(problem: Problem) -> list[GreedyPlacer]:
    """List the heuristics, by area, by length and by size. Those that most often do well come first."""
    algorithms = native if native.available() else portable
    priorities = _areas(problem), problem.last - problem.first, problem.size
    skylines, fits = (
        [GreedyPlacer(problem, heuristic, priority.astype(float)) for priority in priorities]
        for heuristic in (algorithms.fill_skyline, algorithms.first_fit)
    )
    if (problem.fixed != FREE).any():  # A skyline cannot use the room under a fixed buffer.
        return [skylines[0], *fits]
    return [*skylines, *fits]


def _areas(problem: Problem) -> NDArray[np.float64]:
    return (problem.last - problem.first) * problem.size.astype(float)
