"""The problem as the algorithms see it: a table of integers, with time and bytes as coarse as they can be.

Time is cut into *sections*, one for each largest set of buffers that are alive together. Sizes and offsets
are counted in *units*. Buffers that can collide with nothing are left out. The lowest layout is unchanged.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from lastuse.errors import UsageError
from lastuse.placement.buffers import LARGEST, Buffer

Integers = NDArray[np.int64]

FREE = -1
"""In the column `fixed`: the solver chooses the offset."""


@dataclass(frozen=True)
class Problem:
    """A placement problem in reduced form.

    Each row of `table` is a `Buffer` of cpp/problem.h, which also says how the rows are sorted.
    """

    table: Integers
    exact_bytes: Integers
    """Each buffer's size before it was rounded up to units."""
    unit_bytes: int
    origins: Integers
    """Where each row was before sorting."""

    @classmethod
    def from_rows(cls, table: Integers, exact_bytes: Integers, unit_bytes: int, origins: Integers) -> Problem:
        """Turn the times in the first two columns into sections, and sort."""
        table = np.column_stack([*_sections(table[:, 0], table[:, 1]), table[:, 2:]])
        order = np.lexsort((exact_bytes, *table.T[::-1]))
        return cls(np.ascontiguousarray(table[order]), exact_bytes[order], unit_bytes, origins[order])

    def __len__(self) -> int:
        return len(self.table)

    @property
    def first(self) -> Integers:
        """Each buffer's first section."""
        return self.table[:, 0]

    @property
    def last(self) -> Integers:
        """The section just after each buffer's life."""
        return self.table[:, 1]

    @property
    def size(self) -> Integers:
        """Each buffer's size, in units."""
        return self.table[:, 2]

    @property
    def alignment(self) -> Integers:
        """Each buffer's alignment, in units."""
        return self.table[:, 3]

    @property
    def fixed(self) -> Integers:
        """Each buffer's fixed offset in units, or `FREE`."""
        return self.table[:, 4]

    @cached_property
    def sections(self) -> int:
        """The number of sections."""
        return int(self.last.max(initial=0))

    @cached_property
    def loads(self) -> Integers:
        """The units alive in each section."""
        changes = np.zeros(self.sections + 1, np.int64)
        np.add.at(changes, self.first, self.size)
        np.subtract.at(changes, self.last, self.size)
        return changes.cumsum()[:-1]

    @cached_property
    def peak(self) -> int:
        """The most units alive in any section."""
        return int(self.loads.max(initial=0))

    def lower_bound_bytes(self) -> int:
        """Return the fullest section's load, less the padding that its top buffer can do without."""
        if not len(self):
            return 0
        fullest = self.loads.argmax()
        padding = self.size * self.unit_bytes - self.exact_bytes
        alive = (self.first <= fullest) & (fullest < self.last)
        return self.peak * self.unit_bytes - int(padding[alive].max())

    def ends_bytes(self, offsets: Integers) -> Integers:
        """Return the byte at which each buffer ends, at these offsets."""
        return offsets * self.unit_bytes + self.exact_bytes

    def height_bytes(self, offsets: Integers) -> int:
        """Return the bytes that a layout with these offsets needs."""
        return int(self.ends_bytes(offsets).max(initial=0))

    def highest_offsets(self, capacity: int) -> Integers:
        """Return the highest offset that each buffer can have within `capacity` bytes.

        Fixed ones stay put.
        """
        highest = (capacity - self.exact_bytes) // self.unit_bytes
        return np.where(self.fixed == FREE, highest - highest % self.alignment, self.fixed)

    def next_height_bytes(self, capacity: int) -> int:
        """Return the least number of bytes above `capacity` at which a buffer can end."""
        return int(self.ends_bytes((capacity - self.exact_bytes) // self.unit_bytes + 1).min())


def reduce(buffers: Sequence[Buffer]) -> Problem:
    """Turn buffers into a `Problem`. `origins` of the result are indices into `buffers`."""
    rows = [(b.lower, b.upper, b.size, b.alignment, FREE if b.offset is None else b.offset) for b in buffers]
    table = np.array(rows, np.int64).reshape(-1, 5)
    origins = np.flatnonzero((table[:, 0] < table[:, 1]) & (table[:, 2] > 0))
    lower, upper, exact_bytes, alignment, fixed = table[origins].T
    if (exact_bytes + alignment).sum(dtype=float) > LARGEST:
        raise UsageError(f"the sizes and alignments of the buffers add up to more than {LARGEST} bytes")
    # Every offset is a multiple of the grain. Padding sizes to it loses nothing, and meets that alignment.
    grain = int(np.gcd.reduce(alignment)) or 1
    size = exact_bytes + -exact_bytes % grain
    unit = (
        int(np.gcd.reduce(np.concatenate([size, alignment[alignment != grain], fixed[fixed != FREE]]))) or 1
    )
    alignment = np.where(alignment == grain, 1, alignment // unit)
    fixed = np.where(fixed == FREE, FREE, fixed // unit)
    table = np.column_stack([lower, upper, size // unit, alignment, fixed])
    return Problem.from_rows(table, exact_bytes, unit, origins)


def _sections(lower: Integers, upper: Integers) -> tuple[Integers, Integers]:
    """Each life in sections. A section closes at the first end that follows a start."""
    ends = np.sort(upper)
    closings = np.unique(ends[np.searchsorted(ends, lower, side="right")])
    return np.searchsorted(closings, lower, side="right"), np.searchsorted(closings, upper, side="right")
