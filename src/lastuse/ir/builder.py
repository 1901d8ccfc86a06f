"""Appending operations to a list."""

from __future__ import annotations

from lastuse.ir.nodes import Argument, Name, Op, Source, Var
from lastuse.ir.types import TensorType, Type, tensor


class Builder:
    def __init__(self, source: Source, ops: list[Op] | None = None) -> None:
        self.source = source
        self.ops: list[Op] = [] if ops is None else ops

    def call(self, name: str, type_: Type, *args: Argument, **kwargs: Argument) -> Var:
        return self.define(Var(name.split(".")[1].strip("_"), type_), name, *args, **kwargs)

    def define(self, result: Var, name: str, *args: Argument, **kwargs: Argument) -> Var:
        self.ops.append(Op(name, args, kwargs, (result,), self.source))
        return result

    def do(self, name: str, *args: Argument, **kwargs: Argument) -> None:
        """Call a kernel for what it writes."""
        self.ops.append(Op(name, args, kwargs, (), self.source))

    def allocate(self, result: Var, zeroed: bool = False) -> Var:
        """Define `result` as a dense tensor, laid out in the order of its type's strides."""
        type_ = result.tensor
        name = "lastuse.zeros" if zeroed else "lastuse.empty"
        return self.define(result, name, type_.shape, type_.order, Name(type_.dtype), type_.device)


def dense(type_: TensorType, dtype: str | None = None) -> TensorType:
    """`type_` with no gaps or overlap, and its dimensions in the same order."""
    return tensor(dtype or type_.dtype, type_.shape, type_.device, type_.order)
