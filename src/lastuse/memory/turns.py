"""The queue in which calls wait for room.

Calls start in the order in which they came, so none starves. One starts when it fits beside those that are
running, or when none is. Three rules keep the queue from standing still:

- A call inside another, on the same thread, never waits.
- A backward goes to the front, since it frees what its forward has saved.
- Nobody waits for a call that has stopped working, which may itself be waiting for the queue.
"""

from __future__ import annotations

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakSet

from lastuse.memory.pins import Demand

STALLED_SECONDS = 3.0  # for which a running call's thread has not used the processor
BACKWARD_SECONDS = 10.0  # after a forward, for which others wait for its backward to come
_POLL_SECONDS = 0.05


@dataclass(eq=False)
class Claim:
    """What one call reserves. Compiling takes whatever is free, and so is `exclusive`."""

    needed_bytes: int = 0
    demand: Demand | None = None  # for pins
    buffer_bytes: int = 0  # what it would read ahead into; the ledger cuts that to what is spare
    exclusive: bool = False
    is_backward: bool = False
    thread: int = field(default_factory=threading.get_ident)
    worked_seconds: float = -1.0  # its thread's processor time, when a waiting call last looked
    worked_at: float = 0.0  # when that was last seen to have grown

    def is_working(self) -> bool:
        """Whether a running claim's thread has lately used the processor."""
        if (worked := _processor_seconds(self.thread)) != self.worked_seconds:
            self.worked_seconds, self.worked_at = worked, time.monotonic()
        return time.monotonic() - self.worked_at < STALLED_SECONDS


@dataclass(frozen=True, eq=False)
class _Forward:
    """A call that holds what it has saved until its backward."""

    thread: int
    ended_at: float


class Turns:
    """The claims on one device. `fits` says whether the device has room for so many more bytes."""

    def __init__(self, fits: Callable[[int], bool]) -> None:
        self._fits = fits
        self._changed = threading.Condition()
        self._waiting: deque[Claim] = deque()
        self._forwards: WeakSet[_Forward] = WeakSet()
        self.running: tuple[Claim, ...] = ()

    @property
    def reserved_bytes(self) -> int:
        """What the running calls have reserved together."""
        return sum(claim.needed_bytes for claim in self.running)

    @contextmanager
    def taken(self, claim: Claim) -> Iterator[None]:
        """Wait for a claim's turn, and hold it inside a block."""
        try:
            self._wait(claim)
            yield
        finally:
            with self._changed:
                self.running = tuple(other for other in self.running if other is not claim)
                if claim in self._waiting:
                    self._waiting.remove(claim)
                self._changed.notify_all()

    def expect_backward(self) -> object:
        """Return a token. While it lives, a thread that lacks room waits, and does not plan anew."""
        with self._changed:
            self._forwards.add(forward := _Forward(threading.get_ident(), time.monotonic()))
        return forward

    def keep_this_thread(self) -> None:
        """Forget the claims of other threads, in a forked child."""
        self._changed, self._waiting = threading.Condition(), deque()
        self._forwards = WeakSet()
        self.running = tuple(claim for claim in self.running if claim.thread == threading.get_ident())

    def _wait(self, claim: Claim) -> None:
        with self._changed:
            if not any(other.thread == claim.thread for other in self.running):
                backwards = sum(other.is_backward for other in self._waiting)
                self._waiting.insert(backwards if claim.is_backward else len(self._waiting), claim)
                while self._waiting[0] is not claim or not self._may_start(claim):
                    self._changed.wait(_POLL_SECONDS)
                self._waiting.popleft()
                self._changed.notify_all()
            self.running += (claim,)

    def _may_start(self, claim: Claim) -> bool:
        if not any(map(Claim.is_working, self.running)) and not self._awaits_backward():
            return True
        if claim.exclusive or any(other.exclusive for other in self.running):
            return False
        return self._fits(self.reserved_bytes + claim.needed_bytes)

    def _awaits_backward(self) -> bool:
        """A thread that is in the queue makes no backward until it is out."""
        waiting, since = {claim.thread for claim in self._waiting}, time.monotonic() - BACKWARD_SECONDS
        return any(item.thread not in waiting and item.ended_at > since for item in self._forwards)


def _processor_seconds(thread: int) -> float:
    if sys.platform == "linux":
        return time.clock_gettime(time.pthread_getcpuclockid(thread))
    return time.process_time()
