"""Raising Python's recursion limit for as long as something needs it, and no longer."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Enough for every pass over a program that is nested as deeply as the parser allows.
_FRAMES_FOR_NESTING = 6000


class _RaisedLimit:
    """A context manager that counts the users of a raised limit, and restores it after the last."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users = 0
        self._original: int | None = None

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users and self._original is not None:
                sys.setrecursionlimit(self._original)
                self._original = None

    def widen(self, frames: int) -> None:
        """Allow `frames` more than the original limit. Only for use inside `with`."""
        with self._lock:
            self._original = self._original or sys.getrecursionlimit()
            sys.setrecursionlimit(max(sys.getrecursionlimit(), self._original + frames))


ALLOWANCE = _RaisedLimit()


@contextmanager
def room_for_nesting() -> Iterator[None]:
    """Raise the recursion limit for a block that walks deeply nested syntax."""
    with ALLOWANCE:
        ALLOWANCE.widen(_FRAMES_FOR_NESTING)
        yield
