"""Read records into the page cache ahead of their use, while earlier kernels run.

The page cache is not the process's, so this costs none of its memory. It keeps only a short lead, since a
file that is larger than the cache would otherwise push out what is still to be used.
"""

from __future__ import annotations

import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from lastuse.memory.records import Record

_LEAD_BYTES, _STEP_BYTES = 192 << 20, 8 << 20
_SAMPLES = 8
_PAUSE_SECONDS = 0.005


@contextmanager
def reading_ahead(records: Sequence[Record]) -> Iterator[None]:
    """`records` are in the order of their use. Where the cache has them, no thread is started."""
    records = [record for record in records if record.store.descriptor is not None]
    sampled = (*records[:: len(records) // _SAMPLES + 1], *records[-1:])
    if not hasattr(os, "RWF_NOWAIT") or all(map(_is_cached, sampled)):
        yield
        return
    done = threading.Event()
    uses = {record: record.uses for record in records}
    threading.Thread(target=_read, args=(records, uses, done), name="lastuse-read-ahead", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _descriptor(record: Record) -> int:
    assert record.store.descriptor is not None
    return record.store.descriptor


def _is_cached(record: Record) -> bool:
    try:
        os.preadv(_descriptor(record), [bytearray(1)], record.offset + record.nbytes // 2, os.RWF_NOWAIT)
    except OSError:  # it would have to wait, or the file system cannot say
        return False
    return True


def _read(records: Sequence[Record], uses: dict[Record, int], done: threading.Event) -> None:
    """A failure is left for the call itself to meet and report."""
    waiting: deque[Record] = deque()  # read, and not yet used
    with suppress(OSError), open(os.devnull, "wb", buffering=0) as sink:
        for record in records:
            while _unused_bytes(waiting, uses) > _LEAD_BYTES:
                if done.wait(_PAUSE_SECONDS):
                    return
            for start in range(0, record.nbytes, _STEP_BYTES):
                if done.is_set():
                    return
                length = min(_STEP_BYTES, record.nbytes - start)
                os.sendfile(sink.fileno(), _descriptor(record), record.offset + start, length)
            waiting.append(record)


def _unused_bytes(waiting: deque[Record], uses: dict[Record, int]) -> int:
    """Drops the records up to the last that the call has come to."""
    reached = max((at + 1 for at, record in enumerate(waiting) if record.uses > uses[record]), default=0)
    for _ in range(reached):
        waiting.popleft()
    return sum(record.nbytes for record in waiting)
