"""One look at the heap: who keeps each new storage, as plain data that keeps nothing."""

from __future__ import annotations

import gc
from dataclasses import dataclass, field
from typing import Any

from lastuse.diagnose.retained.births import Births
from lastuse.diagnose.retained.cycles import Cycle, find_cycles
from lastuse.diagnose.retained.garbage import young_garbage
from lastuse.diagnose.retained.holders import Heap, Retainer
from lastuse.diagnose.retained.references import closure, with_graphs
from lastuse.internals import DisableTorchFunction


@dataclass
class HeapSurvey:
    """The result of one search of the heap.

    Holders and cycles list new storages only. `unreached` are those that no name leads to.
    """

    holders: list[Retainer] = field(default_factory=list)
    cycles: list[Cycle] = field(default_factory=list)
    unreached: set[int] = field(default_factory=set)


def young_cycles(births: Births) -> list[Cycle]:
    """Find the garbage cycles among young objects, at a cost that does not grow with the heap."""
    with DisableTorchFunction():
        return list(find_cycles(with_graphs(young_garbage()), set(births.alive)))


def survey(births: Births) -> HeapSurvey:
    """Search the whole heap for what keeps each new storage."""
    if not births.alive:
        return HeapSurvey()
    everything = gc.get_objects()  # before the search makes objects of its own
    with DisableTorchFunction():
        heap = Heap()
        result = _reachable(heap, births)
        if result.unreached:
            heap.search_libraries()
            result = _reachable(heap, births)
        if result.unreached:
            result.cycles = list(find_cycles(_unreached(everything, heap), result.unreached))
    return result


def _reachable(heap: Heap, births: Births) -> HeapSurvey:
    result = HeapSurvey(list(heap.holders()), [], set(births.alive))
    wanted = result.unreached - heap.training_state()
    for holder in result.holders:
        result.unreached.difference_update(holder.keys)
        holder.keys = [key for key in holder.keys if key in wanted]
    return result


def _unreached(everything: list[Any], heap: Heap) -> dict[int, Any]:
    found = closure((value for value in everything if id(value) not in heap.parents), heap.parents)
    return {key: value for key, value in found.items() if key not in heap.parents}
