"""Tell a person at a terminal what a long wait is for."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

QUIET_SECONDS = 3.0
_TICK_SECONDS = 0.5
# The counter is on the line under the cursor, so that text which is half printed stays as it is.
_GO_BELOW = "\x1bD\x1bM\x1b7\x1bD\r"  # scroll if need be, save the cursor's place, and go down
_GO_BACK = "\x1b[K\x1b8"
_WIPE = "\x1b[J"  # all that follows the cursor
_terminal = threading.Lock()  # held by the one wait that is shown


class _WaitClock:
    """The time for which at least one wait has been going on."""

    def __init__(self) -> None:
        self.seconds, self._waits, self._start, self._lock = 0.0, 0, 0.0, threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._waits:
                self._start = time.monotonic()
            self._waits += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._waits -= 1
            if not self._waits:
                self.seconds += time.monotonic() - self._start


_stopwatch = _WaitClock()


def waited_seconds() -> float:
    """The seconds that this process has spent on capturing, planning and building."""
    return _stopwatch.seconds


@contextmanager
def waiting(activity: str) -> Iterator[None]:
    """Time a block. On a terminal, a line counts its seconds from `QUIET_SECONDS` on, and is then wiped."""
    if not (sys.stderr and sys.stderr.isatty()):
        with _stopwatch:
            yield
        return
    done = threading.Event()
    counter = threading.Thread(target=_count, args=(activity, done), daemon=True)
    counter.start()
    try:
        with _stopwatch:
            yield
    finally:
        done.set()
        counter.join()


def say(message: str) -> None:
    """Print a line on standard error that stays, also in a log."""
    if sys.stderr:
        _write(f"{_WIPE if _terminal.locked() else ''}lastuse: {message}\n")


def _count(activity: str, done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(QUIET_SECONDS) or not _terminal.acquire(blocking=False):
        return
    while not done.is_set():
        _write(f"{_GO_BELOW}lastuse: {activity} ({time.monotonic() - start:.0f} s){_GO_BACK}")
        done.wait(_TICK_SECONDS)
    _write(_WIPE)
    _terminal.release()


def _write(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
