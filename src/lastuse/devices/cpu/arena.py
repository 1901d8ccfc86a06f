"""The Python side of the arena in `allocator/allocator.cpp`."""

from __future__ import annotations

import ctypes
import gc
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lastuse.devices.cpu.linking import Interface, against_torch
from lastuse.ir.devices import HOST_SPACE
from lastuse.ir.runner import Runner
from lastuse.plan.layout import Layout
from lastuse.support.build import BuildError, OptionalLibrary, notice

_Counters = ctypes.c_int64 * 4
_MAPPED_FROM = 8 << 20  # the peak from which a plan without an arena keeps its tensors out of `malloc`


@dataclass(frozen=True)
class Stats:
    """The counts of one call's allocations.

    A miss is an allocation that took the heap although the plan did not say so.
    """

    arena_allocations: int = 0
    heap_allocations: int = 0
    misses: int = 0

    def __getitem__(self, name: str) -> int:
        count: int = vars(self)[name]
        return count


def _install() -> ctypes.PyDLL:
    file = Path(__file__).parent / "allocator" / "allocator.cpp"
    # These calls are short, so they keep the GIL.
    library = ctypes.PyDLL(against_torch(file, Interface.C10, ["-pthread"], 170 << 20).load()._name)
    pointer, number = ctypes.c_void_p, ctypes.c_int64
    library.lastuse_layout_new.argtypes = [pointer, number, pointer, number, pointer, number, ctypes.c_bool]
    library.lastuse_layout_new.restype = pointer
    library.lastuse_mapped_bytes.restype = library.lastuse_allocated_bytes.restype = number
    library.lastuse_record_end.restype = ctypes.POINTER(number)
    if not library.lastuse_install():
        raise BuildError("another library has replaced torch's CPU allocator")
    return library


allocator = OptionalLibrary(
    _install, lambda why: notice(f"running without the arena, and a limit bounds only planned calls: {why}")
)


def is_available() -> bool:
    """Return whether there is an allocator. The first call builds and installs it."""
    return allocator() is not None


def release() -> None:
    """Give the idle arenas back to the system."""
    if library := allocator.loaded:
        library.lastuse_release()


def mapped_bytes() -> int:
    """The bytes of all arenas: idle, in use, or kept by a tensor that outlived its call."""
    library = allocator()
    return int(library.lastuse_mapped_bytes()) if library else 0


def allocated_bytes() -> int:
    """The bytes of the tensors that this thread has made since it first asked, and that are still alive."""
    library = allocator()
    return int(library.lastuse_allocated_bytes()) if library else 0


def record(
    call: Callable[[], Any], limit_bytes: int = sys.maxsize
) -> tuple[Any, tuple[int, ...], dict[int, int]]:
    """Run `call`, and return its result, its events as in a `Footprint`, and each address's allocation.

    An allocation that would take the call over `limit_bytes` raises `torch.OutOfMemoryError`.
    """
    library, count = allocator(), ctypes.c_int64()
    assert library is not None
    collecting = gc.isenabled()
    gc.disable()
    try:
        library.lastuse_record_begin(ctypes.c_int64(limit_bytes))
        result = call()
    finally:
        numbers = library.lastuse_record_end(ctypes.byref(count))
        if collecting:
            gc.enable()
    pairs = numbers[: count.value]
    events, addresses = pairs[::2], pairs[1::2]
    return result, tuple(events), {address: nth for nth, address in enumerate(filter(None, addresses))}


def _array(rows: Sequence[Sequence[int]]) -> tuple[Any, int]:
    numbers = [number for row in rows for number in row]
    return (ctypes.c_int64 * len(numbers))(*numbers), len(rows)


class Arena:
    """A layout as the allocator holds it, which serves a program's allocations. Threads may share one."""

    def __init__(self, layout: Layout, first: int = 0) -> None:
        """`first` is the layout's number for the program's instruction 0."""
        self._library = allocator()
        if self._library is None:
            return
        instructions, slots = [], list[tuple[int, int, int]]()
        for planned in layout.slots[first:]:
            instructions.append((len(slots), -1 if planned is None else len(planned)))
            slots += [(slot.block, slot.offset, slot.size) for slot in planned or ()]
        blocks = [(size,) for size in layout.block_sizes]
        maps_heap = bool(layout.no_arena) and layout.peaks[HOST_SPACE] >= _MAPPED_FROM
        arrays = (*_array(instructions), *_array(slots), *_array(blocks))
        address = self._library.lastuse_layout_new(*arrays, maps_heap)
        self._layout = ctypes.c_void_p(address)
        weakref.finalize(self, self._library.lastuse_layout_delete, self._layout).atexit = False

    @property
    def addresses(self) -> tuple[int | None, ...] | None:
        """The addresses that native code needs: of the functions around a call, and of the layout."""
        if self._library is None:
            return None
        parts = (self._library.lastuse_begin, self._library.lastuse_end, self._layout)
        return tuple(ctypes.cast(part, ctypes.c_void_p).value for part in parts)

    def run(self, runner: Runner, inputs: list[Any], counters: Any) -> tuple[Any, ...]:
        """Run a program in the arena. `counters` comes from `new_counters`, and serves one call at a time."""
        if self._library is None:
            return runner(inputs, counters)
        try:
            self._library.lastuse_begin(self._layout, counters)
            return runner(inputs, counters)
        finally:
            self._library.lastuse_end(counters)


def new_counters() -> Any:
    """Make one call's counters: the cursor that a runner writes, then the fields of `Stats`."""
    return _Counters()
