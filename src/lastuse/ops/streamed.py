"""Products that read their weight from its file themselves, one block at a time.

So no weight is ever whole, and a loop around such a product holds none of it between trips. Each takes only
its result from torch's allocator. The rest is at most `working_bytes`, or on a GPU one group's matrix.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain, islice, pairwise
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from lastuse.internals import grouped_mm, kernel_of
from lastuse.memory import access, ahead, offloading
from lastuse.memory.experts import expert_at
from lastuse.memory.ledger import HOST_LEDGER
from lastuse.memory.mappings import outside_arena
from lastuse.memory.recipes import WINDOW_BYTES, Extent, Geometry, Recipe
from lastuse.memory.records import RecordRange, unpinned_spans
from lastuse.memory.source import view_of
from lastuse.ops import native
from lastuse.ops.encoded import can_multiply, multiply_part, parts_of

BLOCK_BYTES = 16 << 20  # the most of a weight that is in memory at once
# The same without the page cache, so that several can be read ahead. A total's blocks, which are halves too,
# are then those that `ranges_read` announces.
_DIRECT_BYTES = BLOCK_BYTES // 2
_MOST_SEAMS = 4
_STEP = 64  # rows of a block, which suits the kernels' panels


def streamed_product(
    input: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, transposed: bool, natively: bool
) -> Tensor:
    """Compute a linear layer, reading its stored weight in blocks of `dtype`.

    `weight` has a row for each column of the result if it is `transposed`.
    """
    view = Geometry.of(weight) if transposed else Geometry.of(weight).permuted([1, 0])
    made = input.new_empty((*input.shape[:-1], view.shape[0]))
    _Product(weight, access.recipe_of(weight), dtype, natively).into(made, input, view, bias)
    return made


def grouped_product(
    input: Tensor, weight: Tensor, ends: Tensor, dtype: torch.dtype, natively: bool, decodes: bool = False
) -> Tensor:
    """Compute `_grouped_mm` with a stored weight, reading only the matrices of groups that have rows.

    On a GPU the host waits to learn which groups those are, unless all are on the device already.
    """
    source, view = offloading.source_of(weight), Geometry.of(weight)
    if not input.is_cpu and (source is None or (source.is_pinned and not source.is_encoded)):
        return grouped_mm(input, source.read(view) if source else access.ordinary(weight), ends)
    made, recipe = input.new_zeros(len(input), weight.size(2)), access.recipe_of(weight)
    groups = {at: slice(*pair) for at, pair in enumerate(pairwise([0, *ends.tolist()])) if pair[0] < pair[1]}
    if source:
        for group, rows in groups.items():
            torch.mm(input[rows], source.read(view.row(group)), out=made[rows])
        return made
    experts = _chosen_experts(recipe, view, groups, dtype, natively)
    for (own, matrix), rows in zip(experts, groups.values(), strict=True):
        _Product(weight, own, dtype, natively).into(made[rows], input[rows], matrix.permuted([1, 0]), None)
    return made


def _chosen_experts(
    recipe: Recipe | None, view: Geometry, groups: Iterable[int], dtype: torch.dtype, natively: bool
) -> Sequence[tuple[Recipe | None, Geometry]]:
    """Locate the groups' matrices, note their use for pinning, and start reading them ahead."""
    if recipe is None:
        return [(None, view.row(group)) for group in groups]
    experts = [expert_at(recipe, view, group) for group in groups]
    HOST_LEDGER.pins.note_uses({record for own, _ in experts for record in own.records})
    if ahead.is_reading():
        wanted = (ranges_read(own, matrix.permuted([1, 0]), dtype, natively) for own, matrix in experts)
        ahead.announce(unpinned_spans(chain.from_iterable(wanted)))
    return experts


