"""Reading and writing files past the page cache, with `O_DIRECT`.

That moves whole pages, to and from memory that starts at a page. Each transfer opens the file anew by its
descriptor, which may meanwhile have come to stand for a copy. Where the file system refuses, the transfer
goes through the page cache, and its pages are dropped at once.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lastuse.memory.mappings import Mapping, libc
from lastuse.memory.store import Store, unreadable

Pages = NDArray[np.uint8]  # memory that starts at a page
_Transfer = Callable[[int, list[memoryview], int], int]  # `os.preadv` or `os.pwritev`

HUGE_PAGE = 2 << 20
STEP_BYTES = 2 << 20  # what goes at once through a buffer, or through the page cache
_WRITE_AND_WAIT = 7  # all three flags of `sync_file_range`


class Span(NamedTuple):
    """A range of a store's bytes."""

    store: Store
    offset: int
    length: int

    @property
    def end(self) -> int:
        """The offset after its last byte."""
        return self.offset + self.length

    @property
    def skipped(self) -> int:
        """The bytes before it in its first page."""
        return self.offset % mmap.PAGESIZE

    @property
    def page_bytes(self) -> int:
        """The length of the whole pages that hold it."""
        return in_pages(self.skipped + self.length)

    def within(self, pages: Pages) -> Pages:
        """Its own bytes among those of its pages."""
        return pages[self.skipped : self.skipped + self.length]

    def cut(self, most_bytes: int) -> list[Span]:
        """Split it into spans of at most `most_bytes`."""
        starts = range(self.offset, self.end, most_bytes)
        return [Span(self.store, start, min(most_bytes, self.end - start)) for start in starts]


def in_pages(length: int) -> int:
    """Round a length up to whole pages."""
    return length + -length % mmap.PAGESIZE


def new_pages(length: int) -> Pages:
    """Anonymous memory, in huge pages as far as they fit: a disk fills those twice as fast."""
    padded = length + -length % HUGE_PAGE  # Linux then starts it at a huge page
    memory = mmap.mmap(-1, padded, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.resize(length)
    with suppress(OSError):  # a kernel may have none
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)


def read(span: Span, pages: Pages | None = None) -> Pages:
    """Read a span's pages into `pages`, or into new ones, and return its own bytes there."""
    store, pages = span.store, new_pages(span.page_bytes) if pages is None else pages
    while True:
        was_copy = store.is_copy
        count = _transfer(os.preadv, store, pages[: span.page_bytes], span.offset - span.skipped)
        if store.is_copy == was_copy:
            break
    if count < span.skipped + span.length:
        raise unreadable(store.name)
    return span.within(pages)


def write(store: Store, offset: int, data: Pages) -> None:
    """Write any bytes of a file that ends with a whole page. No other write to it may run meanwhile.

    Data that lies in its pages as it will in the file's is not copied, but for its two ends.
    """
    span = Span(store, offset, len(data))
    head = min(-offset % mmap.PAGESIZE, span.length)
    body = (span.length - head) // mmap.PAGESIZE * mmap.PAGESIZE
    if body and (data.ctypes.data - offset) % mmap.PAGESIZE == 0:
        _write_pages(store, data[head : head + body], offset + head)
        rest = [Span(store, offset, head), Span(store, offset + head + body, span.length - head - body)]
    else:
        rest = span.cut(STEP_BYTES - mmap.PAGESIZE)
    if rest := [part for part in rest if part.length]:
        pages = new_pages(max(part.page_bytes for part in rest))
        for part in rest:
            _write_through(pages[: part.page_bytes], part, data[part.offset - offset : part.end - offset])


def evict(descriptor: int, offset: int = 0, length: int = 0) -> None:
    """Write out a file's pages, and drop those that nobody maps. A `length` of 0 is up to its end."""
    libc().sync_file_range(descriptor, ctypes.c_int64(offset), ctypes.c_int64(length), _WRITE_AND_WAIT)
    with suppress(OSError):  # the net may have closed it
        os.posix_fadvise(descriptor, offset, length, os.POSIX_FADV_DONTNEED)


def cached_bytes(descriptor: int, offset: int, length: int) -> int:
    """Count the bytes of a range that are in the page cache. Linux says all, if we may not write the file."""
    mapping = Mapping(descriptor, offset, length, mmap.MAP_PRIVATE)
    flags = (ctypes.c_ubyte * (in_pages(mapping.length) // mmap.PAGESIZE))()
    libc().mincore(ctypes.c_void_p(mapping.address), ctypes.c_size_t(mapping.length), flags)
    return bytes(flags).count(1) * mmap.PAGESIZE


def _write_through(pages: Pages, span: Span, data: Pages) -> None:
    """The first and the last page keep what the file has around the span."""
    first, last = span.offset - span.skipped, len(pages) - mmap.PAGESIZE
    for start in {0 if span.skipped else None, last if span.end % mmap.PAGESIZE else None}:
        if start is not None:
            read(Span(span.store, first + start, mmap.PAGESIZE), pages[start:])
    span.within(pages)[:] = data
    _write_pages(span.store, pages, first)


def _write_pages(store: Store, pages: Pages, offset: int) -> None:
    if _transfer(os.pwritev, store, pages, offset) < len(pages):
        raise OSError(errno.EIO, f"{store.name} could not be written")


def _transfer(move: _Transfer, store: Store, pages: Pages, offset: int) -> int:
    """The bytes that moved, which are fewer only at the end of the file."""
    assert store.descriptor is not None
    try:
        opened = _open_directly(store.descriptor, os.O_RDONLY if move is os.preadv else os.O_WRONLY)
    except OSError:
        return _through_cache(move, store.descriptor, pages, offset)
    try:
        done = 0
        while done < len(pages) and done % mmap.PAGESIZE == 0:
            if not (count := move(opened, [pages[done:].data], offset + done)):
                break
            done += count
        return done
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EFAULT):  # it wants larger blocks, or other memory
            raise
        return _through_cache(move, store.descriptor, pages, offset)
    finally:
        os.close(opened)


def _open_directly(descriptor: int, access: int) -> int:
    return os.open(f"/proc/self/fd/{descriptor}", access | os.O_DIRECT)


def _through_cache(move: _Transfer, descriptor: int, pages: Pages, offset: int) -> int:
    """The page cache may hold a huge page's worth as one piece, which it drops only whole."""
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)  # so the kernel reads no more than it is asked
    done = 0
    while done < len(pages):
        start = offset + done
        if not (count := move(descriptor, [pages[done : done + STEP_BYTES].data], start)):
            break
        evict(descriptor, start - start % HUGE_PAGE, STEP_BYTES + HUGE_PAGE)
        done += count
    return done
