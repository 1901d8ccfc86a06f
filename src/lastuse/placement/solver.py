"""The placement solver's entry points: from buffers to their offsets."""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from numbers import Real

from lastuse.errors import PlacementError, UsageError
from lastuse.placement import native
from lastuse.placement.buffers import Buffer, height
from lastuse.placement.checker import check
from lastuse.placement.descent import Descent
from lastuse.placement.effort import Effort, run_for
from lastuse.placement.problem import reduce
from lastuse.support.units import parse_bytes

_MOST_WORK = 400_000_000
_LEAST_WORK = 30_000_000
_WASTE_WORTH_MOST_WORK = 0.01


def solve(
    buffers: Iterable[Buffer], capacity: int | str | None = None, time_limit: float = 10.0
) -> list[int]:
    """Find an offset for each buffer, such that no two that are alive together share a byte.

    Without `capacity`, this is the lowest layout found in `time_limit` seconds. With one, it is the first
    layout that fits, or else `PlacementError` is raised, whose `proved` says whether none exists. The same
    arguments give the same layout, unless time runs out.
    """
    if isinstance(time_limit, bool) or not isinstance(time_limit, Real) or not time_limit >= 0:
        raise UsageError(f"the time limit must be a number of seconds, 0 or more, but is {time_limit!r}")
    room = None if capacity is None else parse_bytes(capacity, "capacity")
    buffers = _listed(buffers)
    native.available()  # The one-time build does not count against the limit.
    deadline = time.monotonic() + time_limit
    descent = _start(buffers)

    def is_settled() -> bool:
        if room is None:
            return descent.height <= descent.bound
        return descent.height <= room or room < descent.bound

    def descend(effort: Effort) -> None:
        for _ in descent.steps(room, effort):
            if effort.exhausted or is_settled():
                return

    if not is_settled():
        run_for(deadline - time.monotonic(), descend)
    if room is not None and room < max(descent.height, descent.bound):
        raise _no_fit(descent, room, time_limit)
    return _offsets(buffers, descent)


def solve_repeatably(buffers: Sequence[Buffer]) -> list[int]:
    """Find a low layout quickly.

    Effort is counted and not timed, so the same problem always gives the same layout.

    The less there is left to save, the less work is spent on it.
    """
    descent = _start(buffers)
    padded_bound = descent.problem.peak * descent.problem.unit_bytes
    effort = Effort(allowed := _MOST_WORK)
    for _ in descent.steps(None, effort):
        waste = descent.height / max(descent.bound, padded_bound, 1) - 1
        worth = min(allowed, _LEAST_WORK + int(_MOST_WORK * waste / _WASTE_WORTH_MOST_WORK))
        effort.spend(allowed - worth)
        allowed = worth
        if waste <= 0 or effort.exhausted:
            break
    return _offsets(buffers, descent)


def check_fixed(buffers: Sequence[Buffer], ids: Sequence[str] | None = None) -> None:
    """Raise `PlacementError` if two buffers with fixed offsets collide."""
    fixed = [index for index, buffer in enumerate(buffers) if buffer.offset is not None]
    names = [index if ids is None else ids[index] for index in fixed]
    try:
        check([buffers[index] for index in fixed], [buffers[index].offset or 0 for index in fixed], ids=names)
    except PlacementError as error:
        raise PlacementError(f"no layout exists, because the fixed {error}", proved=True) from None


def _listed(buffers: Iterable[Buffer]) -> list[Buffer]:
    if not isinstance(buffers, Iterable):
        raise UsageError(f"buffers must be a sequence of Buffer, but is {buffers!r}")
    listed = list(buffers)
    for index, buffer in enumerate(listed):
        if not isinstance(buffer, Buffer):
            raise UsageError(f"buffer {index} must be a Buffer(lower, upper, size), but is {buffer!r}")
    return listed


def _start(buffers: Sequence[Buffer]) -> Descent:
    check_fixed(buffers)
    problem = reduce(buffers)
    highest_alone = height(buffers, [buffer.offset or 0 for buffer in buffers])
    return Descent(problem, max(problem.lower_bound_bytes(), highest_alone))


def _offsets(buffers: Sequence[Buffer], descent: Descent) -> list[int]:
    offsets = [buffer.offset or 0 for buffer in buffers]
    found = descent.offsets * descent.problem.unit_bytes
    for index, offset in zip(descent.problem.origins.tolist(), found.tolist(), strict=True):
        offsets[index] = offset
    return offsets


def _no_fit(descent: Descent, capacity: int, time_limit: float) -> PlacementError:
    if capacity < descent.bound:
        message = f"no layout fits {capacity} bytes: the buffers need at least {descent.bound}"
        return PlacementError(message, proved=True)
    advice = "without a C++ compiler there is no exact search"
    if native.available():
        advice = f"one may exist, so try a time limit longer than {time_limit:g} s"
    found = f"no layout was found that fits {capacity} bytes, and the lowest found takes {descent.height}"
    return PlacementError(f"{found}; {advice}")
