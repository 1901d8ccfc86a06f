"""The collector for garbage cycles.

Only a write to a ref can close a cycle, so the search starts from `SUSPECTS` and sees nothing that they
cannot reach. It is trial deletion: an object with more references than that part of the heap accounts
for is held from outside, and what no such object leads to is garbage. It needs no roots from an engine.
"""

from __future__ import annotations

from collections.abc import Iterable
from time import perf_counter
from typing import Any

from lastuse.ir.graphs import components
from lastuse.ir.nodes import Source
from lastuse.refcount.heap import SUSPECTS, TALLY, drop, dup, write
from lastuse.refcount.objects import COUNTED, Counted, Ref

# A collection is due after this much allocation, or in proportion to the objects that outlived the last.
_MIN_OBJECTS = 10_000
_MIN_BYTES = 8 << 20
_BYTES_FOR_EACH_SURVIVOR = 2048


class Collector:
    """The collector of garbage cycles, and the schedule on which it runs."""

    def __init__(self) -> None:
        self.seconds = 0.0
        self._due_at_objects = _MIN_OBJECTS
        self._bytes_left = _MIN_BYTES
        self._written = False

    def note_write(self) -> None:
        """Record a write to a suspect ref, and collect if enough objects have been made."""
        self._written = True
        if TALLY.allocated >= self._due_at_objects:
            self.collect()

    def note_bytes(self, count: int) -> None:
        """Count the bytes of new tensors, and collect if there have been enough."""
        self._bytes_left -= count
        if self._bytes_left <= 0:
            self.collect()

    def finish(self, given_refs: bool) -> None:
        """Collect at the end of a call, unless it was given no ref and wrote to no suspect."""
        if given_refs or self._written:
            self.collect()
        self._written = False

    def collect(self) -> None:
        """Free all garbage cycles, and schedule the next collection."""
        start = perf_counter()
        garbage, survivors = _search()
        refs = tuple(dup(item) for item in garbage if type(item) is Ref)
        for ref in refs:
            write(ref, ())
        drop(refs)
        TALLY.collected += len(garbage)
        self._due_at_objects = TALLY.allocated + max(_MIN_OBJECTS, survivors)
        self._bytes_left = max(_MIN_BYTES, survivors * _BYTES_FOR_EACH_SURVIVOR)
        self.seconds += perf_counter() - start


COLLECTOR = Collector()


def garbage_cycles() -> list[list[Source]]:
    """List, for each garbage cycle, where each of its refs was made. It frees nothing."""
    garbage = dict.fromkeys(_search()[0])
    groups = components(garbage, lambda item: [child for child in _children(item) if child in garbage])
    cycles = [group for group in groups if len(group) > 1 or group[0] in _children(group[0])]
    return [[item.source for item in cycle if isinstance(item, Ref)] for cycle in cycles]


def _search() -> tuple[list[Counted], int]:
    """The garbage, and the number of other objects that were looked at."""
    inner: dict[Counted, int] = dict.fromkeys(SUSPECTS, 0)
    pending = list(inner)
    while pending:
        for child in _children(pending.pop()):
            if child not in inner:
                pending.append(child)
            inner[child] = inner.get(child, 0) + 1
    alive = _reachable(item for item, references in inner.items() if item.count > references)
    return [item for item in inner if item not in alive], len(alive)


def _reachable(roots: Iterable[Counted]) -> set[Counted]:
    pending = list(roots)
    found = set(pending)
    while pending:
        for child in _children(pending.pop()):
            if child not in found:
                found.add(child)
                pending.append(child)
    return found


def _children(parent: Counted) -> list[Counted]:
    found = []
    pending: list[Any] = list(parent.fields)
    while pending:
        value = pending.pop()
        if type(value) in COUNTED:
            found.append(value)
        elif type(value) is tuple:
            pending += value
    return found
