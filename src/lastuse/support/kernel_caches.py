"""Bounds on the kernels that oneDNN keeps for each shape: about half a MiB each, and by default thousands.

There are two caches. oneDNN has one for the process, and torch has one in front of it for each thread. Both
read their size from the environment when they are first used, and torch offers no other way to set it. A size
that the user has set stays.
"""

from __future__ import annotations

import os
from functools import cache
from pathlib import Path
from typing import Any

_OF_PROCESS, _OF_THREAD = "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"
_KERNEL_BYTES = 512 << 10
_SHARE = 32  # of a limit, the process's kernels take about one part in this many
_FEWEST, _MOST = 16, 1024
_LOOSE = 64  # more than most models have kinds of layer
_users = {_OF_PROCESS, _OF_THREAD} & os.environ.keys()


def bound_loosely() -> None:
    """Bound each thread's cache on import, since it cannot be sized after its first use."""
    _set(_OF_THREAD, _LOOSE)


def bound(limit_bytes: int) -> None:
    """Size the caches that have not been used yet, by powers of two: the size is in the key of kept plans."""
    capacity = min(max(limit_bytes // (_SHARE * _KERNEL_BYTES), _FEWEST), _MOST)
    _set(_OF_PROCESS, 1 << capacity.bit_length() - 1)
    _set(_OF_THREAD, _FEWEST if capacity < _LOOSE else _LOOSE)


def empty(library: Path) -> None:
    """Free the process's kernels, and size their cache even if it was used before `bound` was called."""
    capacity = os.environ.get(_OF_PROCESS, "")
    if capacity.isdecimal() and (set_capacity := _setter(library)):
        set_capacity(0)
        set_capacity(int(capacity))


def _set(name: str, capacity: int) -> None:
    if name not in _users:
        os.environ[name] = str(capacity)


@cache
def _setter(library: Path) -> Any:
    import ctypes

    from lastuse.support.symbols import hidden_function

    address = hidden_function(library, "dnnl_set_primitive_cache_capacity")
    return address and ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(address)
