"""What one call takes from torch's caching allocator on a GPU, and gives back before it returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from lastuse.internals import can_watch_gpu_blocks, watching_gpu_blocks

# The allocator rounds a request up to a unit. A block for a large one is not split for a small rest.
UNIT_BYTES, SMALL_BYTES = 512, 1 << 20


class Temporaries(NamedTuple):
    """What a call held at its peak beyond what it has kept."""

    bytes: int
    large_blocks: int
    freed: tuple[int, ...]  # the size of each block that it gave back at any time, as far as that is known


def measure(call: Callable[[], Any], device: str) -> tuple[Any, Temporaries]:
    """Run a call, and return its result and its scratch."""
    if not can_watch_gpu_blocks():
        return _by_statistics(call, device)
    with watching_gpu_blocks() as reported:
        result = call()
    changes = list(_own(reported))
    large = (1 if change > 0 else -1 for change in changes if abs(change) > SMALL_BYTES)
    freed = tuple(-change for change in changes if change < 0)
    return result, Temporaries(_given_back(changes), _given_back(large), freed)


def may_be_same_request(first_bytes: int, second_bytes: int) -> bool:
    """Whether one request can get blocks of both sizes."""
    rest = SMALL_BYTES if min(first_bytes, second_bytes) > SMALL_BYTES else 0
    return abs(first_bytes - second_bytes) <= rest


def _own(changes: Iterable[int]) -> Iterator[int]:
    """The changes without the frees of older blocks, such as the garbage collector may make."""
    held: Counter[int] = Counter()
    for change in changes:
        if change > 0 or held[-change]:
            held[abs(change)] += 1 if change > 0 else -1
            yield change


def _given_back(changes: Iterable[int]) -> int:
    """How far their sum ends below its peak."""
    levels = list(accumulate(changes, initial=0))
    return max(levels) - levels[-1]


def _by_statistics(call: Callable[[], Any], device: str) -> tuple[Any, Temporaries]:
    """The statistics are the whole device's, so what other threads allocate meanwhile counts too."""
    torch.cuda.reset_peak_memory_stats(device)
    result = call()
    figures = torch.cuda.memory_stats(device)
    taken, blocks = (
        figures.get(f"{name}.peak", 0) - figures.get(f"{name}.current", 0)
        for name in ("allocated_bytes.all", "allocation.large_pool")
    )
    return result, Temporaries(taken, blocks, (taken,) if taken else ())
