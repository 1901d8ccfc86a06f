"""The Python side of `leases.cpp`, which copies a file before native code or another process writes it."""

from __future__ import annotations

import ctypes
import os
import sys
from pathlib import Path

from lastuse.support.build import CppSource, OptionalLibrary


class Lease:
    """A read lease on an open file. It is told of each mapping, so that it can move those to the copy."""

    def __init__(self, library: ctypes.CDLL, descriptor: int, is_copy: ctypes.c_int) -> None:
        self._library, self._descriptor = library, descriptor
        self._is_copy = is_copy  # which the thread may write until the lease ends

    @staticmethod
    def take(descriptor: int, folder: Path, is_copy: ctypes.c_int) -> Lease | None:
        """Take a lease, if one is to be had.

        None without Linux or a compiler, on another user's file, and on one that is open for writing.
        """
        library = leases_library() if os.environ.get("LASTUSE_NATIVE") != "0" else None
        if library is None or library.lastuse_take_lease(
            descriptor, os.fsencode(folder), ctypes.byref(is_copy)
        ):
            return None
        return Lease(library, descriptor, is_copy)

    def end(self) -> None:
        """Give the lease up."""
        self._library.lastuse_end_lease(self._descriptor)

    def add_window(self, address: int, length: int, offset: int) -> None:
        """Register a mapping of the file."""
        self._library.lastuse_add_window(self._descriptor, address, length, offset)

    def remove_window(self, address: int) -> None:
        """Forget a mapping that is about to go."""
        self._library.lastuse_remove_window(self._descriptor, address)


def _load() -> ctypes.CDLL:
    source = Path(__file__).with_name("leases.cpp").read_text(encoding="utf-8")
    library = CppSource("leases", source, ["-pthread"], compiler_bytes=128 << 20).load()
    library.lastuse_add_window.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int64]
    library.lastuse_remove_window.argtypes = [ctypes.c_int, ctypes.c_void_p]
    return library


# Leases are Linux's. Without them, Python's and torch's own writers are still seen.
leases_library = OptionalLibrary(_load, lambda why: None, is_wanted=sys.platform == "linux")
