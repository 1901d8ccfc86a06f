"""The meter of the tensor storage that is alive, as kernels make it and as it is freed."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from lastuse.refcount.tensors import tensors_in


class TensorMeter:
    """A meter of the storages that kernels make, and of the most bytes alive at once."""

    def __init__(self) -> None:
        self.allocated = 0
        self.peak_bytes = 0
        self._bytes = 0
        self._storages: dict[int, weakref.ref[Any]] = {}

    def watching(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a kernel so that the storages of its results are counted."""

        def watched(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            for tensor in tensors_in(result):
                self._add(tensor.untyped_storage())
            return result

        return watched

    def _add(self, storage: Any) -> None:
        if id(storage) not in self._storages:
            size = storage.nbytes()
            self._storages[id(storage)] = weakref.ref(storage, partial(self._remove, id(storage), size))
            self.allocated += 1
            self._bytes += size
            self.peak_bytes = max(self.peak_bytes, self._bytes)

    def _remove(self, key: int, size: int, _: object) -> None:
        del self._storages[key]
        self._bytes -= size
