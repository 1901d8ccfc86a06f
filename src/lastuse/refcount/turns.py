"""The lock with which threads take turns on the heap. A thread gives it up while it runs an extern."""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from lastuse.refcount.cycles import COLLECTOR
from lastuse.refcount.heap import SUSPECTS, drop


class _HeapLock:
    """The lock on the heap of counted objects. Hold this with `with` to touch a count."""

    def __init__(self) -> None:
        self._released: deque[tuple[Any, bool]] = deque()
        self.reset()

    def reset(self) -> None:
        self._lock = threading.RLock()
        self._depth = 0

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        self._lock.release()
        self._settle()

    def call_outside(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        self.__exit__()
        try:
            return function(*args)
        finally:
            self.__enter__()

    def release(self, value: Any, may_cycle: bool) -> None:
        """Drop a reference from a finalizer, which Python may run anywhere: now, or when the turn ends."""
        self._released.append((value, may_cycle))
        self._settle()

    def _settle(self) -> None:
        while self._released and self._lock.acquire(blocking=False):
            self._depth += 1
            try:
                if self._depth > 1:
                    return
                self._drop_released()
            finally:
                self._depth -= 1
                self._lock.release()

    def _drop_released(self) -> None:
        any_may_cycle = False
        while self._released:
            value, may_cycle = self._released.popleft()
            any_may_cycle |= may_cycle
            drop(value)
        if any_may_cycle and SUSPECTS:
            COLLECTOR.collect()


TURN = _HeapLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=TURN.reset)
