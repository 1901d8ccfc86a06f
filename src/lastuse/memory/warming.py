"""Bring files into the page cache, where that has room for them, while a call's first kernels run."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from lastuse.memory import direct, page_cache
from lastuse.memory.records import Record, RecordRange

_STEP_BYTES = 8 << 20
_SAMPLES = 4


@contextmanager
def warming(records: Sequence[Record]) -> Iterator[None]:
    """Read records into the page cache, in their order, during a block. If they are there, do nothing."""
    sampled = (*records[:: len(records) // _SAMPLES + 1], *records[-1:])
    if sys.platform != "linux" or all(map(_is_cached, sampled)) or not page_cache.has_room():
        yield
        return
    done = threading.Event()
    threading.Thread(target=_read, args=(records, done), name="lastuse-warming", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _is_cached(record: Record) -> bool:
    descriptor = record.store.descriptor
    return descriptor is None or bool(direct.cached_bytes(descriptor, record.offset + record.nbytes // 2, 1))


def _read(records: Sequence[Record], done: threading.Event) -> None:
    """A failure is left for the call itself to meet and report."""
    with suppress(OSError), open(os.devnull, "wb", buffering=0) as sink:
        for record in records:
            for store, offset, length in RecordRange(record, range(record.count)).span.cut(_STEP_BYTES):
                if done.is_set():
                    return
                if store.descriptor is not None:
                    os.sendfile(sink.fileno(), store.descriptor, offset, length)
