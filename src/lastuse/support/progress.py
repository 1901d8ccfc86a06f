"""Tell a person at a terminal what a long wait is for."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

QUIET_SECONDS = 3.0
_TICK_SECONDS = 0.5
_CLEAR_LINE = "\r\x1b[K"
_terminal = threading.Lock()  # held by the one wait that is shown


class _Stopwatch:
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


_stopwatch = _Stopwatch()


def waited_seconds() -> float:
    """What this process has spent on capturing, planning and building."""
    return _stopwatch.seconds


@contextmanager
def waiting(activity: str) -> Iterator[None]:
    """Once the block has taken `QUIET_SECONDS`, a line counts its time, and is wiped when it ends."""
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
    """A line that stays, also in a log."""
    if sys.stderr:
        _write(f"{_CLEAR_LINE if _terminal.locked() else ''}lastuse: {message}\n")


def _count(activity: str, done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(QUIET_SECONDS) or not _terminal.acquire(blocking=False):
        return
    while not done.is_set():
        _write(f"{_CLEAR_LINE}lastuse: {activity} ({time.monotonic() - start:.0f} s)")
        done.wait(_TICK_SECONDS)
    _write(_CLEAR_LINE)
    _terminal.release()


def _write(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
