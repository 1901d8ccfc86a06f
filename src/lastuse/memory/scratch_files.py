"""Scratch files, and the folder that they are in.

Each tensor has a file of its own, without a name. So only this process can open it, and the kernel frees it
when the last process that maps it has let go. Its blocks are taken at once, so that no write can fail later.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import platformdirs
import torch
from torch import Tensor

from lastuse.errors import UsageError
from lastuse.memory import ahead, direct, net, page_cache
from lastuse.memory.direct import Span
from lastuse.memory.mappings import Mapping, libc, memory_file_system, read_some
from lastuse.support.units import format_bytes

_LOWEST_DESCRIPTOR = 1024  # lower ones are left to the program, since `select` takes no others
_MOST_DESCRIPTORS = 1 << 17  # more than a process can have mappings

writing = threading.Lock()  # held during a write by a descriptor, and during a fork


class ScratchFile:
    """A `Store` with one storage in it, whose memory is a shared mapping of the whole file.

    After a fork the descriptor may come to stand for a copy of the file: see `allocator/mappings.h`.
    """

    name, is_writable, is_copy = "a scratch file", True, False

    def __init__(self, descriptor: int) -> None:
        self.descriptor, self.address, self._length = descriptor, 0, 0
        self._holder: weakref.ref[Any] | None = None  # of the memory: a `Mapping`, or a storage of the net's
        self._serial: int | None = None  # of a mapping that the net has made

    @property
    def is_direct(self) -> bool:
        return not page_cache.is_used()

    @staticmethod
    def create(length: int) -> ScratchFile:
        """Make a file of zeros in the scratch folder, with its blocks taken."""
        import fcntl

        try:
            with tempfile.TemporaryFile(dir=usable_folder()) as unnamed:
                try:
                    descriptor = fcntl.fcntl(unnamed, fcntl.F_DUPFD_CLOEXEC, _LOWEST_DESCRIPTOR)
                except OSError:
                    descriptor = os.dup(unnamed.fileno())
        except OSError as error:
            raise unusable(error.strerror) from None
        file = ScratchFile(descriptor)
        weakref.finalize(file, os.close, descriptor).atexit = False
        file.grow(length)
        return file

    @staticmethod
    def of_net(storage: torch.UntypedStorage) -> ScratchFile | None:
        """The file that the net has given a storage, if any. The net also closes it."""
        if (found := net.find(storage.data_ptr())) is None:
            return None
        file = ScratchFile(found.descriptor)
        file.address, file._length = storage.data_ptr(), storage.nbytes()
        file._holder, file._serial = weakref.ref(storage), found.serial
        page_cache.count(file, file._length)
        return file

    def map(self, length: int) -> np.ndarray[Any, Any]:
        """Map the file, as the memory of its storage."""
        mapping = Mapping(self.descriptor, 0, length, mmap.MAP_SHARED)
        self.address, self._length, self._holder = mapping.address, length, weakref.ref(mapping)
        net.watch(mapping, self.descriptor)
        return np.asarray(mapping)

    def is_mapped(self) -> bool:
        """Whether the memory at its address is still this file's. A storage can be freed, or resized."""
        if self._holder is None or self._holder() is None:
            return False
        if not net.is_loaded():
            return True
        return (found := net.find(self.address)) is not None and self._serial in (None, found.serial)

    def drop_pages(self) -> None:
        """Take it out of the resident set, and out of the page cache if that is not to be used."""
        if net.is_loaded():
            net.drop_pages(self.address)
        elif self._holder and (mapping := self._holder()):
            libc().madvise(mapping.address, mapping.length, mmap.MADV_DONTNEED)
        if self.is_direct:
            direct.evict(self.descriptor)

    def read_into(self, room: memoryview, offset: int) -> None:
        if self.is_direct:
            ahead.read_into(room, self, offset)
            return
        while room:
            if not (count := read_some(self.descriptor, room, offset)):
                raise EOFError(f"a read goes past the end of {self.name}")
            room, offset = room[count:], offset + count

    def window(self, offset: int, length: int) -> Tensor:
        if self.is_direct:
            return torch.from_numpy(ahead.window(Span(self, offset, length)))
        return torch.from_numpy(np.asarray(Mapping(self.descriptor, offset, length, mmap.MAP_PRIVATE)))

    def write(self, offset: int, data: memoryview) -> None:
        """Write some bytes. Like a write to the mapping, this leaves a forked child's values alone."""
        ahead.forget(self)
        source = np.frombuffer(data, np.uint8)
        with writing:
            if self._has_left_its_file():
                ctypes.memmove(self.address + offset, source.ctypes.data, len(source))
            elif self.is_direct:
                direct.write(self, offset, source)
            else:
                while len(source):
                    count = os.pwrite(self.descriptor, source.data, offset)
                    source, offset = source[count:], offset + count

    def _has_left_its_file(self) -> bool:
        """The first write after a fork moves it to a new file, or with no disk left to memory."""
        return self._holder is not None and self._holder() is not None and net.thaw(self.address)

    def grow(self, length: int) -> None:
        length = direct.in_pages(length)
        check_disk(length - os.fstat(self.descriptor).st_size)
        try:
            os.posix_fallocate(self.descriptor, 0, length)
        except OSError as error:
            raise unusable(f"they need {format_bytes(length)} more of the disk ({error.strerror})") from None
        page_cache.count(self, length)

    def pin(self, offset: int, length: int) -> Tensor | None:
        """Return part of the storage's own mapping, so that reads and writes share one set of pages.

        Those are the page cache's. A copy would not see what is written through the mapping.
        """
        if page_cache.is_forbidden() or not self.is_mapped():
            return None
        pages = (ctypes.c_char * length).from_address(self.address + offset)
        return torch.frombuffer(pages, dtype=torch.uint8)

    def unpin(self) -> None:
        self.drop_pages()

    def check_unchanged(self) -> None:
        """Do nothing, since only this process can change the file."""

    def copy(self) -> ScratchFile:
        """Make another scratch file with the same bytes."""
        made, done = ScratchFile.create(self._length), 0
        while done < self._length:
            done += os.sendfile(made.descriptor, self.descriptor, done, self._length - done)
        return made

    def leave_to_parent(self, copy: ScratchFile | None) -> None:
        """Let go of the file in a forked child. Without the net, map `copy`, or with none forbid access."""
        mapping, self._holder = self._holder() if self._holder else None, None
        if mapping is None or net.is_loaded():
            return
        if copy is None:
            libc().mprotect(ctypes.c_void_p(self.address), ctypes.c_size_t(self._length), 0)
        else:
            mapping.replace_file(copy.descriptor)


