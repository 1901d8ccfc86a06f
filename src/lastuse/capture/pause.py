"""A pause in a capture, during which this thread's torch functions work on real tensors, as in eager."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from lastuse.internals import no_modes

_paused_threads: set[int] = set()


def is_paused() -> bool:
    """Whether this thread is inside `tracing_paused`."""
    return bool(_paused_threads) and threading.get_ident() in _paused_threads


@contextmanager
def tracing_paused() -> Iterator[None]:
    """Run a block of this thread on real tensors, and record nothing of it."""
    _paused_threads.add(threading.get_ident())
    try:
        with no_modes():
            yield
    finally:
        _paused_threads.discard(threading.get_ident())
