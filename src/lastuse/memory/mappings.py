"""Parts of files mapped into memory, and the bytes of tensors as the operating system's calls take them."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

_FAILED = ctypes.c_void_p(-1).value
_MAP_FIXED = 0x10  # which Python does not name
_IN_MEMORY = {0x01021994: "tmpfs", 0x858458F6: "ramfs"}  # by the numbers that `statfs` gives
_READ_ONLY_LIBRARY = re.compile(r"^(\w+)-(\w+) r-.p .*\.so[.\d]*\n((?:[A-Z]\w+:.*\n)+)", re.MULTILINE)


class Mapping:
    """Mapped pages that NumPy can see. Python's own `mmap` would keep a descriptor open for each.

    No page is read until it is touched, and all are unmapped when the last array over them dies.
    """

    before_unmapping: Callable[[int], object] | None = None  # given the address; if it raises, the pages stay

    def __init__(self, descriptor: int, offset: int, length: int, sharing: int) -> None:
        skipped = offset % mmap.PAGESIZE
        self.address, self.offset, self.length = 0, offset - skipped, skipped + length
        self._unmap = libc().munmap
        self.address = self._map(descriptor, sharing)
        start = self.address + skipped
        self.__array_interface__ = {"data": (start, False), "shape": (length,), "typestr": "|u1"}

    def replace_file(self, descriptor: int) -> None:
        """Map another file privately at the same address."""
        self._map(descriptor, mmap.MAP_PRIVATE | _MAP_FIXED)

    def _map(self, descriptor: int, flags: int) -> int:
        access = mmap.PROT_READ | mmap.PROT_WRITE
        address: int = libc().mmap(self.address, self.length, access, flags, descriptor, self.offset)
        if address == _FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return address

    def __del__(self) -> None:
        if self.before_unmapping:
            self.before_unmapping(self.address)
        if self.address:
            self._unmap(self.address, self.length)


def can_map() -> bool:
    """Whether the system has private mappings. Windows has none, and there each window is a copy."""
    return hasattr(mmap, "MAP_PRIVATE")


def memory_file_system(place: Path | int) -> str | None:
    """The name of the file system of a path or a descriptor, if that keeps its files in memory."""
    if sys.platform != "linux":
        return None
    status = (ctypes.c_long * 32)()
    failed = libc().fstatfs(place, status) if isinstance(place, int) else libc().statfs(bytes(place), status)
    return None if failed else _IN_MEMORY.get(status[0] & 0xFFFFFFFF)


def outside_arena(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An empty tensor that does not come from torch's allocator, and so takes no planned slot."""
    return torch.from_numpy(np.empty(prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor, valid while the caller holds that."""
    return tensor.detach().view(-1).view(torch.uint8).numpy().data


def read_some(descriptor: int, room: memoryview, offset: int) -> int:
    """Read from a file into a tensor's memory, and return the number of bytes.

    That memory is read-only while it moves, and after a fork. A system call then fails, but a write mends it.
    """
    while True:
        try:
            return os.preadv(descriptor, [room], offset)
        except OSError as error:
            if error.errno != errno.EFAULT:
                raise
            room[0] = 0


@cache
def libc() -> Any:
    """Load the C library, with the types of its calls on mappings."""
    library, size, number = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t, ctypes.c_int
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = [ctypes.c_void_p, size, number, number, number, ctypes.c_int64]
    library.munmap.argtypes = [ctypes.c_void_p, size]
    library.madvise.argtypes = [ctypes.c_void_p, size, number]
    return library


@cache
def drop_library_pages() -> None:
    """Take the code and constants of shared libraries out of the resident set, once.

    Loading them touches tens of MiB that nothing reads again. What is needed comes back from its file.
    A mapping that has a page of its own, as after relocation, is left alone.
    """
    with suppress(OSError):
        for start, end, fields in _READ_ONLY_LIBRARY.findall(
            Path("/proc/self/smaps").read_text(errors="replace")
        ):
            if len(re.findall(r"^(?:Anonymous|Swap|Locked): +0 kB", fields, re.MULTILINE)) == 3:
                length = ctypes.c_size_t(int(end, 16) - int(start, 16))
                libc().madvise(ctypes.c_void_p(int(start, 16)), length, mmap.MADV_DONTNEED)
