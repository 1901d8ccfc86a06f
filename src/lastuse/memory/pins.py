"""Which stored tensors stay in a device's memory between calls.

The order in which a call reads its weights repeats, and on such a scan a cache by recency gains nothing. So a
fixed part is pinned: what saves most reading for its size, as far as each call leaves room.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import Protocol
from weakref import WeakKeyDictionary


class Pinnable(Protocol):
    """Stored elements that can be kept in the device's memory."""

    @property
    def pin_bytes(self) -> int:
        """The most that a pin takes."""

    @property
    def is_pinned(self) -> bool: ...

    def pin(self) -> None: ...

    def unpin(self) -> None: ...


class Pins:
    """The pins of all models on one device. A pin goes with its model."""

    def __init__(self) -> None:
        self._sizes: WeakKeyDictionary[Pinnable, int] = WeakKeyDictionary()
        self.lock = threading.RLock()

    @property
    def bytes(self) -> int:
        with self.lock:
            return sum(size for item, size in self._sizes.items() if item.is_pinned)

    def keep(self, wanted: Iterable[Pinnable], room_bytes: int) -> None:
        """Pin as many of `wanted`, the best first, as fit in the room. Other pins stay if there is room."""
        with self.lock:
            chosen: dict[Pinnable, int] = {}
            known = list(self._sizes)
            for item in (*wanted, *(item for item in known if item.is_pinned)):
                if item not in chosen and (size := item.pin_bytes) <= room_bytes:
                    chosen[item] = size
                    room_bytes -= size
            for item in known:
                if item not in chosen:
                    item.unpin()
                    del self._sizes[item]
            for item, size in chosen.items():
                if not item.is_pinned:
                    item.pin()
                    self._sizes[item] = size

    def clear(self) -> None:
        self.keep((), -1)
