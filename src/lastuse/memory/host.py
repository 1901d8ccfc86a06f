"""The host's memory as the store of a GPU's tensor."""

from __future__ import annotations

import torch
from torch import Tensor

from lastuse.memory.encodings import Encoding
from lastuse.memory.mappings import bytes_of
from lastuse.memory.records import Record


class HostMemory:
    """A `Store` over one vector in the host's memory."""

    name, is_writable = "the host's memory", True
    descriptor, is_direct, is_copy = None, False, False

    def __init__(self, vector: Tensor) -> None:
        self._bytes = vector.view(torch.uint8)

    def read_into(self, room: memoryview, offset: int) -> None:
        room[:] = bytes_of(self.window(offset, len(room)))

    def window(self, offset: int, length: int) -> Tensor:
        return self._bytes[offset : offset + length]

    def write(self, offset: int, data: memoryview) -> None:
        bytes_of(self.window(offset, len(data)))[:] = data

    def grow(self, length: int) -> None:
        """Lengthen the store, and with it the vector that it was made from."""
        if (before := len(self._bytes)) < length:
            self._bytes.resize_(length)[before:] = 0

    def pin(self, offset: int, length: int) -> Tensor:
        return self.window(offset, length)

    def unpin(self) -> None:
        """Do nothing, since the vector is always in memory."""

    def check_unchanged(self) -> None:
        """Do nothing, since only this process can change the vector."""


def record_of(vector: Tensor) -> Record:
    """Wrap a vector of the host's as a record."""
    return Record(HostMemory(vector), 0, Encoding.plain(vector.dtype), len(vector), pinned=vector)
