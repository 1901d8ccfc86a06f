"""The way between the host and a GPU: a ring of slots, each with a pinned half and a half on the device.

    host or file <-- the host --> pinned <-- side stream --> device <-- the caller's stream --> tensor

The host runs ahead of the GPU, so an upload overlaps earlier kernels by as much as the ring holds. No tensor
of the caller's is ever touched by the side stream, so the allocator needs to know nothing of it.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

_SLOTS = 8
_LEAST_BYTES, _USUAL_BYTES, _MOST_BYTES = 256 << 10, 32 << 20, 256 << 20
SHARE = 16  # of a limit on memory, the ring takes at most one part in this many
_MOST_FILLERS, _LEAST_PART_BYTES = 4, 1 << 20

_lock = threading.RLock()
_links: dict[torch.device, Link] = {}
_capacities: dict[torch.device, int] = {}

# Gets the number of a chunk's first element, and the chunk in pinned memory, to fill or to empty.
ChunkHandler = Callable[[int, Tensor], None]


class Place(NamedTuple):
    """A range of elements on the host, by which a read finds the writes that it must wait for."""

    owner: object
    start: int
    stop: int

    def overlaps(self, other: Place) -> bool:
        """Whether the two have an element in common."""
        return self.owner is other.owner and self.start < other.stop and other.start < self.stop


@dataclass
class _Slot:
    """One slot of the ring.

    `copied` is recorded after each copy between its halves, and `used` after each use of the device's half.
    """

    pinned: Tensor
    on_device: Tensor
    copied: torch.Event
    used: torch.Event
    arriving: tuple[Place, Callable[[], None]] | None = None  # a download that the host has yet to take

    def free(self) -> None:
        """Wait until the pinned half may be written."""
        self.copied.synchronize()
        if self.arriving is not None:
            self.arriving[1]()
            self.arriving = None


class Link:
    """The ring of one device. It serves one transfer at a time."""

    def __init__(self, device: torch.device, capacity_bytes: int) -> None:
        self._device, self._side = device, torch.Stream(device)
        with torch.inference_mode(False):
            pinned = torch.empty(capacity_bytes, dtype=torch.uint8, device="cpu", pin_memory=True)
            halves = [(part, torch.empty_like(part, device=device)) for part in pinned.chunk(_SLOTS)]
        self._slots = deque(_Slot(*pair, torch.Event(device), torch.Event(device)) for pair in halves)
        for slot in self._slots:  # kernels may still be at work on what had this memory before
            slot.used.record(torch.accelerator.current_stream(device))

    def upload(self, target: Tensor, dtype: torch.dtype, fill: ChunkHandler) -> None:
        """Fill a vector on the device with elements that cross as `dtype`."""
        stream = torch.accelerator.current_stream(self._device)
        with _lock:
            for slot, start, pinned, staged in self._chunks(len(target), dtype):
                fill(start, pinned)
                self._cross(slot, staged, pinned)
                stream.wait_event(slot.copied)
                target[start : start + len(staged)].copy_(staged)
                slot.used.record(stream)

    def download(self, source: Tensor, place: Place, take: ChunkHandler) -> None:
        """Start to bring a vector to the host. `take` is called later, at the latest by `settle`."""
        stream = torch.accelerator.current_stream(self._device)
        with _lock:
            for slot, start, pinned, staged in self._chunks(len(source), source.dtype):
                stream.wait_event(slot.used)  # the last use may have been on another stream
                staged.copy_(source[start : start + len(staged)])
                slot.used.record(stream)
                self._cross(slot, pinned, staged)
                slot.arriving = place, partial(take, start, pinned)

    def settle(self, place: Place | None = None) -> None:
        """Wait for the downloads that write to a place, by default for all. They end in their order."""
        with _lock:
            due = [
                at + 1
                for at, slot in enumerate(self._slots)
                if slot.arriving and (place is None or place.overlaps(slot.arriving[0]))
            ]
            for slot in list(self._slots)[: max(due, default=0)]:
                slot.free()

    def _chunks(self, count: int, dtype: torch.dtype) -> Iterator[tuple[_Slot, int, Tensor, Tensor]]:
        """The oldest slot for each chunk in turn, with the chunk's start and its place in both halves."""
        step = len(self._slots[0].pinned) // dtype.itemsize
        for start in range(0, count, step):
            slot = self._slots[0]
            slot.free()
            self._slots.rotate(-1)
            length = min(step, count - start)
            yield slot, start, slot.pinned.view(dtype)[:length], slot.on_device.view(dtype)[:length]

    def _cross(self, slot: _Slot, target: Tensor, source: Tensor) -> None:
        self._side.wait_event(slot.used)
        with self._side:
            target.copy_(source, non_blocking=True)
        slot.copied.record(self._side)


def fillers() -> int:
    """How many threads fill a slot together. One alone copies more slowly than the link carries."""
    return min(torch.get_num_threads(), _MOST_FILLERS)


def in_threads(fill: ChunkHandler) -> ChunkHandler:
    """Wrap a `fill` that reads a file, so that several threads share a large chunk."""

    def fill_together(start: int, chunk: Tensor) -> None:
        first, *others = chunk.chunk(max(min(fillers(), chunk.nbytes // _LEAST_PART_BYTES), 1))
        jobs = [_helpers().submit(fill, start + at * len(first), part) for at, part in enumerate(others, 1)]
        try:
            fill(start, first)
        finally:
            wait(jobs)  # the slot must not be written once its turn is over
        for job in jobs:
            job.result()

    return fill_together


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MOST_FILLERS - 1, thread_name_prefix="lastuse-fill")


def link_to(device: torch.device) -> Link:
    """Return a device's ring, which is made at its first use."""
    with _lock:
        if device not in _links:
            _links[device] = Link(device, capacity_bytes(device))
        return _links[device]


def sent(vector: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Upload a vector of the host's, without making the host wait."""

    def fill(start: int, chunk: Tensor) -> None:
        chunk.copy_(vector[start : start + len(chunk)])

    link_to(device).upload(made := torch.empty(len(vector), dtype=dtype, device=device), vector.dtype, fill)
    return made


def settle(device: torch.device, place: Place | None = None) -> None:
    """Wait for a device's downloads to a place, by default for all."""
    if link := _links.get(device):
        link.settle(place)


def suit(device: torch.device, limit_bytes: int) -> None:
    """Size the ring for a limit on the device. Torch rounds pinned memory up to a power of two."""
    capacity = 1 << (min(max(limit_bytes // SHARE, _LEAST_BYTES), _MOST_BYTES).bit_length() - 1)
    with _lock:
        if device in _links and capacity_bytes(device) != capacity:
            _links[device].settle()
            torch.accelerator.synchronize(device)
            del _links[device]
        _capacities[device] = capacity


def capacity_bytes(device: torch.device) -> int:
    """The size of a device's ring, whether or not it has been made."""
    return _capacities.get(device, _USUAL_BYTES)


def held_bytes(device: torch.device) -> int:
    """What the ring takes on the device: nothing before the first transfer."""
    return capacity_bytes(device) if device in _links else 0
