"""Give each allocation its place: in the arena, in a result that is not made yet, or on the heap.

The arena is held for the whole call, beside the results. Where those are large, a temporary that dies
before a result is made borrows the result's memory, so the two do not add up.
"""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

from lastuse.ir.cut import find_cut
from lastuse.ir.devices import HOST_SPACE, bounded_spaces
from lastuse.ir.operators import HeapReason
from lastuse.ir.types import ALIGNMENT
from lastuse.placement import Buffer, height, lower_bound
from lastuse.placement.solver import solve_repeatably
from lastuse.plan.trace import Allocation, Trace

HEAP, ARENA = -1, 0  # the values of `Slot.block`; higher ones are results
WHOLE = -1  # the `Slot.offset` of a result that has lent its memory
_MOST_LENDERS = 16


@dataclass(frozen=True, slots=True)
class Slot:
    """The place of one allocation: a block of memory and an offset in it."""

    allocation: Allocation
    block: int = HEAP
    offset: int = 0

    @property
    def size(self) -> int:
        """The allocation's bytes."""
        return self.allocation.size


@dataclass(frozen=True)
class Layout:
    """The place in memory of everything that a program allocates.

    `placed` has a slot for each of the trace's allocations. `no_arena` says why there is none.
    """

    trace: Trace
    placed: tuple[Slot, ...]
    block_sizes: tuple[int, ...] = (0,)
    no_arena: str = ""

    @property
    def arena_bytes(self) -> int:
        """The size of the arena."""
        return self.block_sizes[ARENA]

    @property
    def slots(self) -> list[list[Slot] | None]:
        """For each instruction, its slots; None if its allocations are not known and all take the heap."""
        table: list[list[Slot]] = [[] for _ in self.trace.instructions]
        for slot in self.placed:
            table[slot.allocation.instruction].append(slot)
        unknown = {at for at, seen in self.trace.footprints.items() if any(item.unmeasured for item in seen)}
        return [None if self.no_arena or at in unknown else slots for at, slots in enumerate(table)]

    @cached_property
    def buffers(self) -> list[Buffer]:
        """The arena's placement problem."""
        return [_buffer(slot.allocation) for slot in self.placed if slot.block == ARENA]

    @cached_property
    def lower_bound_bytes(self) -> int:
        """The most bytes alive in the arena at once, which no placement could beat."""
        return lower_bound(self.buffers)

    @cached_property
    def peaks(self) -> dict[str, int]:
        """The most bytes held in each space. The arena is the host's."""
        lent: dict[int, int] = {}  # when each lender's memory is first taken
        for slot in self.placed:
            lent[slot.block] = min(lent.get(slot.block, slot.allocation.lower), slot.allocation.lower)
        heap = [
            (lent[slot.block] if slot.offset == WHOLE else slot.allocation.lower, slot.allocation)
            for slot in self.placed
            if slot.block == HEAP or slot.offset == WHOLE
        ]
        spaces = {HOST_SPACE, *self._bounded, *(item.space for item in self.trace.allocations)}
        peaks = {space: max(levels(self.trace, heap, space)) for space in sorted(spaces)}
        peaks[HOST_SPACE] += self.arena_bytes
        return peaks

    @cached_property
    def _bounded(self) -> frozenset[str]:
        return bounded_spaces(self.trace.instructions)

    @cached_property
    def space(self) -> str:
        """The fullest of the spaces that the budget bounds, which the next three members describe."""
        return max(sorted(self._bounded), key=self.peaks.__getitem__)

    @property
    def peak_bytes(self) -> int:
        """The most bytes held in `space`, including all of the arena."""
        return self.peaks[self.space]

    @cached_property
    def live_bytes(self) -> list[int]:
        """The bytes alive at each tick, in the arena or outside it."""
        return levels(self.trace, [(item.lower, item) for item in self.trace.allocations], self.space)

    def alive_at_peak(self) -> list[Slot]:
        """List the slots that are alive when the most bytes are, the largest first."""
        moment = self.live_bytes.index(max(self.live_bytes))
        inside = (slot for slot in self.placed if slot.allocation.space == self.space)
        alive = [slot for slot in inside if slot.allocation.lower <= moment < slot.allocation.upper]
        return sorted(alive, key=lambda slot: -slot.size)


