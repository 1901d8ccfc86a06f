"""Products of a few rows by a stored weight, whose blocks a native kernel decodes as it reads them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lastuse.devices.cpu.kernels import kernel_library
from lastuse.ir.fetching import ENCODED_ROW_STEP, MOST_ENCODED_ROWS
from lastuse.memory.encodings import DECODED_TO
from lastuse.memory.recipes import Extent, Geometry, Recipe
from lastuse.memory.records import Record
from lastuse.ops import native


class _Rows(NamedTuple):
    """Rows of a matrix that lie in one stretch of a record."""

    record: Record
    elements: range  # the stretch
    first: int  # the number of the first in the matrix
    order: Tensor | None  # which rows of the stretch they are; None for all in turn


def multiply_encoded(made: Tensor, input: Tensor, recipe: Recipe, view: Geometry, most_bytes: int) -> bool:
    """Whether the kernel took the product. `view` has a row for each column of `made`.

    No more than `most_bytes` of the weight are mapped at once.
    """
    is_few = 0 < input.numel() <= MOST_ENCODED_ROWS * view.shape[1] and input.is_contiguous()
    if not is_few or input.dtype not in DECODED_TO or kernel_library() is None:
        return False
    if (key := (view, most_bytes)) not in recipe.blocks:
        recipe.blocks[key] = _rows_of(recipe, view, most_bytes)
    multiply = native.operator("lastuse.encoded_product_")._op
    for record, elements, first, order in recipe.blocks[key]:
        blocks = record.encoded(elements.start, len(elements))
        multiply(made, input, blocks, record.encoding.name, first, order)
        del blocks
    return bool(recipe.blocks[key])


def _rows_of(recipe: Recipe, view: Geometry, most_bytes: int) -> list[_Rows]:
    """All rows of a matrix, or none if the kernel cannot read some."""
    (length, depth), encodings = view.shape, [record.encoding for record in recipe.records]
    if (
        view.strides != (depth, 1)
        or depth % ENCODED_ROW_STEP
        or not all(item.is_native for item in encodings)
    ):
        return []
    step = max(most_bytes // max(item.bytes_of(depth) for item in encodings), 1)
    found, first = [], 0
    for start in range(0, length, step):
        for extent in recipe.extents_of(view.narrowed(0, start, min(step, length - start))):
            record, geometry = extent
            if not _is_whole_rows(extent, depth) or record.encoding.bytes_of(geometry.span) > most_bytes:
                return []
            elements = range(geometry.offset, geometry.offset + geometry.span)
            found.append(_Rows(record, elements, first, None if geometry.is_run else _order(geometry, depth)))
            first += geometry.numel // depth
    return found


def _is_whole_rows(extent: Extent, depth: int) -> bool:
    (offset, shape, strides), block = extent.geometry, extent.record.encoding.block_elements
    is_aligned = depth % block == 0 and offset % block == 0
    return is_aligned and strides[-1] == 1 and all(size % depth == 0 for size in (shape[-1], *strides[:-1]))


def _order(geometry: Geometry, depth: int) -> Tensor:
    """It outlives the call, so it is made by NumPy and not in the arena."""
    shape = (*geometry.shape[:-1], geometry.shape[-1] // depth)
    strides = np.array([*(stride // depth for stride in geometry.strides[:-1]), 1])
    return torch.from_numpy(strides @ np.indices(shape).reshape(len(shape), -1))
