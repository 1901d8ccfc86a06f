"""Lower a large layout by searching one window of time after another.

A step of the exact search takes time in proportion to the problem, so it cannot take on a large one whole.
But a good layout of a model sticks out in a few places, or in the same place of each layer. The buffers that
live within a window around such a place are placed anew, and those that cross its edges stay where they are.
"""

from __future__ import annotations

import math

import numpy as np

from lastuse.placement import native
from lastuse.placement.effort import Effort
from lastuse.placement.problem import FREE, Integers, Problem

_LEAST_REACH = 40
_WORK_PER_PAIR = 12


def searchable_count(work: int) -> int:
    """The most buffers that a search can be expected to place with `work`."""
    return math.isqrt(work // _WORK_PER_PAIR)


def repair(problem: Problem, offsets: Integers, capacity: int, work: int, seed: int, effort: Effort) -> bool:
    """Change `offsets` to fit `capacity`, with up to `work` for each window. They always stay valid."""
    too_high = np.flatnonzero(problem.ends_bytes(offsets) > capacity)
    for index in too_high[np.argsort(-problem.ends_bytes(offsets)[too_high], kind="stable")].tolist():
        reach = _LEAST_REACH
        while offsets[index] * problem.unit_bytes + problem.exact_bytes[index] > capacity:
            window = _window(problem, offsets, index, reach)
            effort.spend(200_000 + 2 * len(problem))
            if effort.exhausted or len(window) > searchable_count(work) or reach > 2 * len(problem):
                return False
            with effort.at_most(min(work, 4 * _WORK_PER_PAIR * len(window) ** 2)):
                outcome, found = native.search(window, capacity, seed, effort)
            if outcome is native.Outcome.FOUND:
                is_free = window.fixed == FREE
                offsets[window.origins[is_free]] = found[is_free]
            reach += reach // 2
    return True


def _window(problem: Problem, offsets: Integers, index: int, reach: int) -> Problem:
    """The problem over the life of buffer `index`, and the starts of about `reach` buffers on each side."""
    start = problem.first[max(index - reach, 0)]
    after = np.searchsorted(problem.first, problem.last[index]) + reach
    stop = problem.first[after] if after < len(problem) else problem.sections
    origins = np.flatnonzero(problem.last[:after] > start)
    origins = origins[problem.first[origins] < stop]
    table = problem.table[origins]
    first, last, _, alignment, fixed = table.T
    crosses = (first < start) | (last > stop)
    spans = crosses & (first <= start) & (last >= stop)
    fixed[crosses], alignment[crosses] = offsets[origins[crosses]], 1
    bottoms, sizes = _piles(fixed[spans], table[spans, 2])
    piles = np.column_stack(np.broadcast_arrays(start, stop, sizes, 1, bottoms))
    table[:, :2] = table[:, :2].clip(start, stop)
    return Problem.from_rows(
        np.concatenate([table[~spans], piles]),
        np.concatenate([problem.exact_bytes[origins[~spans]], sizes * problem.unit_bytes]),
        problem.unit_bytes,
        np.concatenate([origins[~spans], np.full(len(piles), FREE)]),
    )


def _piles(offsets: Integers, sizes: Integers) -> tuple[Integers, Integers]:
    """Merge the extents that touch."""
    bottoms = np.setdiff1d(offsets, offsets + sizes, assume_unique=True)
    tops = np.setdiff1d(offsets + sizes, offsets, assume_unique=True)
    return np.sort(bottoms), np.sort(tops) - np.sort(bottoms)
