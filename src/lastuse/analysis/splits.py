"""The tiling of one operation, derived from the way in which one of its tensors is cut.

A loop counts `extent` units. Each cut tensor has some number of rows a unit, and a tile of `n` units is
that tensor less the rows of the other `extent - n`. Where nothing overlaps, rows divide evenly into units.

Windows, such as a convolution's, overlap. Their operations run unchanged on a tile widened by a *halo*:
they pad it as if it were the whole, and the rows that this spoils are thrown away.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from lastuse.ir.nodes import Op, Var
from lastuse.ir.operators import ADD_TO, MAX, MIN, SUM, UPDATED, WIDE, Axis, is_attention
from lastuse.ir.sizes import Size, depends_on_data, exact_quotient
from lastuse.ir.types import TensorType

HALF = ("bfloat16", "float16")
_ANY_PRECISION = ("aten.", "lastuse.")  # others may have no kernel for float32


def is_half(var: Var) -> bool:
    """Return whether a variable is a tensor of `bfloat16` or `float16`."""
    return isinstance(var.type, TensorType) and var.type.dtype in HALF


class Cut(NamedTuple):
    """The dimension along which a tensor is tiled, and its rows in one unit of the loop."""

    dim: int
    rows: Size  # in one unit


# What a tile has of a tensor: some of its rows, or a partial result, named by how those combine.
Part: TypeAlias = Cut | str


@dataclass(frozen=True)
class Split:
    """One operation's tiling: its axis, and the part of each operand and result that a tile has."""

    axis: Axis
    operands: tuple[Part | None, ...]
    results: tuple[Part | None, ...]

    def cuts(self, op: Op) -> list[tuple[Var, Part]]:
        """List the operands and results that are tiled, each with the part that a tile has of it."""
        pairs = zip(op.operands + op.results, self.operands + self.results, strict=True)
        return [(var, part) for var, part in pairs if part is not None]

    @property
    def reduces(self) -> bool:
        """Whether tiles' shares of some result are combined, or added to an operand."""
        return not self.results or any(isinstance(part, str) for part in self.results)

    def rounds_partial_sums(self, op: Op) -> bool:
        """Return whether the call, as it stands, would give a tile's share of a sum in half precision."""
        pairs = zip(op.results, self.results, strict=True)
        return any(isinstance(part, str) and part not in (MAX, MIN) and is_half(var) for var, part in pairs)


class Splitter:
    """A maker of splits whose tiles do not overlap.

    `refused` collects the sizes that `extent` did not divide.
    """

    def __init__(self, axes: Callable[[Op], Sequence[Axis]], extent: Size) -> None:
        self._axes, self.extent = axes, extent
        self.refused: list[Size] = []

    def split(self, op: Op, var: Var, cut: Part) -> Split | None:
        """Return the tiling of `op` in which `var` has this part, or None if there is none."""
        if isinstance(cut, str):
            adds = (
                cut == SUM
                and op.name == ADD_TO
                and not op.kwargs
                and op.args[1] is var
                and op.args[0].tensor.dtype in WIDE
            )
            return Split(Axis((None, None), ()), (None, SUM), ()) if adds else None
        tensors, wanted = op.operands + op.results, (var, cut.dim)
        for axis in self._axes(op):
            dims = axis.operands + axis.results
            if wanted in zip(tensors, dims, strict=True):
                rows = self._rows(op, axis, var, cut)
                if rows is not None:
                    cuts = [
                        Cut(dim, row) if isinstance(dim, int) else dim
                        for dim, row in zip(dims, rows, strict=True)
                    ]
                    split = Split(axis, tuple(cuts[: len(op.operands)]), tuple(cuts[len(op.operands) :]))
                    if op.name.startswith(_ANY_PRECISION) or not split.rounds_partial_sums(op):
                        return split
        return None

    def _rows(self, op: Op, axis: Axis, var: Var, cut: Cut) -> Sequence[Size] | None:
        if axis.window is not None or not _has_known_tiles(op, axis):
            return None
        # A loop whose extent depends on data may make no trip, and only sums and updates start out right.
        if depends_on_data(self.extent) and {*filter(_is_partial, axis.results)} - {SUM, UPDATED}:
            return None
        if axis.groups and exact_quotient(axis.groups, self.extent) is None:
            self.refused.append(axis.groups)
            return None
        sizes = _cut_sizes(op, axis)
        rows = [0 if size is None else exact_quotient(size, self.extent) for size in sizes]
        self.refused += [size for size, row in zip(sizes, rows, strict=True) if row is None]
        return None if None in rows or any(map(depends_on_data, rows)) else rows


