"""A tensor as a recipe over ranges of bytes, perhaps in several files.

Checkpoints are renamed, fused and transposed as they load. A recipe can say all of that without reading
anything: it lists, in the order of the tensor's elements, the strided parts of records that make it up.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lastuse.ir.fetching import Stored, elements_read
from lastuse.memory.records import Record, RecordRange

WINDOW_BYTES = 2 << 20  # the most that is mapped at once while a copy is made
_GAP_BYTES = 128 << 10  # a direct read goes through a smaller gap, which is quicker than a second read


class Geometry(NamedTuple):
    """Where the elements of a view lie among those of its storage."""

    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> Geometry:
        """Return a tensor's geometry."""
        return Geometry(int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    @staticmethod
    def run(offset: int, count: int) -> Geometry:
        """Return the geometry of `count` consecutive elements."""
        return Geometry(offset, (count,), (1,))

    @property
    def numel(self) -> int:
        """The number of its elements."""
        return prod(self.shape)

    @property
    def span(self) -> int:
        """The elements from its first to its last, gaps included."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def order(self) -> list[int]:
        """The dimensions from the outermost in memory to the innermost."""
        return sorted(range(len(self.shape)), key=lambda dim: -self.strides[dim])

    @property
    def is_run(self) -> bool:
        """Whether its elements follow one another. It must be merged."""
        return self.strides == (1,)

    def permuted(self, order: list[int]) -> Geometry:
        """Reorder the dimensions, as `Tensor.permute` does."""
        return Geometry(
            self.offset, tuple(self.shape[at] for at in order), tuple(self.strides[at] for at in order)
        )

    def merged(self) -> Geometry:
        """The same elements in the same order, in as few dimensions as can be, and at least one."""
        shape, strides = list[int](), list[int]()
        for size, stride in zip(self.shape, self.strides, strict=True):
            if shape and strides[-1] == size * stride:
                shape[-1], strides[-1] = shape[-1] * size, stride
            elif size != 1:
                shape.append(size)
                strides.append(stride)
        return Geometry(self.offset, tuple(shape or [1]), tuple(strides or [1]))

    def row(self, index: int) -> Geometry:
        """Select one index of the first dimension."""
        return Geometry(self.offset + index * self.strides[0], self.shape[1:], self.strides[1:])

    def narrowed(self, dim: int, start: int, length: int) -> Geometry:
        """Take a range of one dimension, as `Tensor.narrow` does."""
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return Geometry(self.offset + start * self.strides[dim], shape, self.strides)

    def between(self, first: int, stop: int) -> Iterator[Geometry]:
        """Its elements numbered `first` up to `stop`, as boxes: part of a row, whole rows, part of a row."""
        width = prod(self.shape[1:])
        while first < stop:
            index, inside = divmod(first, width)
            if not inside and stop - first >= width:
                rows = (stop - first) // width
                yield self.narrowed(0, index, rows).merged()
                first += rows * width
            else:
                count = min(width - inside, stop - first)
                yield from self.row(index).between(inside, inside + count)
                first += count


class Extent(NamedTuple):
    """A strided part of one record. Its geometry is merged."""

    record: Record
    geometry: Geometry

    def window(self, view: Geometry) -> Tensor:
        """Return consecutive elements as a tensor with the shape and strides of `view`, only to be read."""
        record, run = self
        return record.window(run.offset, run.shape[0]).as_strided(view.shape, view.strides)

    def copy_to(self, target: Tensor) -> None:
        """Copy the elements to a tensor of their shape. A large extent is halved until it fits a window."""
        record, geometry = self
        can_cast = target.dtype == record.dtype or record.encoding.decode is not None
        is_direct = geometry.is_run and target.is_contiguous() and can_cast
        is_at_hand = record.is_pinned and record.is_plain
        if is_direct and not is_at_hand:
            record.read_into(target, geometry.offset)
        elif is_at_hand or self._fits_a_window():
            window = record.window(geometry.offset, geometry.span)
            target.copy_(window.as_strided(geometry.shape, geometry.strides))
        else:
            for part, place in self.halves(target):
                part.copy_to(place)

    def _fits_a_window(self) -> bool:
        record, geometry = self
        if record.store.is_direct:
            dim = geometry.order[0]
            gap = geometry.strides[dim] - geometry.narrowed(dim, 0, 1).span
            if geometry.shape[dim] > 1 and gap * record.dtype.itemsize > _GAP_BYTES:
                return False
        return geometry.span * record.dtype.itemsize <= WINDOW_BYTES

    def halves(self, target: Tensor) -> Iterator[tuple[Extent, Tensor]]:
        """Cut along the dimension that is outermost in the store, each with its part of `target`."""
        record, geometry = self
        dim = next(dim for dim in geometry.order if geometry.shape[dim] > 1)
        half = geometry.shape[dim] // 2
        for start, length in ((0, half), (half, geometry.shape[dim] - half)):
            yield Extent(record, geometry.narrowed(dim, start, length)), target.narrow(dim, start, length)


class Recipe:
    """The elements of a storage: those of each extent in turn, all of one dtype. It never changes."""

    def __init__(self, extents: Iterable[Extent]) -> None:
        self.extents = tuple(extents)
        self._starts = list(accumulate((extent.geometry.numel for extent in self.extents), initial=0))
        self.records = tuple(dict.fromkeys(extent.record for extent in self.extents))
        self.dtype, self.count = self.records[0].dtype, self._starts[-1]
        self.blocks: dict[object, Any] = {}  # into which products have cut its matrices
        self.is_mappable = (
            len(self.extents) == 1 and self.extents[0].geometry.is_run and self.records[0].is_plain
        )

    @staticmethod
    def whole(record: Record) -> Recipe:
        """Return the recipe of all of one record."""
        return Recipe([Extent(record, Geometry.run(0, record.count))])

    @cached_property
    def encoded_size(self) -> float | None:
        """The bytes that an element takes in its store, on average. None if none of them is encoded."""
        if all(record.encoding.decode is None for record in self.records):
            return None
        sizes = (record.nbytes * part.numel / record.count for record, part in self.extents)
        return sum(sizes) / self.count

    @cached_property
    def as_stored(self) -> Stored:
        """The description of it that the planner takes."""
        return Stored(str(self.dtype).removeprefix("torch."), self.is_mappable, self.encoded_size)

    @property
    def is_writable(self) -> bool:
        """Whether its elements may be changed where they are."""
        return all(record.store.is_writable for record in self.records)

    @property
    def is_direct(self) -> bool:
        """Whether it is read past the page cache."""
        return self.records[0].store.is_direct

    def check_unchanged(self) -> None:
        """Raise `FormatError` if one of its stores has been overwritten."""
        for store in {record.store for record in self.records}:
            store.check_unchanged()

    def extents_of(self, view: Geometry) -> Iterator[Extent]:
        """The parts of records that hold a view's elements, in the view's own order."""
        view = view.merged()
        number = bisect_right(self._starts, view.offset) - 1
        record, inside = self.extents[number]
        if inside.is_run and view.offset + view.span <= self._starts[number + 1]:
            yield Extent(record, view._replace(offset=inside.offset + view.offset - self._starts[number]))
        elif view.is_run:
            yield from self._between(view.offset, view.offset + view.numel, number)
        else:
            for index in range(view.shape[0]):
                yield from self.extents_of(view.row(index))

    def _between(self, first: int, stop: int, number: int) -> Iterator[Extent]:
        while first < stop:
            (record, inside), start = self.extents[number], self._starts[number]
            end = min(stop, self._starts[number + 1])
            yield from (Extent(record, box) for box in inside.between(first - start, end - start))
            first, number = end, number + 1

    def ranges_of(self, view: Geometry) -> list[RecordRange]:
        """The elements of each record that hold a view's, with all that lie between."""
        if view.span > elements_read(view.shape, view.strides) > 0:  # it has large gaps
            outer = view.permuted(view.order).merged()
            return [item for index in range(outer.shape[0]) for item in self.ranges_of(outer.row(index))]
        found: dict[Record, range] = {}
        for record, geometry in self.extents_of(Geometry.run(view.offset, view.span)) if view.numel else ():
            own = range(geometry.offset, geometry.offset + geometry.span)
            known = found.get(record, own)
            found[record] = range(min(known.start, own.start), max(known.stop, own.stop))
        return [RecordRange(*item) for item in found.items()]

    def run_of(self, view: Geometry) -> Extent | None:
        """The elements of a view that has no gaps and lies in one record, so that it needs no copy."""
        if not view.numel or view.span != view.numel:
            return None
        extent = next(self.extents_of(Geometry.run(view.offset, view.span)))
        return extent if extent.geometry.is_run and extent.geometry.numel == view.span else None

    def read(self, view: Geometry, dtype: torch.dtype) -> Tensor:
        """A dense copy of a view, with its dimensions in the same order in memory."""
        order = view.order
        made = torch.empty_permuted(view.shape, order, dtype=dtype, device="cpu")
        self.read_into(made.permute(order).view(-1), view.permuted(order))
        return made

    def read_into(self, flat: Tensor, view: Geometry) -> None:
        """Fill a vector with a view's elements, in the view's own order."""
        position = 0
        for extent in self.extents_of(view) if view.numel else ():
            count = extent.geometry.numel
            extent.copy_to(flat[position : position + count].view(extent.geometry.shape))
            position += count

    def read_rows(self, view: Geometry, indices: Tensor, dtype: torch.dtype, wraps: bool) -> Tensor:
        """Look up rows of a view. With `wraps`, an index may be negative."""
        return gathered(view.shape, indices, dtype, wraps, lambda row, at: self.read_into(row, view.row(at)))


def gathered(
    shape: Sequence[int],
    indices: Tensor,
    dtype: torch.dtype,
    wraps: bool,
    fill: Callable[[Tensor, int], object],
) -> Tensor:
    """Look up rows of a table of this shape. `fill` gets each distinct one as a vector, with its number."""
    made, rows = torch.empty((*indices.shape, *shape[1:]), dtype=dtype, device="cpu"), shape[0]
    targets, first_seen = made.view(indices.numel(), prod(shape[1:])), dict[int, int]()
    for position, index in enumerate(indices.numpy().ravel().tolist()):
        if not (-rows if wraps else 0) <= index < rows:
            raise IndexError(f"index {index} is out of range for a table of {rows} rows")
        if (earlier := first_seen.setdefault(index, position)) != position:
            targets[position] = targets[earlier]
        else:
            fill(targets[position], index % rows)
    return made
