"""Miniatures: small forms of a call that is too large to probe, whose scratch is scaled up to the whole."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from math import gcd
from typing import Any, NamedTuple

import torch

from lastuse.ir.builder import resized
from lastuse.ir.nodes import Argument, Name, Op, Var
from lastuse.ir.operators import UPDATED, Axis
from lastuse.ir.sizes import Sizes, evaluate, is_symbolic
from lastuse.ir.types import is_tensor, tensor
from lastuse.ops import rules
from lastuse.ops.facts import facts
from lastuse.ops.overwrite import variant
from lastuse.ops.resize import resize
from lastuse.ops.resolve import arguments, base_name, constant, kernel

_FEWEST_UNITS = 2  # kernels treat a size of 1 specially
_LEAST_SIZE = 32  # to which a size is lowered without a rule; smaller numbers may mean something else
_LEAST_RATIO = 2
_STEP = 4  # from a form that was still too large to the next
_UNCHECKED = ("_", "native_", "mkldnn_")  # the names of operators that may take their sizes on trust


class Miniature(NamedTuple):
    """The small call, and how many times as large the whole is."""

    op: Op
    ratio: float


def miniatures(op: Op, sizes: Sizes, ratio: float) -> Iterator[Miniature]:
    """Yield a form that is about `ratio` times smaller, and then ever smaller ones."""
    if (
        not op.results and variant(op.name) and isinstance(op.args[0], Var)
    ):  # in place, with its result unread
        op = replace(op, results=(op.args[0].with_type(op.args[0].type),))
    small, wanted = Miniature(op, 1.0), max(ratio, _LEAST_RATIO)
    while step := _smaller(small.op, sizes, wanted / small.ratio):
        small = Miniature(step.op, small.ratio * step.ratio)
        if _LEAST_RATIO * small.ratio > wanted or not _smaller(small.op, sizes, wanted / small.ratio):
            yield small
            wanted = _STEP * small.ratio


def _smaller(op: Op, sizes: Sizes, ratio: float) -> Miniature | None:
    """Shrink a call once.

    Making a dimension very short comes last, since kernels then pad or change method.
    """
    return (
        _tile(op, sizes, ratio, least_extent=_LEAST_SIZE * ratio)
        or _with_lower_size(op, sizes, ratio)
        or _tile(op, sizes, ratio, least_extent=_FEWEST_UNITS)
    )


def _tile(op: Op, sizes: Sizes, ratio: float, least_extent: float) -> Miniature | None:
    """A tile along the axis that cuts the most bytes, of those that are longer than `least_extent`."""

    def cut_bytes(axis: Axis) -> tuple[int, int]:
        return sum(var.tensor.bytes_at(sizes) for var, _ in _cuts(op, axis)), _extent(op, axis, sizes)

    usable = [
        axis
        for axis in _axes(op)
        if not axis.window and UPDATED not in axis.results and _extent(op, axis, sizes) > least_extent
    ]
    for axis in sorted(usable, key=cut_bytes, reverse=True):
        extent = _extent(op, axis, sizes)
        share = Fraction(max(int(extent / ratio), _FEWEST_UNITS), extent)
        call = _on_share(op, axis, sizes, share)
        if call.name == op.name:  # another kernel has other scratch
            return Miniature(call, float(1 / share))
    return None


def _axes(op: Op) -> Sequence[Axis]:
    """The axes of the call, or of its plain form if it works in place."""
    known = facts(op)
    if known.ordered or known.escapes or not op.results:
        return ()
    name = variant(op.name) if known.writes else op.name
    return rules.axes(replace(op, name=name)) if name else ()


def _on_share(op: Op, axis: Axis, sizes: Sizes, share: Fraction) -> Op:
    def part(var: Var, dim: object) -> Var:
        if not isinstance(dim, int):
            return var
        rows = int(var.tensor.sizes_at(sizes)[dim] * share)
        return var.with_type(resized(var.tensor, dim, rows, is_view=True))

    tile = op.with_operands(map(part, op.operands, axis.operands), tuple(map(part, op.results, axis.results)))
    return next(item for item in resize(tile, axis, 0) if tile.results[0] in item.results)


def _cuts(op: Op, axis: Axis) -> list[tuple[Var, int]]:
    pairs = zip((*op.operands, *op.results), (*axis.operands, *axis.results), strict=True)
    return [(var, dim) for var, dim in pairs if isinstance(dim, int)]


def _extent(op: Op, axis: Axis, sizes: Sizes) -> int:
    return gcd(axis.groups, *(var.tensor.sizes_at(sizes)[dim] for var, dim in _cuts(op, axis)))


def _with_lower_size(op: Op, sizes: Sizes, ratio: float) -> Miniature | None:
    """The same operator on a smaller problem, such as a shorter line or a smaller matrix.

    One size is lowered wherever it stands, in shapes and among the arguments. The operator itself then says,
    on tensors without data, whether that is a valid call and what its results are.
    """
    values = (*op.operands, *op.results)
    if not _checks_its_arguments(op) or not all(is_tensor(var.type) for var in values):
        return None
    shapes = [var.tensor.sizes_at(sizes) for var in values]
    for old in sorted({size for shape in shapes for size in shape if size > _LEAST_SIZE}, reverse=True):
        new = max(int(old / ratio ** (1 / max(shape.count(old) for shape in shapes))), _LEAST_SIZE)
        if call := _with_results(_with_size(op, sizes, old, new), sizes):
            pairs = zip(values, (*call.operands, *call.results), strict=True)
            ratios = [
                one.tensor.bytes_at(sizes) / max(other.tensor.bytes_at(sizes), 1) for one, other in pairs
            ]
            if min(ratios) >= 1 and max(ratios) > 1:
                return Miniature(call, max(ratios))
    return None


def _checks_its_arguments(op: Op) -> bool:
    """Whether it is one of torch's public operators, and works on the device of its operands."""
    name = base_name(op.name)
    is_public = op.name.startswith("aten.") and not name.startswith(_UNCHECKED) and "backward" not in name
    return is_public and bool(op.operands) and arguments(op).get("device") is None


