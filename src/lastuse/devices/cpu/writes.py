"""The Python side of `writes.cpp`, which notices any write to the memory of some tensors."""

from __future__ import annotations

import ctypes
import re
import weakref
from collections.abc import Sequence
from pathlib import Path

import torch

from lastuse.support.build import CppSource, OptionalLibrary


def memory_range(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses from its first element to just past its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(tensor.numel())


def _shared_mappings() -> list[range]:
    """The memory that can change with no write by this process: through a file, or by another process."""
    maps = Path("/proc/self/maps")
    found = re.findall(rb"^(\w+)-(\w+) ...s", maps.read_bytes() if maps.exists() else b"", re.MULTILINE)
    return [range(int(start, 16), int(end, 16)) for start, end in found]


class MemoryWatch:
    """A watch on the memory of CPU tensors, valid only while they stay at their addresses."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        library = writes_library()
        assert library is not None
        self._check, self._watch = library.lastuse_is_unchanged, ctypes.c_void_p(library.lastuse_new_watch())
        weakref.finalize(self, library.lastuse_delete_watch, self._watch).atexit = False
        shared = _shared_mappings()
        self.checksums: list[int] = [
            library.lastuse_add_range(self._watch, start, end, any(start in item for item in shared))
            for start, end in map(memory_range, tensors)
        ]

    @staticmethod
    def can_watch(tensors: Sequence[torch.Tensor]) -> bool:
        """Return whether all are on the CPU, and the library can be built."""
        return all(tensor.is_cpu for tensor in tensors) and writes_library() is not None

    @property
    def addresses(self) -> tuple[int | None, int | None]:
        """The function behind `is_unchanged` and its argument, for native code."""
        return ctypes.cast(self._check, ctypes.c_void_p).value, self._watch.value

    def is_unchanged(self) -> bool:
        """Return whether the memory still has its checksums."""
        return bool(self._check(self._watch))


def _load() -> ctypes.CDLL:
    source = Path(__file__).with_suffix(".cpp").read_text(encoding="utf-8")
    library = CppSource("writes", source, ["-pthread"], compiler_bytes=96 << 20).load()
    library.lastuse_new_watch.restype = ctypes.c_void_p
    library.lastuse_add_range.argtypes = ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint64, ctypes.c_bool
    library.lastuse_add_range.restype = ctypes.c_uint64
    library.lastuse_is_unchanged.restype = ctypes.c_bool
    return library


writes_library = OptionalLibrary(_load, lambda why: None)  # without it, weights are summed in torch
