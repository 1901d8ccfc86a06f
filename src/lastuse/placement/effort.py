"""The accounting of work and time, which says how long the algorithms may go on."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from threading import TIMEOUT_MAX

UNLIMITED = 2**62


class Effort(ctypes.Structure):
    """The work that is left, in steps of about a nanosecond. C++ shares it as `Effort` of cpp/problem.h.

    Work is counted and not timed, so that the same allowance always gives the same result.
    """

    _fields_ = (("left", ctypes.c_int64), ("stopped", ctypes.c_int64))
    left: int
    stopped: int

    def spend(self, work: int) -> None:
        """Count some work as done."""
        self.left -= work

    @property
    def exhausted(self) -> bool:
        """Whether the work is used up, or the time."""
        return self.left <= 0 or bool(self.stopped)

    @contextmanager
    def at_most(self, work: int) -> Iterator[None]:
        """Hold back all but `work` for the length of the block."""
        held_back = max(self.left - work, 0)
        self.left -= held_back
        try:
            yield
        finally:
            self.left += held_back


def run_for(seconds: float, task: Callable[[Effort], object]) -> None:
    """Run `task`, and exhaust its effort when the time is up or this thread is interrupted.

    Python cannot raise KeyboardInterrupt inside C++, so the task has a thread of its own.
    """
    effort = Effort(UNLIMITED, seconds <= 0)
    with ThreadPoolExecutor(1, "lastuse-placement") as pool:
        try:
            running = pool.submit(task, effort)
            wait([running], min(seconds, TIMEOUT_MAX))
        finally:
            effort.stopped = True
    running.result()
