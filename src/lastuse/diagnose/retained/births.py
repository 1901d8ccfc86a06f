"""Which storages are new, where and in which step each was made, and which lines' storages pile up."""

from __future__ import annotations

import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass

from torch import UntypedStorage

from lastuse.diagnose.retained.references import every_storage
from lastuse.internals import body_address
from lastuse.support.user_code import UNKNOWN_LINE, user_line


@dataclass(frozen=True)
class Birth:
    """A record of a new storage: its size, and the line and step that made it."""

    storage: weakref.ref[UntypedStorage]
    bytes: int
    source: str
    step: int


@dataclass
class Trend:
    """How the live storages from one line have changed, over the marks at which they were counted."""

    marks: int = 0
    most: int = 0
    rises: int = 0
    last_rise: int = 0
    longest_pause: int = 1
    bytes: int = 0
    swellings: int = 0

    def mark(self, count: int, size: int) -> None:
        """Record the number and the bytes of the storages at one more mark."""
        self.marks += 1
        self.swellings = self.swellings + 1 if size > self.bytes and 0 < count <= self.most else 0
        self.bytes = size
        if count > self.most:
            if self.rises:
                self.longest_pause = max(self.longest_pause, self.marks - self.last_rise)
            self.most, self.last_rise, self.rises = count, self.marks, self.rises + 1

    def is_multiplying(self) -> bool:
        """Whether their number keeps rising at its usual pace, where a bounded queue's levels off."""
        return self.rises >= 2 and self.marks - self.last_rise < self.longest_pause

    def is_swelling(self) -> bool:
        """Whether their size has risen at most marks in a row, as under repeated `cat`."""
        return self.swellings >= max(2, self.marks // 2)


class Births:
    """The register of the storages made inside a block.

    Holds storages weakly. One that no torch function returned is found by a search of the heap.
    """

    def __init__(self) -> None:
        self.alive: dict[int, Birth] = {}
        self.live_bytes = 0
        self.steps = 0
        self._trends: defaultdict[str, Trend] = defaultdict(Trend)
        self._counts: Counter[str] = Counter()
        self._sizes: Counter[str] = Counter()
        self._old = {body_address(storage): weakref.ref(storage) for storage in every_storage()}

    def add(self, storage: UntypedStorage, source: str | None = None) -> None:
        """Register a storage, unless it is known or older than the block."""
        key = body_address(storage)
        if key in self.alive or (key in self._old and self._old[key]() is storage):
            return
        watcher = weakref.ref(storage, lambda _: self._remove(key))
        self.alive[key] = birth = Birth(watcher, storage.nbytes(), source or user_line(), self.steps)
        self._count(birth, 1)

    def search(self) -> None:
        """Register the new storages that only a search of the heap finds."""
        for storage in every_storage():
            self.add(storage, UNKNOWN_LINE)

    def mark_step(self) -> bool:
        """Mark a step, and say whether the heap was searched.

        That is slow, so it is done at steps 1, 2, 4, 8 and so on.
        """
        searched = (self.steps + 1).bit_count() == 1
        if searched:
            self.search()
        self.steps += 1
        for source in list(self._counts):
            if searched or source != UNKNOWN_LINE:
                self._trends[source].mark(self._counts[source], self._sizes[source])
        return searched

    def size_of(self, key: int) -> int:
        """The size now, which `resize_` may have changed."""
        storage = self.alive[key].storage() if key in self.alive else None
        return 0 if storage is None else storage.nbytes()

    def are_growing(self, births: list[Birth]) -> bool:
        """Whether these storages, which have one holder, are more than one step's worth."""
        steps = {birth.step for birth in births if self._trends[birth.source].is_multiplying()}
        return len(steps) > 1 or any(self._trends[birth.source].is_swelling() for birth in births)

    def is_anything_growing(self) -> bool:
        """Whether any line's storages keep rising in number or in size."""
        return any(trend.is_multiplying() or trend.is_swelling() for trend in self._trends.values())

    def _remove(self, key: int) -> None:
        if (birth := self.alive.pop(key, None)) is not None:
            self._count(birth, -1)

    def _count(self, birth: Birth, sign: int) -> None:
        self._counts[birth.source] += sign
        self._sizes[birth.source] += sign * birth.bytes
        self.live_bytes += sign * birth.bytes
