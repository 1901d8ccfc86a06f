"""Grouped products, as in a mixture of experts: each stretch of tokens has a matrix of its own.

The stretches are given by where they end. A tile of the tokens gets the ends as they lie within it.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from torch import Tensor

from lastuse.ir.builder import Builder, dense
from lastuse.ir.fetching import GROUPED_PRODUCT
from lastuse.ir.nodes import Op
from lastuse.ir.operators import Axis
from lastuse.ir.sizes import Size
from lastuse.memory import gradients

GROUPED_MM, ADD_GROUPED_PRODUCT = "aten._grouped_mm.default", "lastuse.add_grouped_product"
GROUPED = (GROUPED_MM, ADD_GROUPED_PRODUCT, GROUPED_PRODUCT)


def add_grouped_product(
    total: Tensor, self: Tensor, mat2: Tensor, offs: Tensor, stored: bool = False
) -> None:
    """Add the gradient of a grouped product's matrices to `total`, one expert at a time."""
    for group, (first, end) in enumerate(pairwise([0, *offs.tolist()])):
        if first < end:
            left, right = self[:, first:end], mat2[first:end]
            for (rows, columns), block in gradients.blocks(total[group], whole=not stored):
                block.addmm_(left[rows], right[:, columns])


KERNELS: dict[str, Callable[..., Any]] = {ADD_GROUPED_PRODUCT: add_grouped_product}


def on_tile(tile: Op, axis: Axis, start: Size) -> list[Op]:
    """Adjust a grouped product to the tokens from `start` on, by shifting the ends in its last operand."""
    builder, ends = Builder(tile.source), tile.operands[-1]
    count = next(
        var.tensor.shape[dim]
        for var, dim in zip(tile.operands, axis.operands, strict=True)
        if dim is not None
    )
    shifted = builder.call("aten.sub.Scalar", dense(ends.tensor), ends, start)
    within = builder.call("aten.clamp.default", shifted.type, shifted, 0, count)
    return [*builder.ops, tile.substitute({ends: within})]
