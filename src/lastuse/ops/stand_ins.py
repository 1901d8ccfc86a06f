"""The tensors on which a kernel is probed. Each holds what a real run could have given it.

Kernels take some integer operands on trust: offsets, lengths, pivots, another kernel's workspace. Wrong ones
crash the process, or make a GPU unusable. So a call is probed only if the role of each is known here.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from lastuse.devices.table import device_named
from lastuse.ir.devices import is_host
from lastuse.ir.nodes import Op, Var, variables
from lastuse.ir.operators import View
from lastuse.ir.sizes import Sizes
from lastuse.ir.types import TensorType
from lastuse.ops.resolve import arguments, base_name, overload


class RowPattern(NamedTuple):
    """The values along a stand-in's last dimension: `first`, and then `rest + step * position`."""

    first: int = 0
    rest: int = 0
    step: int = 0


ZEROS = RowPattern()
_PIVOTS = RowPattern(1, 1, 1)
_ALIGNMENT = 16  # elements; kernels choose their method by whether rows start at multiples of up to this
# ATen's names for operands that are plain data or indices.
_TAKE_ZEROS = frozenset(
    """self other input tensor tensors src source value values weight mat1 mat2 batch1 batch2 vec vec1 vec2
    mask min max prepend append elements test_elements sorted_sequence boundaries sorter info index indices
    target maximum_indices offset2bag""".split()
)


@dataclass(frozen=True)
class ProbeOperand:
    """A stand-in for the tensor at one position among a call's operands."""

    position: int
    view: View
    row: RowPattern = ZEROS

    def make(self, regular: bool) -> Tensor:
        """Allocate the tensor.

        With `regular`, square float matrices are identities and other floats are ones.
        """
        made = device_named(self.view.device).zeros(self.view)
        if self.row != ZEROS and made.numel():
            made.copy_(self.row.rest + self.row.step * torch.arange(made.size(-1)))[..., 0] = self.row.first
        elif regular and (made.is_floating_point() or made.is_complex()):
            is_square = made.dim() > 1 and made.size(-1) == made.size(-2)
            (made.diagonal(0, -2, -1) if is_square else made).fill_(1)
        return made.requires_grad_(self.view.requires_grad)


def with_narrow_gaps(view: View) -> View:
    """Shrink a view's gaps on a GPU, where they take memory, to the least that keeps its alignment.

    On the host gaps are untouched pages, and stay as they are.
    """
    if is_host(view.device):
        return view
    strides, extent, narrow_extent = list(view.strides), 1, 1
    for dim in sorted(range(len(strides)), key=view.strides.__getitem__):
        size, stride = view.shape[dim], view.strides[dim]
        if size < 2 or stride == 0:
            continue
        if stride < extent:  # its elements interleave, or overlap
            return view
        gap = 0 if stride == extent else (stride - narrow_extent) % _ALIGNMENT or _ALIGNMENT
        strides[dim] = narrow_extent + gap
        extent, narrow_extent = stride * size, strides[dim] * size
    return replace(view, strides=tuple(strides))


def valid_rows(op: Op, sizes: Sizes) -> dict[Var, RowPattern] | None:
    """Return the values that each integer operand's stand-in must hold, or None if one's role is unknown."""
    found = overload(op.name)
    if found is None or found.namespace != "aten" or found.is_view or torch.Tag.pointwise in found.tags:
        return {}
    rows: dict[Var, RowPattern] = {}
    for name, value in arguments(op).items():
        for var in filter(_is_integral, variables((value,))):
            row = ZEROS if name in _TAKE_ZEROS else _structure(op, name, sizes)
            if row is None or rows.setdefault(var, row) != row:
                return None
    return rows


def _is_integral(var: Var) -> bool:
    return isinstance(var.type, TensorType) and "int" in var.type.dtype


def _structure(op: Op, name: str, sizes: Sizes) -> RowPattern | None:
    """Choose values with which no row is exchanged, and the first bag, segment or group has every element."""
    given, operator = arguments(op), base_name(op.name)
    if name in ("pivots", "LU_pivots"):
        return _PIVOTS
    if operator == "_grouped_mm" and name == "offs":
        left, right = (given[side].tensor.sizes_at(sizes) for side in ("self", "mat2"))
        count = left[0] if len(right) == 3 else right[0] if len(left) == 2 else right[1]
        return RowPattern(count, count)
    if "embedding_bag" in operator:
        count = prod(given["indices"].tensor.sizes_at(sizes))
    elif "segment_reduce" in operator:
        count = given["data"].tensor.sizes_at(sizes)[given.get("axis", 0)]
    else:
        return None
    return {"offsets": RowPattern(0, count), "lengths": RowPattern(count), "bag_size": RowPattern(count)}.get(
        name
    )
