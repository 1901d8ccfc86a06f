"""Whether checkpoints and scratch files go through the page cache, or are read and written directly.

A container pays for the page cache. Where the files do not fit in it, each call would read all of them
through it again, and push out the pages of pins and libraries on the way.
"""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from lastuse.errors import UsageError
from lastuse.support import available

_LIBRARIES_BYTES = 128 << 20  # their pages are in the page cache too


@dataclass
class _Verdict:
    """What has been found since the limit on the process last changed."""

    is_limited: bool = False
    is_full: bool = False


_sizes: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # of the open files that are on a disk
_verdict = _Verdict()


def is_used() -> bool:
    """Whether files go through it: as `LASTUSE_PAGE_CACHE` says, or else until it is found full."""
    return _setting() == "1" or not (is_forbidden() or _verdict.is_full)


def is_forbidden() -> bool:
    """Whether the user wants no file in it. Only Linux reads directly."""
    return _setting() == "0" and sys.platform == "linux"


def count(file: object, size: int) -> None:
    """Count a file's bytes from now on, for as long as it lives."""
    _sizes[file] = size


def has_room(needed_bytes: int = 0) -> bool:
    """Whether the container and the machine could cache all files, if the process gained `needed_bytes`."""
    total = sum(_sizes.get(file, 0) for reference in _sizes.keyrefs() if (file := reference()) is not None)
    return not total or total + needed_bytes + _LIBRARIES_BYTES <= available.free_bytes()


def check_room(needed_bytes: int = 0) -> None:
    """Under a limit, stop using it if it has no room. That holds until the limit changes."""
    if _verdict.is_limited and not _verdict.is_full and not has_room(needed_bytes):
        _verdict.is_full = True


def start_afresh(is_limited: bool) -> None:
    """Judge the page cache again, since the limit on the process has changed."""
    _verdict.is_limited, _verdict.is_full = is_limited, False
    check_room()


def _setting() -> str:
    if (setting := os.environ.get("LASTUSE_PAGE_CACHE", "")) not in ("", "0", "1"):
        raise UsageError(f"LASTUSE_PAGE_CACHE must be 0 or 1, not {setting!r}")
    return setting
