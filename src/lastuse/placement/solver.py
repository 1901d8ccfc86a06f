"""Choose offsets."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lastuse.errors import PlacementError
from lastuse.placement.buffers import Buffer, height


def solve(buffers: Sequence[Buffer], capacity: int | None = None, time_limit: float = 10.0) -> list[int]:
    """The lowest layout found, which fits `capacity` if one is given."""
    offsets = solve_repeatably(buffers)
    if capacity is not None and height(buffers, offsets) > capacity:
        raise PlacementError(f"no layout was found that fits {capacity} bytes")
    return offsets


def solve_repeatably(buffers: Sequence[Buffer]) -> list[int]:
    """A low layout, soon. The same problem always gives the same layout."""
    order = sorted(range(len(buffers)), key=lambda i: (buffers[i].offset is None, -buffers[i].size))
    lower, upper, size = (
        np.array([getattr(buffers[i], name) for i in order], np.int64) for name in ("lower", "upper", "size")
    )
    placed = np.zeros(len(order), np.int64)
    offsets = [0] * len(order)
    for rank, index in enumerate(order):
        buffer = buffers[index]
        offset = buffer.offset
        if offset is None:
            others = np.flatnonzero((lower[:rank] < buffer.upper) & (upper[:rank] > buffer.lower))
            others = others[placed[others].argsort()]
            floors = np.concatenate(([0], np.maximum.accumulate(placed[others] + size[others])))
            floors += -floors % buffer.alignment
            offset = int(floors[np.append(floors[:-1] + buffer.size <= placed[others], True).argmax()])
        placed[rank] = offsets[index] = offset
    return offsets
