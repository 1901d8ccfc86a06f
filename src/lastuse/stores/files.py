"""Files that hold tensors, and the windows through which parts of them come into memory.

A window is a private mapping of just the bytes that are wanted, and it is unmapped when its tensor dies. So
it adds no more to the resident set than its own size, and nothing that is done to it reaches the file.
"""

from __future__ import annotations

import ctypes
import hashlib
import mmap
import os
import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lastuse.errors import FormatError, UsageError
from lastuse.stores import sweeper
from lastuse.stores.leases import Lease

_FAILED = ctypes.c_void_p(-1).value
_MAP_FIXED = 0x10  # which Python does not name
_STEP_BYTES = 256 << 10


class File:
    """An open file. It stays readable when its name is removed, or given to another.

    Before it is overwritten, `overwriting.py` moves its descriptor and its mappings to a copy.
    """

    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor, self.name = descriptor, name
        self.folder = Path(name).absolute().parent
        self.lease: Lease | None = None
        self.windows: dict[int, weakref.ref[_Mapping]] = {}  # by their addresses
        self._is_copy = ctypes.c_int()  # the lease's thread sets it too
        self._lock = threading.RLock()  # of the stamp, and of the descriptor's position
        self._closer = weakref.finalize(self, _close, descriptor, None)
        self._closer.atexit = False
        self._stamp = self._read_stamp()

    @staticmethod
    def open(path: Path) -> File:
        if path.exists() and not path.is_file():
            raise UsageError(f"cannot read {path}: it is not a file")
        try:
            return File(os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0)), str(path))
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from None

    @property
    def alias(self) -> str:
        """A path by which a library opens this very file. On Windows an open file keeps its name."""
        path = f"/dev/fd/{self.descriptor}"
        return path if os.path.exists(path) else self.name

    @property
    def size(self) -> int:
        return self._stamp[0]

    @property
    def is_copy(self) -> bool:
        """A read during which this became true may have met the writer, and must be made again."""
        return bool(self._is_copy)

    def take_lease(self, folder: Path) -> bool:
        """Whether it got one. A copy would go to `folder`."""
        self.lease = Lease.take(self.descriptor, folder, self._is_copy)
        self._closer.detach()
        self._closer = weakref.finalize(self, _close, self.descriptor, self.lease)
        self._closer.atexit = False
        return self.lease is not None

    def move_to(self, copy: int) -> None:
        """From now on read another descriptor's file, which has the same bytes."""
        with self._lock:
            if self.lease is not None:
                self.lease.end()
            os.dup2(copy, self.descriptor, inheritable=False)
            self._stamp, self._is_copy.value = self._read_stamp(), True
        for reference in self.windows.copy().values():
            if (window := reference()) is not None:
                window.map_again()

    def read(self, offset: int, length: int) -> bytes:
        """Fewer bytes only at the end of the file."""
        room = memoryview(bytearray(max(min(length, self.size - offset), 0)))
        self.read_into(room, offset)
        return bytes(room)

    def read_into(self, room: memoryview, offset: int) -> None:
        while room:
            was_copy = self.is_copy
            count = self._read_some(room, offset)
            if self.is_copy == was_copy:
                if not count:
                    raise self.unreadable()
                room, offset = room[count:], offset + count

    def _read_some(self, room: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return os.preadv(self.descriptor, [room], offset)
        with self._lock:
            os.lseek(self.descriptor, offset, os.SEEK_SET)
            data = os.read(self.descriptor, min(len(room), _STEP_BYTES))
        room[: len(data)] = data
        return len(data)

    def digest(self, *ranges: tuple[int, int]) -> bytes:
        """The SHA-256 of some ranges of bytes, each from its start up to its end."""
        digest, room = hashlib.sha256(), memoryview(bytearray(_STEP_BYTES))
        for start, end in ranges:
            for offset in range(start, end, _STEP_BYTES):
                self.read_into(part := room[: end - offset], offset)
                digest.update(part)
        return digest.digest()

    def is_unchanged(self) -> bool:
        if self._read_stamp() == self._stamp:
            return True
        with self._lock:  # another thread may be moving it
            return self._read_stamp() == self._stamp

    def check_unchanged(self) -> None:
        if not self.is_unchanged():
            raise FormatError(
                f"{self.name} has been overwritten since the model's weights were mapped from it; "
                "load the model again"
            )

    def unreadable(self) -> FormatError:
        return FormatError(f"{self.name} has been cut short since it was opened, or cannot be read")

    def _read_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


def _close(descriptor: int, lease: Lease | None) -> None:
    """A lease is known by its descriptor, so it ends before that can become another file's."""
    if lease is not None:
        lease.end()
    os.close(descriptor)


@dataclass(eq=False)
class Record:
    """The elements of one tensor in a file. While it is pinned, its pages stay in memory between uses."""

    file: File
    offset: int  # in bytes
    dtype: torch.dtype
    count: int
    pinned: Tensor | None = None
    uses: int = 0  # how often it has been read, by which reading ahead keeps pace

    @property
    def nbytes(self) -> int:
        return self.count * self.dtype.itemsize

    @property
    def is_aligned(self) -> bool:
        return self.offset % self.dtype.itemsize == 0

    def window(self, start: int, count: int) -> Tensor:
        """`count` elements from the `start`th on, to be read and not written."""
        self.uses += 1
        if (pinned := self.pinned) is not None:
            return pinned if count == self.count else pinned[start : start + count]
        if not (self.is_aligned and can_map()):
            made = outside_arena((count,), self.dtype)
            self.read_into(made, start)
            return made
        offset, length = self.offset + start * self.dtype.itemsize, count * self.dtype.itemsize
        return torch.from_numpy(map_bytes(self.file, offset, length, mmap.MAP_PRIVATE)).view(self.dtype)

    def read_into(self, target: Tensor, start: int) -> None:
        """Fill a contiguous tensor of the record's dtype, without mapping anything."""
        self.uses += 1
        self.file.read_into(bytes_of(target), self.offset + start * self.dtype.itemsize)

    def pin(self, sweepable: bool) -> None:
        """The sweeper may drop the pages of a `sweepable` one when the process nears its limit."""
        if self.pinned is None and self.is_aligned and can_map():
            pages = map_bytes(self.file, self.offset, self.nbytes, mmap.MAP_PRIVATE)
            if sweepable:
                sweeper.watch(pages)
            self.pinned = torch.from_numpy(pages).view(self.dtype)

    def unpin(self) -> None:
        self.pinned = None


class _Mapping:
    """Mapped pages that NumPy can see. Python's own `mmap` would keep a descriptor open for each."""

    def __init__(self, file: File, offset: int, length: int, sharing: int) -> None:
        skipped, was_copy = offset % mmap.PAGESIZE, file.is_copy
        self._file, self._offset, self._length = file, offset - skipped, skipped + length
        self._unmap, self._address = libc().munmap, 0
        self._address = address = self._map(sharing)
        self.__array_interface__ = {"data": (address + skipped, False), "shape": (length,), "typestr": "|u1"}
        file.windows[address] = weakref.ref(self)
        if file.lease is not None:
            file.lease.add_window(address, self._length, self._offset)
        if file.is_copy != was_copy:
            self.map_again()

    def map_again(self) -> None:
        """At the same address, over the file that the descriptor now reads."""
        self._map(mmap.MAP_PRIVATE | _MAP_FIXED)

    def _map(self, flags: int) -> int:
        access, file = mmap.PROT_READ | mmap.PROT_WRITE, self._file
        address: int = libc().mmap(self._address, self._length, access, flags, file.descriptor, self._offset)
        if address == _FAILED:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), file.name)
        return address

    def __del__(self) -> None:
        if self._address:
            self._file.windows.pop(self._address, None)
            if self._file.lease is not None:
                self._file.lease.remove_window(self._address)
            self._unmap(self._address, self._length)


def can_map() -> bool:
    """Windows has no private mappings, and there each window is a copy."""
    return hasattr(mmap, "MAP_PRIVATE")


def map_bytes(file: File, offset: int, length: int, sharing: int) -> np.ndarray[Any, Any]:
    """An array of bytes over part of a file. No page is read until it is touched."""
    return np.asarray(_Mapping(file, offset, length, sharing))


def outside_arena(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An empty tensor that does not come from torch's allocator, and so takes no planned slot."""
    return torch.from_numpy(np.empty(prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)


def bytes_of(tensor: Tensor) -> memoryview:
    """The memory of a contiguous tensor, valid while the caller holds that."""
    return tensor.detach().view(-1).view(torch.uint8).numpy().data


@cache
def libc() -> Any:
    library, size, number = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t, ctypes.c_int
    library.mmap.restype = ctypes.c_void_p
    library.mmap.argtypes = [ctypes.c_void_p, size, number, number, number, ctypes.c_int64]
    library.munmap.argtypes = [ctypes.c_void_p, size]
    library.madvise.argtypes = [ctypes.c_void_p, size, number]
    return library
