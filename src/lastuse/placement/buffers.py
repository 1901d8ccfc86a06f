"""The placement problem as plain data, and the two measures of a layout.

offset
  6 |      +-----+        a = Buffer(0, 2, size=4)
  4 +-----+|  b  |        b = Buffer(2, 4, size=3)
  3 |  a  |+-----+--+     c = Buffer(3, 5, size=3)
    |     |   |  c  |
  0 +-----+---+-----+     offsets [0, 3, 0]: the height is 6, and so is the lower bound
    0     2   3  4  5 time
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from lastuse.errors import UsageError

LARGEST = 2**60
"""The most that a size, an offset or the sum of all sizes may be, so that 64 bits never overflow."""


@dataclass(frozen=True, slots=True)
class Buffer:
    """A block of `size` bytes, alive in `[lower, upper)`, at a multiple of `alignment`.

    `offset` fixes its place.
    """

    lower: int
    upper: int
    size: int
    alignment: int = 1
    offset: int | None = None

    def __post_init__(self) -> None:
        for name in ("lower", "upper", "size", "alignment", "offset"):
            value = getattr(self, name)
            if type(value) is not int and not (value is None and name == "offset"):
                object.__setattr__(self, name, _whole_number(value, name))
        if fault := self._fault():
            raise UsageError(fault)

    def _fault(self) -> str | None:
        offset = self.offset or 0
        if self.upper < self.lower:
            return f"upper ({self.upper}) is less than lower ({self.lower})"
        if self.size < 0:
            return f"size cannot be negative, but is {self.size}"
        if self.alignment < 1:
            return f"alignment must be at least 1, but is {self.alignment}"
        if offset < 0:
            return f"offset cannot be negative, but is {offset}"
        if offset % self.alignment:
            return f"offset ({offset}) is not a multiple of alignment ({self.alignment})"
        if max(self.size, self.alignment, offset) > LARGEST:
            return "size, alignment and offset must be at most 2**60"
        if self.lower < -(2**63) or self.upper >= 2**63:
            return "lower and upper must fit in a signed 64-bit integer"
        return None


def _whole_number(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise UsageError(f"{name} must be an integer, but is {value!r}")
    return operator.index(value)


def lower_bound(buffers: Sequence[Buffer]) -> int:
    """Return the most bytes alive at once. No layout is lower."""
    changes: Counter[int] = Counter()
    for buffer in buffers:
        changes[buffer.lower] += buffer.size
        changes[buffer.upper] -= buffer.size
    return max(accumulate(changes[time] for time in sorted(changes)), default=0)


def height(buffers: Sequence[Buffer], offsets: Sequence[int]) -> int:
    """Return the bytes that a layout needs: where its highest buffer ends."""
    return max((offset + buffer.size for buffer, offset in zip(buffers, offsets, strict=True)), default=0)
