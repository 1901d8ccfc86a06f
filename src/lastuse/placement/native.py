"""The algorithms in cpp/, which are built on first use."""

from __future__ import annotations

import ctypes
from enum import IntEnum
from pathlib import Path

import numpy as np

from lastuse.placement.effort import Effort
from lastuse.placement.problem import Integers, Problem
from lastuse.support.build import CppSource, OptionalLibrary, notice, with_headers

_OUT_OF_MEMORY = -1


class SearchStatus(IntEnum):
    """How an exact search ended. It mirrors `SearchStatus` of cpp/search.h."""

    UNKNOWN = 0
    FOUND = 1
    IMPOSSIBLE = 2


def available() -> bool:
    """Return whether the C++ algorithms can be used. The first call builds them."""
    return library() is not None


def fill_skyline(problem: Problem, order: Integers, effort: Effort) -> Integers | None:
    """Place buffers by the skyline heuristic of cpp/skyline.h. It gives None if the effort ran out."""
    finished, offsets = _call("lastuse_fill_skyline", problem, effort, order)
    return offsets if finished else None


def first_fit(problem: Problem, order: Integers, effort: Effort) -> Integers | None:
    """Place buffers by the first-fit heuristic of cpp/first_fit.h. It gives None if the effort ran out."""
    finished, offsets = _call("lastuse_first_fit", problem, effort, order)
    return offsets if finished else None


def search(problem: Problem, capacity: int, seed: int, effort: Effort) -> tuple[SearchStatus, Integers]:
    """Search exactly for a layout, by cpp/search.h. The offsets mean something only if one was found."""
    highest = problem.highest_offsets(capacity)
    status, offsets = _call("lastuse_search", problem, effort, highest, ctypes.c_uint64(seed))
    return SearchStatus(status), offsets


def _call(
    name: str, problem: Problem, effort: Effort, column: Integers, *rest: object
) -> tuple[int, Integers]:
    offsets = np.zeros(len(problem), np.int64)
    column = np.ascontiguousarray(column, np.int64)
    shape = ctypes.c_size_t(len(problem)), ctypes.c_int64(problem.sections)
    function = getattr(library(), name)
    result = function(
        problem.table.ctypes, *shape, offsets.ctypes, ctypes.byref(effort), column.ctypes, *rest
    )
    if result == _OUT_OF_MEMORY:
        raise MemoryError(f"out of memory while placing {len(problem)} buffers")
    return result, offsets


def _load() -> ctypes.CDLL:
    """Build the library without fused multiply-adds, which would make the search differ between
    processors.
    """
    source = with_headers(Path(__file__).parent / "cpp" / "library.cpp")
    return CppSource("placement", source, ["-ffp-contract=off"], compiler_bytes=140 << 20).load()


library = OptionalLibrary(
    _load, lambda why: notice(f"buffers are placed by heuristics alone, which may take more memory: {why}")
)