class OverlapSplitter(Splitter):
    """A splitter that cuts through windows.

    A call that reduces gets its operands without their halos, so it can have no other kind of result.
    """

    def _rows(self, op: Op, axis: Axis, var: Var, cut: Cut) -> Sequence[Size] | None:
        is_mixed = any(map(_is_partial, axis.results)) and any(isinstance(dim, int) for dim in axis.results)
        if is_mixed or UPDATED in axis.results or is_attention(op) or not _has_known_tiles(op, axis):
            return None
        sizes, window = _cut_sizes(op, axis), axis.window
        if window is None:
            alike = all(size is None or size == var.tensor.shape[cut.dim] for size in sizes)
            return [cut.rows] * len(sizes) if alike and not axis.groups else None
        like_result = [place == window.counted for place in range(len(op.operands))]
        like_result += [window.counted is None] * len(op.results)
        if like_result[(*op.operands, *op.results).index(var)]:
            read, made = exact_quotient(cut.rows * window.stride, window.spread), cut.rows
        else:
            read, made = cut.rows, exact_quotient(cut.rows * window.spread, window.stride)
        return (
            None if read is None or made is None else [made if is_like else read for is_like in like_result]
        )


def splitter_for(axes: Callable[[Op], Sequence[Axis]], extent: Size | None) -> Splitter:
    """Return the splitter for a loop of `extent` units, or for overlapping tiles if that is None."""
    return OverlapSplitter(axes, None) if extent is None else Splitter(axes, extent)


def _is_partial(result: int | str | None) -> bool:
    return isinstance(result, str)


def _has_known_tiles(op: Op, axis: Axis) -> bool:
    """Whether no size depends on data in the tiles that the call reads and in all that it makes."""
    if not op.depends_on_data:
        return True
    read = [(var, dim) for var, dim in zip(op.operands, axis.operands, strict=True) if dim is not None]
    return not any(
        depends_on_data(size) and place != dim
        for var, dim in (*read, *zip(op.results, axis.results, strict=True))
        if isinstance(var.type, TensorType) and var.type.depends_on_data
        for place, size in enumerate(var.type.shape)
    )


def _cut_sizes(op: Op, axis: Axis) -> list[Size | None]:
    pairs = zip((*op.operands, *op.results), (*axis.operands, *axis.results), strict=True)
    return [var.tensor.shape[dim] if isinstance(dim, int) else None for var, dim in pairs]


def spoiled_rows(ops: Sequence[Op], splits: dict[int, Split]) -> dict[Var, tuple[int, int]]:
    """Count, for each value made in a region, the rows at each end of a tile that may be wrong."""
    spoiled: dict[Var, tuple[int, int]] = {}
    for position, split in splits.items():
        op, window = ops[position], split.axis.window
        inherited = [spoiled.get(var, (0, 0)) for var in op.operands]
        start, end = (max(rows) for rows in zip((0, 0), *inherited, strict=True))
        if window is not None:
            start = max(-(-(start * window.spread + window.before) // window.stride), 0)
            end = max(-(-(end * window.spread + window.after) // window.stride), 0)
        spoiled.update(dict.fromkeys(op.results, (start, end)))
    return spoiled
