"""The most memory that a block allocates at once, kernel scratch included, by PyTorch's own profiler."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from lastuse.errors import UsageError
from lastuse.internals import EventType, is_profiling


@dataclass
class Peak:
    """The most bytes allocated at once, and the device that held them."""

    bytes: int = 0
    device: str = "cpu"


@contextmanager
def measuring_peak() -> Iterator[Peak]:
    """Measure a block's peak. It is filled in when the block ends, for the device with the highest."""
    if is_profiling():
        raise UsageError("a peak cannot be measured while torch.profiler is running")
    peak = Peak()
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        yield peak
    results: Any = profiler.kineto_results
    sizes: dict[tuple[str, int], int] = {}
    totals: Counter[str] = Counter()
    for event in sorted(
        _allocations(results.experimental_event_tree()), key=lambda event: event.start_time_ns
    ):
        device, size = str(event.extra_fields.device), event.extra_fields.alloc_size
        block = (device, event.extra_fields.ptr)
        totals[device] -= sizes.pop(block, 0)  # freeing what is older than the block makes no room
        if size > 0:
            sizes[block] = size
            totals[device] += size
        if totals[device] > peak.bytes:
            peak.bytes, peak.device = totals[device], device


def _allocations(roots: Iterable[Any]) -> Iterator[Any]:
    events = list(roots)
    for event in events:
        events += event.children
        if event.tag == EventType.Allocation:
            yield event
