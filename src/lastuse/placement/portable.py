"""The two heuristics without C++. Given the same order they give the same layouts as those in cpp/."""

from __future__ import annotations

import heapq

import numpy as np

from lastuse.placement.effort import Effort
from lastuse.placement.problem import FREE, Integers, Problem

_CALL_WORK = 3_000  # a few calls of numpy
_BLOCK = 512


def fill_skyline(problem: Problem, order: Integers, effort: Effort) -> Integers | None:
    """Give the lowest ledge the first buffer in order that lives within it, or else raise the ledge."""
    is_fixed = problem.fixed != FREE
    offsets = problem.fixed.copy()
    skyline = _Skyline(problem.sections, int((offsets + problem.size)[is_fixed].max(initial=0)))
    waiting = _Waiting(problem, order, effort)
    rows = problem.table.tolist()
    while waiting.count:
        if effort.exhausted:
            return None
        start, stop, level = skyline.remove_lowest()
        index = waiting.take(start, stop)
        if index is None:
            skyline.add(start, stop, skyline.lower_neighbour(start, stop))
            continue
        first, last, size, alignment, _ = rows[index]
        offsets[index] = offset = level + -level % alignment
        skyline.add(first, last, offset + size)
        skyline.add(start, first, level)
        skyline.add(last, stop, level)
    return offsets


def first_fit(problem: Problem, order: Integers, effort: Effort) -> Integers | None:
    """Give each buffer in turn the lowest gap. This takes quadratic time, which `effort` cuts short."""
    first, last, size, alignment, placed = problem.table[order].T.copy()
    for rank in np.flatnonzero(placed == FREE):
        if effort.exhausted:
            return None
        others = np.flatnonzero((first[:rank] < last[rank]) & (last[:rank] > first[rank]))
        others = others[placed[others].argsort()]
        floors = np.concatenate(([0], np.maximum.accumulate(placed[others] + size[others])))
        floors += -floors % alignment[rank]
        placed[rank] = floors[np.append(floors[:-1] + size[rank] <= placed[others], True).argmax()]
        effort.spend(6 * _CALL_WORK + int(rank) + 30 * len(others))
    return placed[order.argsort()]


class _Waiting:
    """The ranks of the buffers still to be placed, by first section, and the best rank in each block."""

    def __init__(self, problem: Problem, order: Integers, effort: Effort) -> None:
        self.count = int((problem.fixed == FREE).sum())
        self._taken = len(problem)
        self._order = order.tolist()
        self._ranks = np.where(problem.fixed == FREE, order.argsort(), self._taken)
        self._best = np.minimum.reduceat(self._ranks, np.arange(0, len(problem), _BLOCK))
        # What the last scan of each block found. A ledge that stops no later cannot find better there.
        self._found, self._found_stop = np.zeros((2, len(self._best)), np.int64)
        self._last = problem.last.copy()
        self._starts = np.searchsorted(problem.first, np.arange(problem.sections + 1)).tolist()
        self._effort = effort

    def take(self, start: int, stop: int) -> int | None:
        """Remove the first buffer in order that lives within the sections `[start, stop)`."""
        begin, end = self._starts[start], self._starts[stop]
        rank = (self._scan if end - begin <= 4 * _BLOCK else self._scan_blocks)(begin, end, stop)
        if rank == self._taken:
            return None
        index: int = self._order[rank]
        block = index // _BLOCK
        self._ranks[index] = self._taken
        if self._best[block] == rank:
            ranks = self._ranks[block * _BLOCK : (block + 1) * _BLOCK]
            self._best[block] = ranks[ranks.argmin()]
        self.count -= 1
        return index

    def _scan(self, begin: int, end: int, stop: int) -> int:
        self._effort.spend(_CALL_WORK + end - begin)
        ranks = self._ranks[begin:end][self._last[begin:end] <= stop]
        return int(ranks[ranks.argmin()]) if len(ranks) else self._taken

    def _scan_blocks(self, begin: int, end: int, stop: int) -> int:
        """Scan the blocks from the most promising on, until none that is left can do better."""
        blocks = slice(begin // _BLOCK, (end - 1) // _BLOCK + 1)
        hopes = np.maximum(self._best[blocks], self._found[blocks] * (self._found_stop[blocks] >= stop))
        rank = self._taken
        for place in hopes.argsort().tolist():
            if hopes[place] >= rank:
                break
            block = blocks.start + place
            low, high = block * _BLOCK, (block + 1) * _BLOCK
            found = self._scan(max(begin, low), min(end, high), stop)
            if begin <= low and high <= end:
                self._found[block], self._found_stop[block] = found, stop
            rank = min(rank, found)
        return rank


class _Skyline:
    """The top of what is placed, as ledges: the longest stretches of one level."""

    def __init__(self, sections: int, level: int) -> None:
        self._levels = {0: level}  # by start
        self._stops = {0: sections}  # by start
        self._starts = {sections: 0}  # by stop
        self._lowest = [(level, 0)]  # a heap, which may name ledges that are gone

    def remove_lowest(self) -> tuple[int, int, int]:
        while True:
            level, start = heapq.heappop(self._lowest)
            if self._levels.get(start) == level:
                return start, self._remove(start), level

    def lower_neighbour(self, start: int, stop: int) -> int:
        return min(self._levels[at] for at in (self._starts.get(start), stop) if at in self._levels)

    def add(self, start: int, stop: int, level: int) -> None:
        if start == stop:
            return
        if start in self._starts and self._levels[self._starts[start]] == level:
            start = self._starts[start]
            self._remove(start)
        if self._levels.get(stop) == level:
            stop = self._remove(stop)
        self._levels[start], self._stops[start], self._starts[stop] = level, stop, start
        heapq.heappush(self._lowest, (level, start))

    def _remove(self, start: int) -> int:
        stop = self._stops.pop(start)
        del self._levels[start], self._starts[stop]
        return stop
