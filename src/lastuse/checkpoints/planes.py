"""Quantized weights that a checkpoint splits into several tensors (*planes*), read as one record of blocks.

A quantized safetensors file has a weight's codes, scales and zero points in tensors of their own. They are
put together as they are read, so pins and kernels see blocks, as in a GGUF file. NumPy does that, since
torch's allocator would give it the slots of a plan.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from lastuse.errors import UsageError
from lastuse.memory.access import recipe_of
from lastuse.memory.encodings import NATIVE, Encoding, Reordered
from lastuse.memory.mappings import Mapping, bytes_of, can_map, outside_arena
from lastuse.memory.recipes import Geometry, Recipe
from lastuse.memory.records import Record
from lastuse.memory.scaled import KINDS, scaled_encoding
from lastuse.memory.tensor import StoredTensor

_AT_ONCE_BYTES = 1 << 20  # of blocks. Unpacking takes a few times as much

# Gives a matrix with a row for each of a weight's rows, from a first up to a stop.
Rows: TypeAlias = Callable[[int, int], np.ndarray]


class Plane:
    """A stored tensor as a matrix, by default with its last dimension for the columns."""

    def __init__(self, tensor: Tensor, width: int | None = None) -> None:
        matrix = tensor.reshape(-1, width or (tensor.shape or (1,))[-1])
        recipe = recipe_of(matrix)
        assert recipe is not None
        self.recipe, self.view = recipe, Geometry.of(matrix)

    def bytes(self, dim: int, first: int, stop: int) -> np.ndarray:
        """Read some rows or columns as bytes. Each element takes as many columns as it has bytes."""
        return self._read(dim, first, stop, self.recipe.dtype).view(torch.uint8).numpy()

    def floats(self, dim: int, first: int, stop: int) -> np.ndarray:
        """Read some rows or columns as float32."""
        return self._read(dim, first, stop, torch.float32).numpy()

    def _read(self, dim: int, first: int, stop: int, dtype: torch.dtype) -> Tensor:
        part = self.view.narrowed(dim, first, stop - first)
        self.recipe.read_into((made := outside_arena(part.shape, dtype)).view(-1), part)
        return made


class QuantizedParts(NamedTuple):
    """The readers of a quantized matrix's codes, scales and zero points."""

    kind: str  # of its blocks, in `memory/scaled.py`
    groups: np.ndarray  # for each column, the one of `scales` and `zeros` that applies to it
    codes: Rows  # bytes, as the blocks have them
    scales: Rows
    zeros: Rows | None = None


def encoded_tensor(parts: QuantizedParts, planes: Sequence[Plane], shape: Sequence[int]) -> StoredTensor:
    """Build a float32 stored tensor of this shape that is decoded from the planes as it is read.

    Raises `ValueError` if its groups cannot be whole blocks.
    """
    store = Planes(parts, planes)
    record = Record(store, 0, store.encoding, prod(shape))
    return StoredTensor.dense(Recipe.whole(record), torch.empty(shape, dtype=torch.float32, device="meta"))


