"""One look at the heap: who keeps each new storage, as plain data that keeps nothing."""

from __future__ import annotations

import gc
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch

from lastuse.diagnose.retained.births import Births
from lastuse.diagnose.retained.holders import Heap, Holder

if TYPE_CHECKING:
    from lastuse.diagnose.retained.cycles import Cycle


@dataclass
class Survey:
    """Holders and cycles list new storages only. `unreached` are those that no name leads to."""

    holders: list[Holder] = field(default_factory=list)
    cycles: list[Cycle] = field(default_factory=list)
    unreached: set[int] = field(default_factory=set)


def survey(births: Births) -> Survey:
    if not births.alive:
        return Survey()
    everything = gc.get_objects()  # before the search makes objects of its own
    with torch._C.DisableTorchFunction():
        heap = Heap()
        result = _reachable(heap, births)
        if result.unreached:
            heap.search_libraries()
            result = _reachable(heap, births)
        if result.unreached:
            from lastuse.diagnose.retained.cycles import find_cycles  # its graph library is slow to import

            result.cycles = list(find_cycles(everything, heap.parents, result.unreached))
    return result


def _reachable(heap: Heap, births: Births) -> Survey:
    result = Survey(list(heap.holders()), [], set(births.alive))
    wanted = result.unreached - heap.training_state()
    for holder in result.holders:
        result.unreached.difference_update(holder.keys)
        holder.keys = [key for key in holder.keys if key in wanted]
    return result
