"""A record: the elements of one tensor in a store."""

from __future__ import annotations

import mmap
from dataclasses import dataclass

import torch
from torch import Tensor

from lastuse.memory.encodings import Encoding
from lastuse.memory.mappings import bytes_of, outside_arena
from lastuse.memory.store import Store

_DECODED_BYTES = 1 << 20  # the most that is decoded at once


@dataclass(eq=False)
class Record:
    """`count` elements from a byte of a store on. A pin keeps them in memory as they are there."""

    store: Store
    offset: int
    encoding: Encoding
    count: int
    pinned: Tensor | None = None  # the elements of a plain record, and the bytes of any other
    uses: int = 0  # how often it has been read, by which reading ahead keeps pace

    @property
    def dtype(self) -> torch.dtype:
        return self.encoding.dtype

    @property
    def nbytes(self) -> int:
        return len(self.encoding.blocks_of(0, self.count)) * self.encoding.block_bytes

    @property
    def is_plain(self) -> bool:
        """Whether its bytes in the store are its elements, so that a kernel can be given those."""
        return self.encoding.decode is None and self.offset % self.encoding.block_bytes == 0

    @property
    def pin_bytes(self) -> int:
        return self.nbytes + 2 * mmap.PAGESIZE

    @property
    def is_pinned(self) -> bool:
        return self.pinned is not None

    def window(self, start: int, count: int) -> Tensor:
        """`count` elements from the `start`th on, to be read and not written."""
        if not self.is_plain:
            self.read_into(made := outside_arena((count,), self.dtype), start)
            return made
        self.uses += 1
        if (pinned := self.pinned) is not None:
            return pinned if count == self.count else pinned[start : start + count]
        size = self.encoding.block_bytes
        return self.store.window(self.offset + start * size, count * size).view(self.dtype)

    def read_into(self, target: Tensor, start: int) -> None:
        """Fill a contiguous tensor of the record's dtype, without mapping anything."""
        self.uses += 1
        if self.encoding.decode is None:
            self.store.read_into(bytes_of(target), self.offset + start * self.encoding.block_bytes)
            return
        step = _DECODED_BYTES // self.dtype.itemsize
        for number, part in enumerate(target.view(-1).split(step)):
            part.copy_(self._decoded(start + number * step, len(part)))

    def pin(self) -> None:
        if self.pinned is None and (self.is_plain or self.encoding.decode):
            pages = self.store.pin(self.offset, self.nbytes)
            self.pinned = pages.view(self.dtype) if pages is not None and self.is_plain else pages

    def unpin(self) -> None:
        self.pinned = None
        self.store.unpin()

    def _decoded(self, start: int, count: int) -> Tensor:
        """The blocks at its two ends are decoded whole."""
        encoding, blocks = self.encoding, self.encoding.blocks_of(start, count)
        assert encoding.decode is not None
        first, length = blocks.start * encoding.block_bytes, len(blocks) * encoding.block_bytes
        if (pinned := self.pinned) is not None:
            encoded = pinned[first : first + length]
        else:
            encoded = outside_arena((length,), torch.uint8)
            self.store.read_into(bytes_of(encoded), self.offset + first)
        skipped = start - blocks.start * encoding.block_elements
        return encoding.decode(encoded.view(len(blocks), -1)).reshape(-1)[skipped : skipped + count]