def unpacked(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Unpack the first `count` codes of each row of bytes, in which they start from the lowest bit."""
    if 8 % bits == 0:
        fields = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return np.stack(fields, -1).reshape(len(packed), -1)[:, :count]
    each = np.unpackbits(packed, axis=1, count=count * bits, bitorder="little").reshape(-1, count, bits)
    return sum((each[..., bit] << bit for bit in range(1, bits)), each[..., 0])


def in_nibbles(codes: np.ndarray) -> np.ndarray:
    """Pack each pair of 4-bit codes into a byte, with the first in the low bits."""
    return codes[:, 0::2] | codes[:, 1::2] << 4


def block_for(kind: str, group: int) -> Encoding:
    """Choose the longest block that has a native kernel and divides a group, or else the group itself."""
    sizes = (int(name.partition("/")[2]) for name in NATIVE if name.startswith(f"{kind}/"))
    return scaled_encoding(kind, max((size for size in sizes if group % size == 0), default=group))


class Planes:
    """A `Store` of the blocks of one matrix, row after row. Columns are sorted by their groups."""

    is_writable, is_direct, is_copy, descriptor = False, False, False, None

    def __init__(self, parts: QuantizedParts, planes: Sequence[Plane]) -> None:
        self._stores = {record.store for plane in planes for record in plane.recipe.records}
        self.name = ", ".join(sorted(store.name for store in self._stores))
        groups = parts.groups
        self._order = None if (np.diff(groups) >= 0).all() else np.argsort(groups, kind="stable")
        self._block = block_for(parts.kind, int(np.gcd.reduce(np.bincount(groups))))
        size = self._block.block_elements
        self._parts = parts._replace(groups=np.sort(groups)[::size].copy())  # now of each block
        self._row_bytes = self._block.bytes_of(len(groups))
        self.encoding: Encoding = self._block
        if self._order is not None:
            self.encoding = Reordered.of(self._block, torch.from_numpy(self._order))

    def read_into(self, room: memoryview, offset: int) -> None:
        """Assemble the bytes of the blocks from `offset` on, about a mebibyte at a time."""
        rest, width = np.frombuffer(room, np.uint8), self._row_bytes
        while len(rest):
            first, inside = divmod(offset, width)
            count = min(len(rest) // width, max(_AT_ONCE_BYTES // width, 1)) * width
            if count and not inside:
                self._fill(rest[:count], first)
            else:  # part of a row
                self._fill(row := np.empty(width, np.uint8), first)
                count = min(len(rest), width - inside)
                rest[:count] = row[inside : inside + count]
            rest, offset = rest[count:], offset + count

    def _fill(self, room: np.ndarray, first: int) -> None:
        parts, kind = self._parts, KINDS[self._parts.kind]
        blocks = room.reshape(-1, len(parts.groups), self._block.block_bytes)
        stop = first + len(blocks)
        codes = parts.codes(first, stop)
        if self._order is not None and kind.bits == 4:
            codes = in_nibbles(unpacked(codes, 4, len(self._order)).take(self._order, 1))
        elif self._order is not None:
            codes = codes.take(self._order, 1)
        blocks[..., kind.header_bytes :] = codes.reshape(*blocks.shape[:2], -1)
        scales = parts.scales(first, stop).take(parts.groups, 1)
        blocks[..., : scales.itemsize].view(scales.dtype)[..., 0] = scales
        if kind.header_bytes > scales.itemsize:
            zeros = parts.zeros(first, stop).take(parts.groups, 1) if parts.zeros else 0
            blocks[..., scales.itemsize : kind.header_bytes].view(np.float16)[..., 0] = zeros

    def window(self, offset: int, length: int) -> Tensor:
        """Assemble some bytes into a new tensor, since there is nothing to map."""
        self.read_into(bytes_of(made := outside_arena((length,), torch.uint8)), offset)
        return made

    def write(self, offset: int, data: memoryview) -> None:
        """Raise `UsageError`, since checkpoints are read-only."""
        raise UsageError(f"{self.name} is a checkpoint, which lastuse never writes")

    def grow(self, length: int) -> None:
        """Raise `UsageError`, since checkpoints are read-only."""
        raise UsageError(f"{self.name} is a checkpoint, which lastuse never writes")

    def pin(self, offset: int, length: int) -> Tensor | None:
        """Assemble the blocks in anonymous pages, which go back to the system with the tensor."""
        if not can_map():
            return None
        pages = np.asarray(Mapping(-1, 0, length, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
        self.read_into(pages.data, offset)
        return torch.from_numpy(pages)

    def unpin(self) -> None:
        """Do nothing, since a pin is unmapped with its tensor."""

    def check_unchanged(self) -> None:
        """Raise an error if a file of any plane has changed."""
        for store in self._stores:
            store.check_unchanged()
