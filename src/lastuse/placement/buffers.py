"""The problem as plain data, and the two measures of a layout.

    offset
      6 |      +-----+        a = Buffer(0, 2, size=4)
      4 +-----+|  b  |        b = Buffer(2, 4, size=3)
      3 |  a  |+-----+--+     c = Buffer(3, 5, size=3)
        |     |   |  c  |
      0 +-----+---+-----+     offsets [0, 3, 0]: the height is 6, and so is the lower bound
        0     2   3  4  5 time
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True, slots=True)
class Buffer:
    """`size` bytes, alive in `[lower, upper)`, at a multiple of `alignment`. `offset` fixes its place."""

    lower: int
    upper: int
    size: int
    alignment: int = 1
    offset: int | None = None


def lower_bound(buffers: Sequence[Buffer]) -> int:
    """The most bytes alive at once. No layout is lower."""
    changes: Counter[int] = Counter()
    for buffer in buffers:
        changes[buffer.lower] += buffer.size
        changes[buffer.upper] -= buffer.size
    return max(accumulate(changes[time] for time in sorted(changes)), default=0)


def height(buffers: Sequence[Buffer], offsets: Sequence[int]) -> int:
    """The bytes that a layout needs: where its highest buffer ends."""
    return max((offset + buffer.size for buffer, offset in zip(buffers, offsets, strict=True)), default=0)