def usable_folder() -> Path:
    """The folder for scratch files, made if need be. The net hears of it, and may then open many files."""
    folder = _folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unusable(error.strerror) from None
    if kind := memory_file_system(folder):
        raise unusable(f"it is on {kind}, which is memory")
    _allow_many_files()
    net.set_folder(str(folder), "")
    return folder


def prepare_net() -> None:
    """Tell the net where its files go. A folder that is of no use is an error only once one is needed."""
    try:
        usable_folder()
    except UsageError as error:
        net.set_folder("", str(error))


def check_disk(needed_bytes: int) -> None:
    """Raise `UsageError` if the disk lacks the room. Asking first spares other programs a full disk."""
    if needed_bytes > (free := shutil.disk_usage(usable_folder()).free):
        needed = format_bytes(needed_bytes)
        raise unusable(f"they need {needed} more of the disk, which has {format_bytes(free)} free")


def unusable(reason: object) -> UsageError:
    """Make the error for a folder that cannot take scratch files."""
    return UsageError(
        f"cannot keep scratch files in {_folder()}: {reason}; set LASTUSE_SPILL_DIR to a folder on disk"
    )


def _folder() -> Path:
    """`LASTUSE_SPILL_DIR`, or else the user's cache folder: the one for temporary files is often memory."""
    return Path(os.environ.get("LASTUSE_SPILL_DIR") or platformdirs.user_cache_dir("lastuse")).absolute()


@cache
def _allow_many_files() -> None:
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _MOST_DESCRIPTORS)), hard))