def _with_size(op: Op, sizes: Sizes, old: int, new: int) -> Op:
    def changed(argument: Argument) -> Argument:
        if type(argument) is tuple:
            return tuple(map(changed, argument))
        if isinstance(argument, Var):
            type_ = argument.tensor
            for dim, size in enumerate(type_.sizes_at(sizes)):
                type_ = resized(type_, dim, new, is_view=True) if size == old else type_
            return argument.with_type(type_)
        value = evaluate(argument, sizes) if is_symbolic(argument) else argument
        return new if type(value) is int and value == old else value

    return replace(op, args=changed(op.args), kwargs={key: changed(item) for key, item in op.kwargs.items()})


def _with_results(op: Op, sizes: Sizes) -> Op | None:
    """The call with the results that its arguments give. None if the operator refuses those."""

    def without_data(argument: Argument) -> Any:
        if type(argument) is tuple:
            return list(map(without_data, argument))
        if isinstance(argument, Var):
            dtype = getattr(torch, argument.tensor.dtype)
            return torch.empty(argument.tensor.sizes_at(sizes), dtype=dtype, device="meta")
        return constant(argument) if isinstance(argument, Name) else argument

    try:
        with warnings.catch_warnings(action="ignore"):
            kwargs = {key: without_data(item) for key, item in op.kwargs.items()}
            returned = kernel(op.name)(*without_data(op.args), **kwargs)
    except (RuntimeError, AssertionError, IndexError, ValueError, TypeError):
        return None
    made = returned if op.unpack else [returned]
    if len(made) != len(op.results) or any(item is None for item in made):
        return None
    types = (
        tensor(var.tensor.dtype, item.shape, var.tensor.device)
        for var, item in zip(op.results, made, strict=True)
    )
    return replace(op, results=tuple(map(Var.with_type, op.results, types)))