def levels(trace: Trace, starts: list[tuple[int, Allocation]], space: str) -> list[int]:
    """Return the bytes that some allocations hold of a space at each tick, less the inputs freed so far."""
    changes = [0] * (trace.ticks[-1] + 2)
    for lower, allocation in starts:
        if allocation.space == space:
            changes[lower] += allocation.size
            changes[allocation.upper] -= allocation.size
    for allocation in trace.handed_over:
        if allocation.space == space:
            changes[allocation.upper] -= allocation.size
    if space == HOST_SPACE:
        for instruction, seen in trace.footprints.items():
            hidden = max(footprint.hidden for footprint in seen)
            changes[trace.ticks[instruction]] += hidden
            changes[trace.ticks[instruction + 1]] -= hidden
    return list(accumulate(changes))


def _buffer(allocation: Allocation) -> Buffer:
    return Buffer(allocation.lower, allocation.upper, allocation.size, ALIGNMENT)


def on_heap(trace: Trace, why: str) -> Layout:
    """Return the layout without an arena. `why` is the reason, for the report."""
    return Layout(trace, tuple(map(Slot, trace.allocations)), no_arena=why)


def in_arena(trace: Trace, may_borrow: bool) -> Layout:
    """Pack the temporaries into an arena. With `may_borrow`, they may also use results not yet made.

    That is not allowed where sizes vary, since a small result would then hold the memory of the largest.
    """
    plain = _packed(trace, {}, ())
    if not may_borrow or plain.peak_bytes <= 1.03 * max(plain.live_bytes):
        return plain
    loans, sizes = _loans(trace, plain.arena_bytes)
    return min(plain, _packed(trace, loans, sizes), key=lambda layout: layout.peak_bytes) if loans else plain


def _packed(trace: Trace, loans: dict[Allocation, Slot], lender_sizes: tuple[int, ...]) -> Layout:
    inside = [item for item in trace.allocations if not item.outside and item not in loans]
    buffers = list(map(_buffer, inside))
    offsets = solve_repeatably(buffers) if buffers else []
    slots = {
        **loans,
        **{item: Slot(item, ARENA, offset) for item, offset in zip(inside, offsets, strict=True)},
    }
    placed = tuple(slots.get(item) or Slot(item) for item in trace.allocations)
    return Layout(trace, placed, (height(buffers, offsets), *lender_sizes))


def _loans(trace: Trace, arena_bytes: int) -> tuple[dict[Allocation, Slot], tuple[int, ...]]:
    """Lend each large result's memory to temporaries that do not overlap: the largest first, then the
    latest.
    """
    results = [
        item
        for item in trace.allocations
        if item.outside is HeapReason.RESULT and item.space == HOST_SPACE and 16 * item.size >= arena_bytes
    ]
    measured = [
        item for item in results if not any(seen.unmeasured for seen in trace.footprints[item.instruction])
    ]
    guests = sorted(
        (item for item in trace.allocations if not item.outside), key=lambda item: (-item.size, -item.upper)
    )
    cut = find_cut(trace.instructions) or 0  # no loan lasts from forward to backward
    loans: dict[Allocation, Slot] = {}
    sizes: list[int] = []
    for result in sorted(measured, key=lambda item: -item.size)[:_MOST_LENDERS]:
        lender, taken = Slot(result, len(sizes) + 1), [(result.lower, trace.ticks[-1] + 1)]
        for guest in guests:
            place = bisect_left(taken, (guest.lower, guest.lower))
            free = (
                (guest.instruction < cut) == (result.instruction < cut)
                and place < len(taken)
                and guest.upper <= taken[place][0]
                and (not place or taken[place - 1][1] <= guest.lower)
            )
            if free and result.size // 4 < guest.size <= result.size and guest not in loans:
                taken.insert(place, (guest.lower, guest.upper))
                loans[guest] = replace(lender, allocation=guest)
        if len(taken) > 1:
            loans[result] = replace(lender, offset=WHOLE)
            sizes.append(result.size)
    return loans, tuple(sizes)
