"""Helpers with which a pass emits new operations."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

from lastuse.ir.nodes import Argument, Name, Op, Source, Var
from lastuse.ir.sizes import Size, normal
from lastuse.ir.types import TensorType, Type, dense_strides, tensor


class Builder:
    """A list of operations under construction. Each new one is attributed to the line `source`."""

    def __init__(self, source: Source, ops: list[Op] | None = None) -> None:
        self.source = source
        self.ops: list[Op] = [] if ops is None else ops

    def call(self, name: str, type_: Type, *args: Argument, **kwargs: Argument) -> Var:
        """Append a kernel call, and return its result: a new variable named after the operator."""
        return self.define(Var(name.split(".")[1].strip("_"), type_), name, *args, **kwargs)

    def define(self, result: Var, name: str, *args: Argument, **kwargs: Argument) -> Var:
        """Append a kernel call that defines `result`, and return that variable."""
        self.ops.append(Op(name, args, kwargs, (result,), self.source))
        return result

    def do(self, name: str, *args: Argument, **kwargs: Argument) -> None:
        """Append a kernel call that has no result, such as an in-place operator."""
        self.ops.append(Op(name, args, kwargs, (), self.source))

    def allocate(self, result: Var, zeroed: bool = False) -> Var:
        """Define `result` as a dense tensor, laid out in the order of its type's strides."""
        type_ = result.tensor
        name = "lastuse.zeros" if zeroed else "lastuse.empty"
        return self.define(result, name, type_.shape, type_.order, Name(type_.dtype), type_.device)


def dense(type_: TensorType, dtype: str | None = None) -> TensorType:
    """Return `type_` without gaps or overlap, keeping the order of its dimensions in memory."""
    return tensor(dtype or type_.dtype, type_.shape, type_.device, type_.order)


@lru_cache(maxsize=1 << 11)
def resized(type_: TensorType, dim: int, size: Size, is_view: bool = False) -> TensorType:
    """Return `type_` with another size along `dim`. A view of a tensor with gaps keeps its strides."""
    shape = (*type_.shape[:dim], normal(size), *type_.shape[dim + 1 :])
    if is_view and not type_.has_strides(dense_strides(type_.shape, type_.order)):
        return TensorType(type_.dtype, shape, type_.strides, type_.device)
    return tensor(type_.dtype, shape, type_.device, type_.order)


def narrowed(builder: Builder, var: Var, dim: int, start: Size, length: Size) -> Var:
    """Append a `narrow` of `var`, and return the view."""
    rows = var.with_type(_rows(var.tensor, dim, length))
    return builder.define(rows, "aten.narrow.default", var, dim, start, length)


@lru_cache(maxsize=1 << 11)
def _rows(type_: TensorType, dim: int, length: Size) -> TensorType:
    return replace(type_, shape=(*type_.shape[:dim], normal(length), *type_.shape[dim + 1 :]))
