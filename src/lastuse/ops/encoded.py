"""Products by a stored weight whose rows the native kernel reads in place and decodes. See `cpp/stored.h`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lastuse.internals import kernel_of
from lastuse.ir.fetching import ENCODED_ROW_STEP
from lastuse.memory.encodings import Encoding, Reordered
from lastuse.memory.mappings import outside_arena
from lastuse.memory.recipes import WINDOW_BYTES, Extent, Geometry, Recipe
from lastuse.memory.records import Record
from lastuse.memory.store import unreadable
from lastuse.ops import native

_FEW_ROWS = 16  # for which the kernel reads the file itself
_LARGEST_GROUP = 1024


class Part(NamedTuple):
    """A range of a matrix's rows that lies in consecutive elements of one record.

    They come in groups that follow one another. `order` says where in its group each row is.
    """

    record: Record
    elements: range  # of the record
    columns: range  # those of the result that the rows give
    order: tuple[int, ...]

    @property
    def start(self) -> int:
        """Its first byte in the record."""
        return self.record.encoding.bytes_of(self.elements.start)

    @property
    def numbers(self) -> tuple[int, ...]:
        """The form in which the kernel takes it."""
        columns = self.columns
        return self.record.serial, self.start, columns.start, len(columns), len(self.order), *self.order


def parts_of(recipe: Recipe, view: Geometry, most_bytes: int) -> list[Part]:
    """Split a matrix's rows into parts of at most `most_bytes`. Empty if the kernel cannot read them all."""
    if (key := (view, most_bytes)) not in recipe.blocks:
        recipe.blocks[key] = _parts_of(recipe, view, most_bytes)
    found: list[Part] = recipe.blocks[key]
    return found


def can_multiply(input: Tensor, parts: list[Part]) -> bool:
    """Return whether the kernel can take these parts. Sorted columns need room for a copy of the input."""
    is_sorted = any(isinstance(part.record.encoding, Reordered) for part in parts)
    return bool(parts) and not (is_sorted and input.nbytes > WINDOW_BYTES)


def multiply_part(made: Tensor, input: Tensor, bias: Tensor | None, part: Part) -> None:
    """Fill a part's columns of `made`, which is contiguous."""
    record, store, multiply = (
        part.record,
        part.record.store,
        kernel_of(native.operator("lastuse.stored_product_")),
    )
    if isinstance(encoding := record.encoding, Reordered):  # the input's columns are sorted as the weight's
        order, encoding = encoding.order.expand_as(input), encoding.inner
        input = torch.gather(input, -1, order, out=outside_arena(input.shape, input.dtype))
    given = made, input, bias, part.numbers, encoding.name
    is_few = input.numel() <= _FEW_ROWS * input.size(-1)
    if record.is_pinned or store.descriptor is None or store.is_direct or not is_few:
        multiply(*given, record.encoded(part.elements.start, len(part.elements)), -1, 0)
        return
    was_copy = store.is_copy
    is_read = multiply(*given, None, store.descriptor, record.offset + part.start)
    if store.is_copy != was_copy:
        multiply_part(made, input, bias, part)
    elif not is_read:
        raise unreadable(store.name)


def _parts_of(recipe: Recipe, view: Geometry, most_bytes: int) -> list[Part]:
    depth = view.shape[1]
    is_native = all(_is_readable(record.encoding, depth) for record in recipe.records)
    if view.strides != (depth, 1) or depth % ENCODED_ROW_STEP or not is_native:
        return []
    found, column = [], 0
    for extent in recipe.extents_of(view):
        if (order := _order(extent, depth)) is None:
            return []
        record, geometry = extent
        group_bytes, rows = record.encoding.bytes_of(len(order) * depth), geometry.numel // depth
        if group_bytes > most_bytes:
            return []
        step = most_bytes // group_bytes * len(order)
        for first in range(0, rows, step):
            count, start = min(step, rows - first), geometry.offset + first * depth
            found.append(
                Part(record, range(start, start + count * depth), range(column, column + count), order)
            )
            column += count
    return found


def _is_readable(encoding: Encoding, depth: int) -> bool:
    if isinstance(encoding, Reordered):
        return encoding.inner.is_native and encoding.block_elements == depth
    return encoding.is_native


def _order(extent: Extent, depth: int) -> tuple[int, ...] | None:
    """Return the order of the rows in each group; None unless they are whole rows of whole blocks, without
    gaps.
    """
    geometry, block = extent.geometry, extent.record.encoding.block_elements
    offset, shape, strides = geometry
    is_aligned = depth % block == 0 and offset % block == 0 and strides[-1] == 1
    if (
        not is_aligned
        or any(size % depth for size in (shape[-1], *strides[:-1]))
        or geometry.span != geometry.numel
    ):
        return None
    if geometry.is_run:
        return (0,)
    shape, strides = (*shape[:-1], shape[-1] // depth), (*(step // depth for step in strides[:-1]), 1)
    if strides[0] * shape[0] == geometry.numel // depth:
        shape, strides = shape[1:], strides[1:]
    order = np.array(strides) @ np.indices(shape).reshape(len(shape), -1)
    return tuple(order.tolist()) if len(order) <= _LARGEST_GROUP and order.max() < len(order) else None
