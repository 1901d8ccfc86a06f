"""Keep Python's cycle collector from walking millions of objects over and over while a model compiles."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_RARELY = 200_000  # allocations between collections of the youngest objects


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Raise the threshold of Python's cycle collector for the length of a block."""
    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0] and max(thresholds[0], _RARELY), *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
