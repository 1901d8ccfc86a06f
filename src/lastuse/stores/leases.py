"""The Python side of `leases.cpp`, which copies a file before native code or another process writes it."""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache
from pathlib import Path

from lastuse.support.build import BuildError, load_library


class Lease:
    """A read lease on an open file. It is told of each mapping, so that it can move those to the copy."""

    def __init__(self, library: ctypes.CDLL, descriptor: int, is_copy: ctypes.c_int) -> None:
        self._library, self._descriptor = library, descriptor
        self._is_copy = is_copy  # which the thread may write until the lease ends

    @staticmethod
    def take(descriptor: int, folder: Path, is_copy: ctypes.c_int) -> Lease | None:
        """None without Linux or a compiler, on another user's file, and on one that is open for writing."""
        library = _library()
        if library is None or library.lastuse_take_lease(
            descriptor, os.fsencode(folder), ctypes.byref(is_copy)
        ):
            return None
        return Lease(library, descriptor, is_copy)

    def end(self) -> None:
        self._library.lastuse_end_lease(self._descriptor)

    def add_window(self, address: int, length: int, offset: int) -> None:
        self._library.lastuse_add_window(self._descriptor, address, length, offset)

    def remove_window(self, address: int) -> None:
        self._library.lastuse_remove_window(self._descriptor, address)


@cache
def _library() -> ctypes.CDLL | None:
    if sys.platform != "linux" or os.environ.get("LASTUSE_NATIVE") == "0":
        return None
    try:
        source = Path(__file__).with_name("leases.cpp").read_text(encoding="utf-8")
        library = load_library("leases", source, ["-pthread"])
    except BuildError:
        return None
    library.lastuse_add_window.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64]
    library.lastuse_remove_window.argtypes = [ctypes.c_int, ctypes.c_void_p]
    return library
