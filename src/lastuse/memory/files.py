"""A checkpoint or a saved file as a store, and the windows through which parts of it come into memory.

A window is a private mapping of just the bytes that are wanted, and it is unmapped when its tensor dies. So
it adds no more to the resident set than its own size, and nothing that is done to it reaches the file.
Without the page cache, windows and pins are copies in anonymous memory.
"""

from __future__ import annotations

import ctypes
import hashlib
import mmap
import os
import threading
import weakref
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from lastuse.errors import FormatError, UsageError
from lastuse.memory import ahead, direct, net, page_cache
from lastuse.memory.direct import Span
from lastuse.memory.leases import Lease
from lastuse.memory.mappings import Mapping, bytes_of, can_map, memory_file_system, outside_arena, read_some
from lastuse.memory.store import unreadable

_STEP_BYTES = 256 << 10

_copies: set[weakref.ref[CopiedPin]] = set()


class File:
    """An open file, as a `Store` that is only read. It outlasts its name, also if that is given to another.

    Before it is overwritten, `overwriting.py` moves its descriptor and its mappings to a copy.
    """

    is_writable = False

    def __init__(self, descriptor: int, name: str) -> None:
        self.descriptor, self.name = descriptor, name
        self.folder = Path(name).absolute().parent
        self.lease: Lease | None = None
        self.windows: dict[int, weakref.ref[_Window]] = {}  # by their addresses
        self._is_copy = ctypes.c_int()  # the lease's thread sets it too
        self._lock = threading.RLock()  # of the stamp, and of the descriptor's position
        self._closer = weakref.finalize(self, _close, descriptor, None)
        self._closer.atexit = False
        self._stamp = self._read_stamp()
        self._is_on_disk = can_map() and memory_file_system(descriptor) is None

    @staticmethod
    def open(path: Path) -> File:
        """Open a file for reading, or raise `UsageError`."""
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
        """Its length in bytes."""
        return self._stamp[0]

    @property
    def is_copy(self) -> bool:
        """Whether it has moved to a copy. A read during which this became true must be made again."""
        return bool(self._is_copy)

    @property
    def is_direct(self) -> bool:
        return self._is_on_disk and not page_cache.is_used()

    def hold_weights(self) -> None:
        """Count it among the files that the page cache must have room for, once its header has been read."""
        if self._is_on_disk:
            page_cache.count(self, self.size)
            page_cache.check_room()
            if page_cache.is_forbidden():
                direct.evict(self.descriptor)

    def take_lease(self, folder: Path) -> bool:
        """Ask Linux to announce writers, and return whether it will. A copy would go to `folder`."""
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
                window.replace_file(self.descriptor)

    def read(self, offset: int, length: int) -> bytes:
        """Read some bytes. There are fewer only at the end of the file."""
        room = memoryview(bytearray(max(min(length, self.size - offset), 0)))
        self.read_into(room, offset)
        return bytes(room)

    def read_into(self, room: memoryview, offset: int) -> None:
        if self.is_direct:
            ahead.read_into(room, self, offset)
            return
        while room:
            was_copy = self.is_copy
            count = self._read_some(room, offset)
            if self.is_copy == was_copy:
                if not count:
                    raise unreadable(self.name)
                room, offset = room[count:], offset + count

    def _read_some(self, room: memoryview, offset: int) -> int:
        if hasattr(os, "preadv"):
            return read_some(self.descriptor, room, offset)
        with self._lock:
            os.lseek(self.descriptor, offset, os.SEEK_SET)
            data = os.read(self.descriptor, min(len(room), _STEP_BYTES))
        room[: len(data)] = data
        return len(data)

    def window(self, offset: int, length: int) -> Tensor:
        if self.is_direct:
            return torch.from_numpy(ahead.window(Span(self, offset, length)))
        if can_map():
            return torch.from_numpy(np.asarray(_Window(self, offset, length)))
        self.read_into(bytes_of(made := outside_arena((length,), torch.uint8)), offset)
        return made

    def write(self, offset: int, data: memoryview) -> None:
        raise UsageError(f"{self.name} is a checkpoint, which lastuse never writes")

    def grow(self, length: int) -> None:
        raise UsageError(f"{self.name} is a checkpoint, which lastuse never writes")

    def pin(self, offset: int, length: int) -> Tensor | None:
        """Map or copy some bytes to stay in memory. The sweeper may drop them when the limit is near."""
        if not can_map():
            return None
        if self.is_direct:
            return torch.from_numpy(np.asarray(CopiedPin(self, offset, length)))
        net.watch(window := _Window(self, offset, length))
        return torch.from_numpy(np.asarray(window))

    def unpin(self) -> None:
        """Do nothing, since a pin is unmapped with its tensor."""

    def digest(self, *ranges: tuple[int, int]) -> bytes:
        """The SHA-256 of some ranges of bytes, each from its start up to its end."""
        digest, room = hashlib.sha256(), memoryview(bytearray(_STEP_BYTES))
        for start, end in ranges:
            for offset in range(start, end, _STEP_BYTES):
                self.read_into(part := room[: end - offset], offset)
                digest.update(part)
        return digest.digest()

    def is_unchanged(self) -> bool:
        """Whether it still has its size and its time of last change."""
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

    def _read_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns


def _close(descriptor: int, lease: Lease | None) -> None:
    """A lease is known by its descriptor, so it ends before that can become another file's."""
    if lease is not None:
        lease.end()
    os.close(descriptor)


class _Window(Mapping):
    """A private mapping of part of a file, which follows that to its copy."""

    def __init__(self, file: File, offset: int, length: int) -> None:
        self._file, was_copy = file, file.is_copy
        super().__init__(file.descriptor, offset, length, mmap.MAP_PRIVATE)
        file.windows[self.address] = weakref.ref(self)
        if file.lease is not None:
            file.lease.add_window(self.address, self.length, self.offset)
        if file.is_copy != was_copy:
            self.replace_file(file.descriptor)

    def __del__(self) -> None:
        if self.address:
            self._file.windows.pop(self.address, None)
            if self._file.lease is not None:
                self._file.lease.remove_window(self.address)
        super().__del__()


class CopiedPin(_Window):
    """A pin in anonymous memory. It turns into a window if the net needs its room, or if its file moves."""

    def __init__(self, file: File, offset: int, length: int) -> None:
        self.span, self._was_copy = Span(file, offset, length), file.is_copy
        self._has_given_way = ctypes.c_bool()
        super().__init__(file, offset, length)
        net.watch_copy(self, file.descriptor, self._has_given_way)
        _copies.add(weakref.ref(self, _copies.discard))

    @property
    def is_lost(self) -> bool:
        """Whether it has turned into a window."""
        return self._has_given_way.value or self._file.is_copy != self._was_copy

    def _map(self, descriptor: int, flags: int) -> int:
        if self.address:
            return super()._map(descriptor, flags)
        self._pages = direct.new_pages(self.span.page_bytes)
        self._unmap = lambda *_: None  # those pages unmap themselves
        direct.read(self.span, self._pages)
        return self._pages.ctypes.data


def copied_pins() -> list[CopiedPin]:
    """List the pins that are copies in anonymous memory."""
    return [pin for reference in _copies.copy() if (pin := reference()) is not None]
