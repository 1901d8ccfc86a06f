"""A weight that a checkpoint keeps in several planes, as one record of self-contained blocks.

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
        """Some of its rows or columns. Each element takes as many columns as it has bytes."""
        return self._read(dim, first, stop, self.recipe.dtype).view(torch.uint8).numpy()

    def floats(self, dim: int, first: int, stop: int) -> np.ndarray:
        return self._read(dim, first, stop, torch.float32).numpy()

    def _read(self, dim: int, first: int, stop: int, dtype: torch.dtype) -> Tensor:
        part = self.view.narrowed(dim, first, stop - first)
        self.recipe.read_into((made := outside_arena(part.shape, dtype)).view(-1), part)
        return made


class Layout(NamedTuple):
    """Where the parts of a quantized matrix come from."""

    kind: str  # of its blocks, in `memory/scaled.py`
    groups: np.ndarray  # for each column, the one of `scales` and `zeros` that applies to it
    codes: Rows  # bytes, as the blocks have them
    scales: Rows
    zeros: Rows | None = None


def encoded_tensor(layout: Layout, planes: Sequence[Plane], shape: Sequence[int]) -> StoredTensor:
    """The matrix in float32, in any shape. Raises `ValueError` if its groups cannot be whole blocks."""
    store = Planes(layout, planes)
    record = Record(store, 0, store.encoding, prod(shape))
    return StoredTensor.dense(Recipe.whole(record), torch.empty(shape, dtype=torch.float32, device="meta"))


def unpacked(packed: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` codes of each row of bytes, in which they follow one another from the lowest bit."""
    if 8 % bits == 0:
        fields = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
        return np.stack(fields, -1).reshape(len(packed), -1)[:, :count]
    each = np.unpackbits(packed, axis=1, count=count * bits, bitorder="little").reshape(-1, count, bits)
    return sum((each[..., bit] << bit for bit in range(1, bits)), each[..., 0])


def in_nibbles(codes: np.ndarray) -> np.ndarray:
    return codes[:, 0::2] | codes[:, 1::2] << 4


def block_for(kind: str, group: int) -> Encoding:
    """The longest block that has a kernel and into which a group can be cut, and else the group itself."""
    sizes = (int(name.partition("/")[2]) for name in NATIVE if name.startswith(f"{kind}/"))
    return scaled_encoding(kind, max((size for size in sizes if group % size == 0), default=group))


class Planes:
    """A `Store` of the blocks of one matrix, row after row. Columns are sorted by their groups."""

    is_writable, is_direct, is_copy, descriptor = False, False, False, None

    def __init__(self, layout: Layout, planes: Sequence[Plane]) -> None:
        self._stores = {record.store for plane in planes for record in plane.recipe.records}
        self.name = ", ".join(sorted(store.name for store in self._stores))
        groups = layout.groups
        self._order = None if (np.diff(groups) >= 0).all() else np.argsort(groups, kind="stable")
        self._block = block_for(layout.kind, int(np.gcd.reduce(np.bincount(groups))))
        size = self._block.block_elements
        self._layout = layout._replace(groups=np.sort(groups)[::size].copy())  # now of each block
        self._row_bytes = self._block.bytes_of(len(groups))
        self.encoding: Encoding = self._block
        if self._order is not None:
            self.encoding = Reordered.of(self._block, torch.from_numpy(self._order))

    def read_into(self, room: memoryview, offset: int) -> None:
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
        layout, kind = self._layout, KINDS[self._layout.kind]
        blocks = room.reshape(-1, len(layout.groups), self._block.block_bytes)
        stop = first + len(blocks)
        codes = layout.codes(first, stop)
        if self._order is not None and kind.bits == 4:
            codes = in_nibbles(unpacked(codes, 4, len(self._order)).take(self._order, 1))
        elif self._order is not None:
            codes = codes.take(self._order, 1)
        blocks[..., kind.header_bytes :] = codes.reshape(*blocks.shape[:2], -1)
        scales = layout.scales(first, stop).take(layout.groups, 1)
        blocks[..., : scales.itemsize].view(scales.dtype)[..., 0] = scales
        if kind.header_bytes > scales.itemsize:
            zeros = layout.zeros(first, stop).take(layout.groups, 1) if layout.zeros else 0
            blocks[..., scales.itemsize : kind.header_bytes].view(np.float16)[..., 0] = zeros

    def window(self, offset: int, length: int) -> Tensor:
        self.read_into(bytes_of(made := outside_arena((length,), torch.uint8)), offset)
        return made

    def write(self, offset: int, data: memoryview) -> None:
        raise UsageError(f"{self.name} is a checkpoint, which lastuse never writes")

    def grow(self, length: int) -> None:
        raise UsageError(f"{self.name} is a checkpoint, which lastuse never writes")

    def pin(self, offset: int, length: int) -> Tensor | None:
        """Pages of its own, which go back to the system with the tensor."""
        if not can_map():
            return None
        pages = np.asarray(Mapping(-1, 0, length, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
        self.read_into(pages.data, offset)
        return torch.from_numpy(pages)

    def unpin(self) -> None:
        """A pin is unmapped with its tensor."""

    def check_unchanged(self) -> None:
        for store in self._stores:
            store.check_unchanged()
