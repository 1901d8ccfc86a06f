"""Search one window of time, around a buffer that sticks out, in place of the whole problem.

The exact search takes more than linear time. But a good layout of a model sticks out in a few places, or in
the same place of each layer, and what makes a capacity impossible is most often local too.
"""

from __future__ import annotations

from bisect import bisect_left
from itertools import product

import numpy as np

from lastuse.placement import native
from lastuse.placement.effort import Effort
from lastuse.placement.problem import FREE, Integers, Problem

_LEAST_REACH = 32
_PROOF_REACHES = (0, 2, 8, 32)
_WINDOW_WORK, _SORT_WORK, _LEAST_WORK = 200_000, 200, 500_000
_WORK_PER_BUFFER, _WORK_PER_PAIR = 4_000, 3


def search_work(problem: Problem) -> int:
    """Estimate the work of a search that seldom has to backtrack."""
    return len(problem) * (_WORK_PER_BUFFER + _WORK_PER_PAIR * len(problem))


def repair(problem: Problem, offsets: Integers, capacity: int, work: int, seed: int, effort: Effort) -> None:
    """Change `offsets` to fit `capacity`, with up to `work` for each window. They always stay valid.

    The buffers that live within a window are placed anew, and those that cross its edges stay put.
    """
    effort.spend(10 * len(problem))
    highest = problem.highest_offsets(capacity)
    answers: dict[bytes, Integers | None] = {}  # Repeated layers give the same window again and again.
    for index in np.flatnonzero(offsets > highest).tolist():
        reach = _LEAST_REACH
        while offsets[index] > highest[index]:
            window = _window(problem, offsets, *_edges(problem, index, reach))
            effort.spend(_WINDOW_WORK + len(problem))
            if effort.exhausted or search_work(window) > work or reach > problem.sections:
                return
            key = window.table.tobytes() + window.exact_bytes.tobytes()
            if key not in answers:
                with effort.at_most(min(work, _LEAST_WORK + 2 * search_work(window))):
                    status, layout = native.search(window, capacity, seed, effort)
                answers[key] = layout if status is native.SearchStatus.FOUND else None
            if (found := answers[key]) is not None:
                is_free = window.fixed == FREE
                offsets[window.origins[is_free]] = found[is_free]
            reach *= 2


def refute(problem: Problem, offsets: Integers, capacity: int, seed: int, effort: Effort) -> bool:
    """Return whether a window was found that cannot fit `capacity` even if nothing outside it counts."""
    too_high = np.flatnonzero(offsets > problem.highest_offsets(capacity))
    for reach, index in product(_PROOF_REACHES, too_high):
        start, stop = problem.first[index] - reach, problem.last[index] + reach
        origins = _alive(problem, start, stop)
        table = problem.table[origins]
        table[:, :2] = table[:, :2].clip(start, stop)
        window = Problem.from_rows(table, problem.exact_bytes[origins], problem.unit_bytes, origins)
        effort.spend(_WINDOW_WORK + len(problem) + _SORT_WORK * len(window))
        if effort.exhausted:
            break
        with effort.at_most(effort.left // 2):
            if native.search(window, capacity, seed, effort)[0] is native.SearchStatus.IMPOSSIBLE:
                return True
    return False


def _alive(problem: Problem, start: int, stop: int) -> Integers:
    return np.flatnonzero(problem.last[: bisect_left(problem.first, stop)] > start)


def _edges(problem: Problem, index: int, reach: int) -> tuple[int, int]:
    """Sections some way before and after a buffer's life: the emptiest, where a seam does least harm."""
    start, stop = int(problem.first[index]) - reach, int(problem.last[index]) + 2 * reach
    before, after = problem.loads[max(start, 0) :][: reach // 2], problem.loads[stop:][: reach // 2]
    return (
        start + int(before.argmin()) if start > 0 else 0,
        stop + int(after.argmin()) if len(after) else problem.sections,
    )


def _window(problem: Problem, offsets: Integers, start: int, stop: int) -> Problem:
    """The problem within the sections `[start, stop)`, with the buffers that cross an edge fixed."""
    origins = _alive(problem, start, stop)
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
