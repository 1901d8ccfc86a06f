"""A record: the elements of one tensor in a store."""

from __future__ import annotations

import itertools
import mmap
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from lastuse.devices.cpu.kernels import kernel_library
from lastuse.internals import kernel_of
from lastuse.memory.direct import Span
from lastuse.memory.encodings import Encoding
from lastuse.memory.mappings import bytes_of, outside_arena
from lastuse.memory.store import Store

_READ_BYTES = 1 << 20  # the most that is read at once to be decoded


@dataclass(eq=False)
class Record:
    """The `count` elements that start at a byte of a store. A pin keeps them in memory, still encoded."""

    store: Store
    offset: int
    encoding: Encoding
    count: int
    pinned: Tensor | None = None  # the elements of a plain record, and the bytes of any other
    serial: int = field(default_factory=itertools.count().__next__)  # by which native products find its pin
    _withdraw: weakref.finalize[..., Record] | None = None  # takes that pin from them

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of its decoded elements."""
        return self.encoding.dtype

    @property
    def nbytes(self) -> int:
        """Its length in the store."""
        return self.encoding.bytes_of(self.count)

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
        """Return `count` elements from the `start`th on, to be read and not written."""
        if not self.is_plain:
            self.read_into(made := outside_arena((count,), self.dtype), start)
            return made
        if (pinned := self.pinned) is not None:
            return pinned if count == self.count else pinned[start : start + count]
        size = self.encoding.block_bytes
        return self.store.window(self.offset + start * size, count * size).view(self.dtype)

    def encoded(self, start: int, count: int) -> Tensor:
        """The bytes of the whole blocks that hold these elements, to be read and not written."""
        first, length = self.encoding.bytes_of(start), self.encoding.bytes_of(count)
        if (pinned := self.pinned) is None:
            return self.store.window(self.offset + first, length)
        pinned = pinned if pinned.dtype is torch.uint8 else pinned.view(torch.uint8)
        return pinned if count == self.count else pinned[first : first + length]

    def read_into(self, target: Tensor, start: int) -> None:
        """Fill a contiguous tensor, without mapping anything. For a plain record it has that one's dtype."""
        encoding, size = self.encoding, self.encoding.block_elements
        if encoding.decode is None:
            self.store.read_into(bytes_of(target), self.offset + start * encoding.block_bytes)
            return
        rest = target.view(-1)
        while len(rest):
            count = min(len(rest) // size, _READ_BYTES // encoding.block_bytes) * size
            if count and start % size == 0:
                self._decode_into(rest[:count], start)
            else:  # part of a block
                self._decode_into(block := outside_arena((size,), self.dtype), start - start % size)
                count = min(len(rest), size - start % size)
                rest[:count] = block[start % size :][:count]
            rest, start = rest[count:], start + count

    def pin(self) -> None:
        if self.pinned is None and (self.is_plain or self.encoding.decode):
            pages = self.store.pin(self.offset, self.nbytes)
            self.pinned = pages.view(self.dtype) if pages is not None and self.is_plain else pages
            if pages is not None and self.encoding.is_native and not self.store.is_writable:
                self._offer(pages)

    def _offer(self, pages: Tensor) -> None:
        if library := kernel_library.loaded:
            set_pin = kernel_of(library.operators.set_pin.default)
            set_pin(pages, self.serial, self.encoding.name)
            self._withdraw = weakref.finalize(
                self, set_pin, outside_arena((0,), torch.uint8), self.serial, ""
            )
            self._withdraw.atexit = False

    def unpin(self) -> None:
        if self._withdraw:
            self._withdraw()
        self.pinned = None
        self.store.unpin()

    def _decode_into(self, target: Tensor, start: int) -> None:
        first, length = self.encoding.bytes_of(start), self.encoding.bytes_of(len(target))
        if (pinned := self.pinned) is not None:
            blocks = pinned[first : first + length]
        else:
            self.store.read_into(
                bytes_of(blocks := outside_arena((length,), torch.uint8)), self.offset + first
            )
        self.encoding.decode_into(target, blocks)


class RecordRange(NamedTuple):
    """Elements of a record that follow one another."""

    record: Record
    elements: range

    @property
    def span(self) -> Span:
        """The whole blocks that hold them."""
        (record, elements), encoding = self, self.record.encoding
        first = encoding.bytes_of(elements.start - elements.start % encoding.block_elements)
        return Span(record.store, record.offset + first, encoding.bytes_of(elements.stop) - first)


def unpinned_spans(ranges: Iterable[RecordRange]) -> list[Span]:
    """Return the bytes that reading these would take from the disk directly."""
    return [item.span for item in ranges if not item.record.is_pinned and item.record.store.is_direct]
