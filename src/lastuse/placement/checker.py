"""Check a layout. This shares no code with the solver."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence

from lastuse.errors import PlacementError
from lastuse.placement.buffers import Buffer


def check(buffers: Sequence[Buffer], offsets: Sequence[int], capacity: int | None = None) -> None:
    """Raise `PlacementError`, naming the buffers at fault, unless `offsets` is a valid layout."""
    events = sorted(
        event
        for index, buffer in enumerate(buffers)
        if buffer.size and buffer.lower < buffer.upper
        for event in ((buffer.lower, True, index), (buffer.upper, False, index))
    )
    alive: list[tuple[int, int, int]] = []
    for time, starts, index in events:
        span = (offsets[index], offsets[index] + buffers[index].size, index)
        place = bisect_left(alive, span)
        if not starts:
            del alive[place]
            continue
        for other in alive[max(place - 1, 0) : place + 1]:
            if other[0] < span[1] and span[0] < other[1]:
                raise PlacementError(f"buffers {other[2]} and {index} collide at time {time}")
        alive.insert(place, span)
