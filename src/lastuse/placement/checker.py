"""Check a layout. This shares no code with the solver."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from numbers import Integral

from lastuse.errors import PlacementError, UsageError
from lastuse.placement.buffers import Buffer


def check(
    buffers: Sequence[Buffer],
    offsets: Sequence[int],
    capacity: int | None = None,
    ids: Sequence[object] | None = None,
) -> None:
    """Raise `PlacementError` unless `offsets` is a valid layout. It names buffers by `ids`, or by index."""
    for what, values in (("offsets", offsets), ("ids", ids)):
        if values is not None and len(values) != len(buffers):
            raise UsageError(f"there are {len(buffers)} buffers, but {len(values)} {what}")
    names = range(len(buffers)) if ids is None else ids
    for name, buffer, offset in zip(names, buffers, offsets, strict=True):
        if fault := _fault(buffer, offset, capacity):
            raise PlacementError(f"buffer {name!r} {fault}")
    if collision := _collision(buffers, offsets):
        time, *pair = collision
        one, other = (f"[{offsets[index]}, {offsets[index] + buffers[index].size})" for index in pair)
        raise PlacementError(
            f"buffers {names[pair[0]]!r} and {names[pair[1]]!r} collide at time {time}: "
            f"they take the bytes {one} and {other}"
        )


def _fault(buffer: Buffer, offset: int, capacity: int | None) -> str | None:
    if not isinstance(offset, int | Integral) or offset < 0:
        return f"is at {offset!r}, which is no offset"
    if offset % buffer.alignment:
        return f"is at {offset}, which is not a multiple of its alignment, {buffer.alignment}"
    if buffer.offset not in (None, offset):
        return f"is at {offset}, but is fixed at {buffer.offset}"
    if capacity is not None and offset + buffer.size > capacity:
        return f"ends at {offset + buffer.size}, beyond the capacity of {capacity} bytes"
    return None


def _collision(buffers: Sequence[Buffer], offsets: Sequence[int]) -> tuple[int, int, int] | None:
    """The first time at which two buffers share a byte, and their indices."""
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
                return time, other[2], index
        alive.insert(place, span)
    return None