def ranges_read(recipe: Recipe, view: Geometry, dtype: torch.dtype, natively: bool) -> list[RecordRange]:
    """List the parts of records that a product will read. `view` has a row for each result column."""
    if 0 in view.shape:
        return []
    if natively and (parts := parts_of(recipe, view, _most_bytes(recipe, view, dtype))):
        return [RecordRange(part.record, part.elements) for part in parts]
    blocks = _blocks(recipe, view, dtype, _most_bytes(recipe, view, dtype), may_sum=True, at_seams=True)
    return [item for block in blocks for item in recipe.ranges_of(block.view)]


def working_bytes(matrix_bytes: int, result_bytes: int) -> int:
    """Bound a product's working memory: a block, a window to copy it through, and its part of the result."""
    block = min(matrix_bytes, BLOCK_BYTES)
    part = result_bytes * block // max(matrix_bytes, 1) if matrix_bytes > BLOCK_BYTES else 0
    return block + min(matrix_bytes, WINDOW_BYTES) + part


class _Block(NamedTuple):
    """The part of a matrix from `start` along `dim`. With a `run`, it lies in its file as it is needed."""

    dim: int
    start: int
    view: Geometry
    run: Extent | None


class _Product:
    """The products with the matrices in one weight, whose blocks are taken in `dtype`."""

    def __init__(self, weight: Tensor, recipe: Recipe | None, dtype: torch.dtype, natively: bool) -> None:
        self._weight, self._recipe, self._dtype, self._natively = weight, recipe, dtype, natively

    def into(self, made: Tensor, input: Tensor, view: Geometry, bias: Tensor | None) -> None:
        """Write `input @ view.T + bias` into `made`, where `view` is a matrix in the weight's storage."""
        if self._recipe is None or 0 in view.shape:  # a view that had to be copied is in memory
            self._multiply(made, input, view_of(access.ordinary(self._weight), view), bias, adds=False)
            return
        most_bytes = _most_bytes(self._recipe, view, self._dtype)
        if self._natively and made.numel():
            if can_multiply(input, parts := parts_of(self._recipe, view, most_bytes)):
                for part in parts:
                    multiply_part(made, input, bias, part)
                return
            if step := _rows_of_total(made, input, view, self._dtype):
                inputs, results = (item.view(-1, item.size(-1)).split(step) for item in (input, made))
                for some, result in zip(inputs, results, strict=True):
                    self._through_total(result, some, view, bias)
                return
        is_small = made.nbytes <= min(view.numel, WINDOW_BYTES)  # so a part fits in the room for a window
        blocks = _blocks(self._recipe, view, self._dtype, most_bytes, made.element_size() >= 4, is_small)
        for block in blocks:
            start, count = block.start, block.view.shape[block.dim]
            if len(blocks) == 1:
                self._by_block(made, input, block, bias, adds=False)
            elif block.dim == 1:
                self._by_block(
                    made, input.narrow(-1, start, count), block, None if start else bias, start > 0
                )
            else:
                columns = made.narrow(-1, start, count)
                piece = columns if columns.is_contiguous() else outside_arena(columns.shape, columns.dtype)
                self._by_block(
                    piece, input, block, None if bias is None else bias[start : start + count], False
                )
                columns.copy_(piece)
                del piece

    def _by_block(self, made: Tensor, input: Tensor, block: _Block, bias: Tensor | None, adds: bool) -> None:
        self._multiply(made, input, self._matrix(block), bias, adds)

    def _through_total(self, made: Tensor, input: Tensor, view: Geometry, bias: Tensor | None) -> None:
        """Add up the blocks' products in float32, and round once. The total takes half of a block's room."""
        assert self._recipe is not None
        add_to_total = kernel_of(native.operator("lastuse.add_to_total_"))
        total = outside_arena(made.shape, torch.float32)
        if bias is None:
            total.zero_()
        else:
            total.copy_(bias)
        for block in _blocks(self._recipe, view, self._dtype, BLOCK_BYTES // 2, may_sum=True, at_seams=True):
            add_to_total(total, input.narrow(1, block.start, block.view.shape[1]), self._matrix(block))
        made.copy_(total)

    def _matrix(self, block: _Block) -> Tensor:
        assert self._recipe is not None
        view = block.view
        if block.run is not None:
            return block.run.window(view)
        ordered = view.permuted(view.order)
        copy = outside_arena(ordered.shape, self._dtype)
        self._recipe.read_into(copy.view(-1), ordered)
        return copy.permute(view.order)  # of two dimensions, so its own inverse

    def _multiply(self, made: Tensor, input: Tensor, block: Tensor, bias: Tensor | None, adds: bool) -> None:
        """`made` is contiguous."""
        if self._natively:
            kernel_of(native.operator(f"{native.PRODUCT}_"))(
                made, input, block, bias, made if adds else None, ""
            )
        elif made.numel():
            rows = made.view(-1, made.size(-1))
            rows.addmm_(input.reshape(len(rows), -1), block.t(), beta=int(adds))
            if bias is not None:
                rows.add_(bias)


def _most_bytes(recipe: Recipe, view: Geometry, dtype: torch.dtype) -> int:
    """Return the most bytes that one block may have."""
    return min(view.numel * dtype.itemsize, _DIRECT_BYTES if recipe.is_direct else BLOCK_BYTES)


def _rows_of_total(made: Tensor, input: Tensor, view: Geometry, dtype: torch.dtype) -> int:
    """Return how many rows of a half-precision result to sum at once in float32, or 0 to sum none so.

    Where the summed dimension is outermost in the file, as in backward, each block of the result's columns
    would read and decode the whole matrix. Each total reads it once, so the fewer readings decide.
    """
    if made.element_size() >= 4 or view.order[0] != 1 or not input.is_contiguous():
        return 0
    step, rows = BLOCK_BYTES // 2 // (torch.float32.itemsize * view.shape[0]), made.numel() // view.shape[0]
    return step if step and ceil(rows / step) < ceil(view.numel * dtype.itemsize / BLOCK_BYTES) else 0


def _blocks(
    recipe: Recipe, view: Geometry, dtype: torch.dtype, most_bytes: int, may_sum: bool, at_seams: bool
) -> list[_Block]:
    """A matrix is cut along the dimension that is outermost in the file, unless that would round its sums.

    The blocks are remembered, since working them out takes as long as a product of one row.
    """
    known: dict[object, list[_Block]] = recipe.blocks
    if (key := (view, dtype, may_sum, at_seams, most_bytes)) not in known:
        dim, blocks = view.order[0] if may_sum else 0, []
        most = max(most_bytes * view.shape[dim] // (view.numel * dtype.itemsize), 1)
        for first, end in pairwise(_seams(recipe, view, dim) if at_seams else (0, view.shape[dim])):
            step = _even_step(end - first, most)
            for start in range(first, end, step):
                part = view.narrowed(dim, start, min(step, end - start))
                blocks.append(
                    _Block(dim, start, part, recipe.run_of(part) if recipe.dtype == dtype else None)
                )
        known[key] = blocks
    return known[key]


def _seams(recipe: Recipe, view: Geometry, dim: int) -> list[int]:
    """The ends of a dimension, and where it passes from one record to the next, as in a fused weight."""
    length, width = view.shape[dim], view.shape[1 - dim]
    if view.span != view.numel or view.strides[dim] != width:
        return [0, length]
    extents = islice(recipe.extents_of(Geometry.run(view.offset, view.span)), _MOST_SEAMS)
    ends = list(accumulate((extent.geometry.numel for extent in extents), initial=0))
    is_clean = ends[-1] == view.numel and all(end % width == 0 for end in ends)
    return [end // width for end in ends] if is_clean else [0, length]


def _even_step(length: int, most: int) -> int:
    unit = _STEP if most > 16 * _STEP else 1
    count = ceil(length / (most - most % unit))
    return length if length <= most else ceil(length / count / unit) * unit
