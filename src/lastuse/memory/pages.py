"""What the kernel says of the pages under a tensor that lastuse did not allocate."""

from __future__ import annotations

import mmap
import os

import numpy as np

from lastuse.memory.mappings import libc

_PRESENT, _SWAPPED, _OF_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))


def absent_bytes(address: int, length: int) -> int:
    """Count the bytes of a range that are not resident: a mapped file's pages come in when touched."""
    return int(np.count_nonzero(_flags(address, length) & _PRESENT == 0)) * mmap.PAGESIZE


def drop_if_unwritten(address: int, length: int) -> None:
    """Take a file's pages out of the resident set. A page that was written would lose its value, so stays."""
    flags = _flags(address, length)
    of_file, held = flags & _OF_FILE != 0, flags & (_PRESENT | _SWAPPED) != 0
    if of_file.any() and not (held & ~of_file).any():
        libc().madvise(address - address % mmap.PAGESIZE, len(flags) * mmap.PAGESIZE, mmap.MADV_DONTNEED)


def _flags(address: int, length: int) -> np.ndarray[tuple[int], np.dtype[np.uint64]]:
    """A sandbox may hide them. Every page then counts as absent, and none is dropped."""
    first = address // mmap.PAGESIZE
    flags = np.zeros(-(-(address + length) // mmap.PAGESIZE) - first, np.uint64)
    if os.access("/proc/self/pagemap", os.R_OK):
        with open("/proc/self/pagemap", "rb", buffering=0) as table:
            os.preadv(table.fileno(), [flags.data], first * flags.itemsize)
    return flags
