"""How fast a disk is read directly. It is measured once and kept, so that plans repeat."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from statistics import median

from lastuse.errors import UsageError
from lastuse.memory import direct, scratch_files
from lastuse.memory.direct import Span
from lastuse.memory.scratch_files import ScratchFile
from lastuse.memory.store import Store
from lastuse.support.build import cache_directory
from lastuse.support.file_cache import FileCache

UNKNOWN = float(1 << 30)  # bytes a second, where there is too little to read
_STEP_BYTES, _STEPS = 4 << 20, 5
_KEPT_BYTES = 1 << 20

_known: dict[str, float] = {}


def of_stores(stores: Iterable[Store]) -> float | None:
    """Return the bytes a second of the slowest store that is read directly, or None if none is."""
    largest: dict[str, tuple[int, Store]] = {}  # on each file system
    for store in stores:
        if store.is_direct and store.descriptor is not None:
            key, size = _key(store.descriptor), os.fstat(store.descriptor).st_size
            if size >= largest.get(key, (0,))[0]:
                largest[key] = size, store
    rates = (_kept(key, partial(_measured, store, size)) for key, (size, store) in largest.items())
    return min(rates, default=None)


def of_scratch() -> float:
    """Return the bytes a second of the scratch folder. An unusable one is an error only when needed."""
    with suppress(UsageError, OSError):
        return _kept(_key(str(scratch_files.usable_folder())), _measured_in_scratch)
    return UNKNOWN


def _key(place: int | str) -> str:
    disk = os.statvfs(place)
    return f"{os.stat(place).st_dev} {disk.f_fsid} {disk.f_blocks}"


def _kept(key: str, measure: Callable[[], float | None]) -> float:
    if key not in _known:
        disk = FileCache(cache_directory() / "rates", _KEPT_BYTES)
        if (text := disk.get(key)) is None:
            if (rate := measure()) is None:
                return UNKNOWN
            disk.put(key, text := str(rate).encode())
        _known[key] = float(text)
    return _known[key]


def _measured(store: Store, size: int) -> float | None:
    """It is rounded to a power of two, so that machines of one kind mostly agree."""
    if size < _STEPS * _STEP_BYTES:
        return None
    pages, seconds = direct.new_pages(_STEP_BYTES), []
    for number in range(_STEPS):
        began = time.perf_counter()
        direct.read(Span(store, size // _STEP_BYTES * number // _STEPS * _STEP_BYTES, _STEP_BYTES), pages)
        seconds.append(time.perf_counter() - began)
    return float(2 ** round(math.log2(_STEP_BYTES / median(seconds))))


def _measured_in_scratch() -> float | None:
    """What has never been written would not be read from the disk."""
    file, pages = ScratchFile.create(_STEPS * _STEP_BYTES), direct.new_pages(_STEP_BYTES)
    for number in range(_STEPS):
        file.write(number * _STEP_BYTES, pages.data)
    del pages
    return _measured(file, _STEPS * _STEP_BYTES)
