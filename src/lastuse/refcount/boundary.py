"""The conversion of Python's values into a program's, and back.

Numbers, tensors and tuples cross as they are. A cell, a closure or a ref comes out as a `Value`, and goes
back in as that `Value`. Data may also go in as `{"Cons": [1, {"Nil": []}]}`, and a closure as any callable.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from lastuse.errors import ProgramError
from lastuse.ir.reach import Reach
from lastuse.ir.types import (
    ANY_TENSOR,
    OPTION,
    DataType,
    FunctionType,
    TupleType,
    Type,
    is_tensor,
    parts,
)
from lastuse.ir.unify import COMPARABLE
from lastuse.refcount import heap
from lastuse.refcount.calls import enter
from lastuse.refcount.objects import COUNTED, Closure, Code, Weak
from lastuse.refcount.reader import Reader
from lastuse.refcount.tensors import tracked
from lastuse.refcount.turns import TURN
from lastuse.refcount.values import Value, build, item_types


class Boundary:
    """The converter between Python's values and those of the programs that have these types."""

    def __init__(self, types: Mapping[str, DataType]) -> None:
        self.types = {OPTION.name: OPTION, **types}
        self.reach = Reach(types)
        self.owners = {name: type_ for type_ in self.types.values() for name, _ in type_.constructors}

    def export(self, value: Any, type_: Type) -> Any:
        """Convert a program's value to Python's, and take over the reference."""
        if type(value) is tuple:
            return tuple(map(self.export, value, item_types(value, type_)))
        return Value(value, type_, self) if type(value) in COUNTED or type(value) is Weak else value

    def value(self, data: Any) -> Any:
        """Build a program's value from Python data, inferring its type."""
        reader = Reader(self, "the data")
        type_ = reader.unifier.fresh()
        steps = reader.read(data, type_)
        with TURN:
            return self.export(build(steps), reader.unifier.resolve(type_))

    def call(
        self, code: Code, type_: FunctionType, args: Sequence[Any], closure: Closure | None = None
    ) -> Any:
        """Check Python arguments against a function's type, call it, and convert its result."""
        if len(args) != len(type_.params):
            raise ProgramError(f"expected {len(type_.params)} argument(s), but got {len(args)}")
        reader = Reader(self, "an argument", refuse_gradients=torch.is_grad_enabled())
        *params, result = parts(reader.opened(type_))
        builds = [reader.read(arg, param) for arg, param in zip(args, params, strict=True)]
        with TURN:
            owned = [*([] if closure is None else [heap.dup(closure)]), *map(build, builds)]
            may_cycle = any(map(self.reach.holds_refs, params)) or closure is not None
            return self.export(enter(code, owned, [0], may_cycle), reader.unifier.resolve(result))

    def extern(self, name: str, function: Callable[..., Any], type_: FunctionType) -> Callable[..., Any]:
        """Wrap `function` for the program: it borrows a list of arguments, and gives an owned value."""
        function = tracked(function)
        converts = not all(map(_crosses_as_it_is, type_.params))

        def run(args: list[Any]) -> Any:
            given = list(map(self.export, heap.dup(tuple(args)), type_.params)) if converts else args
            result = TURN.call_outside(function, given)
            if type(result) is Tensor and type_.result == ANY_TENSOR:
                return result
            reader = Reader(self, f"the result of {name}")
            return build(reader.read(result, reader.opened(type_.result)))

        return run


def _crosses_as_it_is(type_: Type) -> bool:
    if isinstance(type_, TupleType):
        return all(map(_crosses_as_it_is, type_.items))
    return is_tensor(type_) or type_ in COMPARABLE
