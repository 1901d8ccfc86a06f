"""The Python side of the net, which gives a large tensor a scratch file where it does not fit in memory.

The net and its sweeper are in `devices/cpu/allocator/`. Without that library, all of this does nothing.
"""

from __future__ import annotations

import ctypes
import os
import sys
import weakref
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

from lastuse.devices.cpu.arena import allocator
from lastuse.memory import page_cache
from lastuse.memory.mappings import Mapping

EVERYTHING = 1 << 62


class Found(NamedTuple):
    """A mapping of a scratch file. No other mapping of this process has had its serial number."""

    serial: int
    descriptor: int


# How each is added to the library: a function's name, and its arguments after the address and the length.
_watched: weakref.WeakKeyDictionary[Mapping, tuple[Any, ...]] = weakref.WeakKeyDictionary()
_folder = [b"", b""]
_has_files = [ctypes.c_bool()]  # the library's own variable, once that is loaded


def is_loaded() -> bool:
    """Whether the net's library has been loaded."""
    return _library() is not None


def has_files() -> bool:
    """Whether the net has ever made a scratch file."""
    return bool(_has_files[0])


def set_folder(folder: str, refusal: str) -> None:
    """Say where scratch files go. With a `refusal`, a tensor that needs one raises that message."""
    _folder[:] = os.fsencode(folder), os.fsencode(refusal)
    if library := _library():
        library.lastuse_set_folder(*_folder)


def set_limit(
    limit_bytes: int | None, libraries_bytes: int, kept_free_bytes: int, sweep_above: int, warns: bool
) -> None:
    """Give the net its limit.

    Anonymous memory may take the limit less the libraries. Outside plans it also leaves some free. If it
    `warns`, the sweeper writes one line to standard error when other memory has passed the limit.
    """
    if library := _library():
        limit = 0 if limit_bytes is None else min(max(limit_bytes, 1), EVERYTHING)
        is_cached = page_cache.is_used()
        library.lastuse_set_limit(limit, libraries_bytes, kept_free_bytes, sweep_above, warns, is_cached)


def watch(mapping: Mapping, descriptor: int = -1) -> None:
    """Let the sweeper drop the pages of a mapping whose values are all in its file.

    With a `descriptor` it is a whole scratch file, which is then also kept apart from a forked child.
    """
    _watch(mapping, "lastuse_add_mapping", descriptor)


def watch_copy(mapping: Mapping, descriptor: int, is_lost: ctypes.c_bool) -> None:
    """Let the net map a checkpoint in place of an anonymous copy of its bytes, and then set `is_lost`."""
    _watch(mapping, "lastuse_add_copy", descriptor, mapping.offset, ctypes.byref(is_lost))


def thaw(address: int) -> bool:
    """Give a scratch file's mapping a file of its own, if a forked child may be reading the present one.

    Returns whether it is in memory instead, for want of disk.
    """
    return bool(library.lastuse_thaw(address)) if (library := _library()) else False


def drop_pages(address: int) -> None:
    """Drop the pages of the mapping that starts at an address, if it is now a scratch file's."""
    if library := _library():
        library.lastuse_drop_pages(address)


def find(address: int) -> Found | None:
    """Look up the scratch file that is mapped at an address. From now on `put_away` leaves it alone."""
    library, descriptor = _library(), ctypes.c_int()
    serial = library.lastuse_find_scratch(address, ctypes.byref(descriptor)) if library else 0
    return Found(serial, descriptor.value) if serial else None


def put_away() -> None:
    """Drop the pages of the scratch files that `find` has not given, and unmap freed tensors."""
    if library := _library():
        library.lastuse_put_away()


def promised_bytes() -> int:
    """What the resident set has yet to gain from tensors that have been made but not written."""
    return library.lastuse_promised_bytes() if (library := _library()) else 0


def movable_bytes(addresses: Iterable[int], among: bool = True) -> int:
    """The bytes that `evict` can move: of the storages at `addresses`, or if not `among` of all others."""
    return library.lastuse_movable_bytes(*_sorted(addresses), among) if (library := _library()) else 0


def evict(addresses: Iterable[int], among: bool = True, wanted_bytes: int = EVERYTHING) -> int:
    """Move the storages that `movable_bytes` counts to scratch files, oldest first, and return the bytes.

    Only a large tensor that was made under a limit can. It keeps its address, whoever holds it.
    """
    return library.lastuse_evict(*_sorted(addresses), among, wanted_bytes) if (library := _library()) else 0


def _sorted(addresses: Iterable[int]) -> tuple[Any, int]:
    listed = sorted(addresses)
    return (ctypes.c_size_t * len(listed))(*listed), len(listed)


def _watch(mapping: Mapping, *call: Any) -> None:
    library, _watched[mapping] = _library(), call
    if library:
        _add(library, mapping, *call)


def _add(library: Any, mapping: Mapping, function: str, *args: Any) -> None:
    """A finalizer would not do to remove it: those are skipped at exit, and Ctrl-C can cut one short."""
    mapping.before_unmapping = library.lastuse_remove_mapping
    getattr(library, function)(mapping.address, mapping.length, *args)


def _library() -> Any:
    return _prepared() if sys.platform == "linux" and allocator.loaded else None


@cache
def _prepared() -> Any:
    """What was said before the library was built is told to it now."""
    library: Any = allocator.loaded
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    library.lastuse_set_limit.argtypes = [number, number, number, number, ctypes.c_bool, ctypes.c_bool]
    library.lastuse_add_copy.argtypes = [pointer, ctypes.c_size_t, ctypes.c_int, number, pointer]
    library.lastuse_thaw.argtypes = [pointer]
    library.lastuse_add_mapping.argtypes = [pointer, ctypes.c_size_t, ctypes.c_int]
    library.lastuse_remove_mapping.argtypes = library.lastuse_drop_pages.argtypes = [pointer]
    library.lastuse_find_scratch.argtypes = [pointer, pointer]
    library.lastuse_movable_bytes.argtypes = [pointer, number, ctypes.c_bool]
    library.lastuse_evict.argtypes = [pointer, number, ctypes.c_bool, number]
    for name in ("find_scratch", "promised_bytes", "movable_bytes", "evict"):
        getattr(library, f"lastuse_{name}").restype = number
    _has_files[0] = ctypes.c_bool.in_dll(library, "lastuse_has_files")
    library.lastuse_set_folder(*_folder)
    for mapping, call in list(_watched.items()):
        _add(library, mapping, *call)
    return library
