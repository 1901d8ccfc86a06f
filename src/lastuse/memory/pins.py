"""Which stored tensors stay in a device's memory between calls.

The order in which a call reads its weights repeats, and on such a scan a cache by recency gains nothing. So
what is read most often is pinned, over all recent calls of all models, as far as each call leaves room. A
draft model thus comes before the one that checks it, and what every token reads before a mixture's experts.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary, WeakSet

_PLAN_MEMORY = 0.9  # what is left of a plan's share of the calls after one more call
_USE_MEMORY = 0.995  # the same for an expert, which only some calls use
_ADVANTAGE = 1.5  # another must be read this much more often to take a pin's place
_MOST_CALLS = 16  # of a plan, after which the pins are chosen anew


class Pinnable(Protocol):
    """Stored elements that can be kept in the device's memory."""

    @property
    def pin_bytes(self) -> int:
        """The most that a pin takes."""

    @property
    def is_pinned(self) -> bool:
        """Whether they are in memory now."""

    def pin(self) -> None:
        """Bring them into memory, to stay."""

    def unpin(self) -> None:
        """Give their memory back."""


@dataclass(eq=False)
class Demand:
    """What one plan reads, and how often it has been called."""

    reads: Mapping[Pinnable, float]  # how many times in a call; 0 for what `Pins.note_uses` hears of
    share: float = 0.0  # of recent calls
    calls: int = 0
    next_choice: int = 0  # the call at which the pins are chosen anew
    spare_bytes: int = 0  # the room that the last choice for it left


class _Total(NamedTuple):
    """The bytes of all pins, as of a number of changes and of items."""

    changes: int
    items: int
    bytes: int


class Pins:
    """The pins of all models on one device. A pin goes with its model."""

    def __init__(self) -> None:
        self._sizes: WeakKeyDictionary[Pinnable, int] = WeakKeyDictionary()
        self._demands: WeakSet[Demand] = WeakSet()
        # Each one's rate of use, and the number of the call at which it had that rate.
        self._uses: WeakKeyDictionary[Pinnable, tuple[float, int]] = WeakKeyDictionary()
        self._calls = self._changes = 0
        self._total = _Total(0, 0, 0)
        self.lock = threading.RLock()

    @property
    def bytes(self) -> int:
        """What the pins take. A call asks several times, so it is added up only after a change."""
        with self.lock:
            if (now := (self._changes, len(self._sizes))) != self._total[:2]:
                self._total = _Total(*now, sum(size for item, size in self._sizes.items() if item.is_pinned))
            return self._total.bytes

    def note_change(self) -> None:
        """Say that something has been pinned or unpinned. It needs no lock."""
        self._changes += 1

    def note_uses(self, items: Iterable[Pinnable]) -> None:
        """Count a reading that no plan could foresee."""
        with self.lock:
            for item in items:
                self._uses[item] = self._rate_of_use(item) + 1 - _USE_MEMORY, self._calls

    def keep(self, demand: Demand | None, room_bytes: int, running: Iterable[Demand] = ()) -> None:
        """Fit the pins to the room at the start of a call. Only what that call may read is pinned anew.

        The pins of `running` calls stay first, since they would be fetched again at once.
        """
        with self.lock:
            spare = room_bytes - self.bytes
            if demand is not None:
                self._count_call(demand)
            is_due = demand is not None and (demand.calls >= demand.next_choice or spare > demand.spare_bytes)
            if spare >= 0 and not is_due:
                return
            in_use = [item for other in running for item in other.reads if item.is_pinned]
            spare = self._choose((*in_use, *self._ranked(demand)), room_bytes)
            if demand is not None:
                demand.next_choice = demand.calls + min(demand.calls, _MOST_CALLS)
                demand.spare_bytes = spare

    def drop(self, is_unwanted: Callable[[Pinnable], bool]) -> None:
        """Unpin those that are unwanted."""
        with self.lock:
            for item in filter(is_unwanted, list(self._sizes)):
                item.unpin()
                del self._sizes[item]
                self.note_change()

    def clear(self) -> None:
        """Unpin all."""
        self.drop(lambda item: True)

    def _count_call(self, demand: Demand) -> None:
        self._demands.add(demand)
        for other in self._demands:
            other.share *= _PLAN_MEMORY
        demand.share += 1 - _PLAN_MEMORY
        demand.calls += 1
        self._calls += 1

    def _rate_of_use(self, item: Pinnable) -> float:
        rate, call = self._uses.get(item, (0.0, 0))
        return float(rate * _USE_MEMORY ** (self._calls - call))

    def _ranked(self, demand: Demand | None) -> list[Pinnable]:
        """Those that are pinned or demanded. Of equals the smallest come first, which saves most reads."""
        pinned = [item for item in self._sizes if item.is_pinned]
        rates = {item: self._rate_of_use(item) for item in (*(demand.reads if demand else ()), *pinned)}
        for other in self._demands:
            for item in rates.keys() & other.reads.keys():
                rates[item] += other.share * other.reads[item]
        for item in pinned:
            rates[item] *= _ADVANTAGE
        return sorted(rates, key=lambda item: (-rates[item], not item.is_pinned, item.pin_bytes))

    def _choose(self, ranked: Iterable[Pinnable], room_bytes: int) -> int:
        """Pin just those that fit, the first first. Returns the room that is left."""
        chosen: dict[Pinnable, int] = {}
        for item in ranked:
            if item not in chosen and (size := item.pin_bytes) <= room_bytes:
                chosen[item] = size
                room_bytes -= size
        self.drop(lambda item: item not in chosen)
        for item, size in chosen.items():
            if not item.is_pinned:
                item.pin()
                self._sizes[item] = size
                self.note_change()
        return room_bytes
