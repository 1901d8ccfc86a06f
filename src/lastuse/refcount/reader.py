"""The type check of Python values, which comes before any of a program's objects is made from them."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor

from lastuse.errors import ProgramError, UsageError
from lastuse.ir.sizes import is_symbolic, size_text
from lastuse.ir.types import (
    ANY_TENSOR,
    BOOL,
    FLOAT,
    INT,
    NUMBER,
    FunctionType,
    NamedType,
    TensorType,
    TupleType,
    Type,
    TypeVariable,
    parts,
    with_parts,
)
from lastuse.ir.unify import COMPARABLE, Mismatch, Unifier
from lastuse.refcount import heap
from lastuse.refcount.objects import Cell, Closure, Code, constructor
from lastuse.refcount.tensors import check_annotation
from lastuse.refcount.values import READY, UNKNOWN, BuildSteps, Value

if TYPE_CHECKING:
    from lastuse.refcount.boundary import Boundary

# How to make one part, with the Python values of its own parts and their types.
_Step: TypeAlias = tuple[Callable[..., Any], Sequence[Any], Sequence[Type]]
_AS_THEY_ARE: dict[type, Type] = {int: INT, float: FLOAT, bool: BOOL}


class Reader:
    """The checker of Python values against a program's types.

    It changes no count, so a bad value leaves nothing behind.
    """

    def __init__(self, boundary: Boundary, what: str, refuse_gradients: bool = False) -> None:
        self.boundary, self.what, self.refuse_gradients = boundary, what, refuse_gradients
        self.unifier = Unifier()
        self._types: dict[Type, Type] = {type_: type_ for type_ in _AS_THEY_ARE.values()}
        self._cells: dict[tuple[int, Any], tuple[Callable[..., Any], list[Type], Type]] = {}

    def opened(self, type_: Type, unknowns: dict[str, Type] | None = None) -> Type:
        """Return `type_` with an unknown for each of its variables."""
        unknowns = {} if unknowns is None else unknowns
        if type_ in (NUMBER, UNKNOWN):
            return self.unifier.fresh(COMPARABLE if type_ == NUMBER else None)
        if isinstance(type_, TypeVariable):
            return unknowns.setdefault(type_.name, self.unifier.fresh())
        return with_parts(type_, [self.opened(part, unknowns) for part in parts(type_)])

    def read(self, value: Any, type_: Type) -> BuildSteps:
        """Check a value against a type, and return the steps that build it, or raise `ProgramError`."""
        steps: BuildSteps = []
        seen: set[int] = set()
        pending = [(value, type_, 0)]
        while pending:
            value, type_, depth = pending.pop()
            if _AS_THEY_ARE.get(type(value)) is type_:
                steps.append((value, READY))
                continue
            seen.add(id(value))
            if depth > len(seen):
                raise ProgramError(f"{self.what} contains itself")
            try:
                make, items, types = (
                    self._cell(value, type_) if isinstance(value, dict) else self._other(value, type_)
                )
            except Mismatch:
                wanted = self.unifier.text(type_)
                raise ProgramError(f"{self.what} has {_describe(value)} where {wanted} belongs") from None
            steps.append((make, len(items)))
            for position in range(len(items) - 1, -1, -1):
                pending.append((items[position], types[position], depth + 1))
        return steps

    def _cell(self, value: dict[Any, Any], type_: Type) -> _Step:
        if len(value) != 1:
            raise Mismatch
        ((name, fields),) = value.items()
        if (id(type_), name) not in self._cells:
            self._cells[id(type_), name] = (*self._constructor(name, type_), type_)
        make, types, _ = self._cells[id(type_), name]
        if not isinstance(fields, (list, tuple)) or len(fields) != len(types):
            raise ProgramError(f"{self.what} must give {name} a list of {len(types)} field(s)")
        return make, fields, types

    def _constructor(self, name: Any, type_: Type) -> tuple[Callable[..., Any], list[Type]]:
        """Equal types become one object, so that `_cells` can go by identity, which is quick."""
        if name not in self.boundary.owners:
            raise Mismatch
        declared, head = self.boundary.owners[name], self.unifier.head(type_)
        if not isinstance(head, NamedType) or head.name != declared.name:
            head = NamedType(declared.name, tuple(self.unifier.fresh() for _ in declared.params))
            self.unifier.unify(type_, head)
        types = [self._types.setdefault(item, item) for item in declared.fields(name, head.args)]
        return partial(heap.construct, constructor(declared, name)), types

    def _other(self, value: Any, type_: Type) -> _Step:
        head = self.unifier.head(type_)
        if isinstance(value, tuple | list) or value is None:
            items = value or ()
            if not isinstance(head, TupleType) or len(head.items) != len(items):
                head = TupleType(tuple(self.unifier.fresh() for _ in items))
                self.unifier.unify(type_, head)
            return tuple, items, head.items
        if isinstance(value, Value):
            self._check_value(value, head)
            return lambda _: heap.dup(value._held), (), ()
        if callable(value) and isinstance(head, FunctionType):
            return lambda _: self._closure(value, head), (), ()
        plain = self._plain(value, type_)
        return lambda _: plain, (), ()

    def _plain(self, value: Any, type_: Type) -> Any:
        if isinstance(value, Tensor):
            self.unifier.unify(type_, ANY_TENSOR)
            self._check_tensor(value, type_)
            return value
        if not isinstance(value, numbers.Real):
            raise Mismatch
        whole = isinstance(value, numbers.Integral) and self.unifier.head(type_) != FLOAT
        found, convert = (BOOL, bool) if isinstance(value, bool) else (INT, int) if whole else (FLOAT, float)
        self.unifier.unify(type_, found)
        return convert(value)  # type: ignore[call-overload]

    def _check_tensor(self, tensor: Tensor, type_: Type) -> None:
        if self.refuse_gradients and tensor.requires_grad:
            raise UsageError(
                "an input requires a gradient, but programs run without autograd; "
                "call under torch.no_grad(), or use lastuse.train_step to train a model"
            )
        if isinstance(type_, TensorType):
            sizes = [size_text(size) if is_symbolic(size) else size for size in type_.shape]
            check_annotation(tensor, type_.dtype, sizes, {})

    def _check_value(self, value: Value, head: Type) -> None:
        held, theirs, ours = value._held, value._boundary, self.boundary
        known = value._type
        if isinstance(known, TypeVariable) and type(held) is Cell:
            known = NamedType(held.constructor.type.name, (UNKNOWN,) * len(held.constructor.type.params))
        self.unifier.unify(head, self.opened(known))
        if theirs is not ours:
            for name in theirs.reach.declarations(known) & ours.types.keys():
                if theirs.types[name] != ours.types[name]:
                    raise ProgramError(f"{self.what} comes from a program that declares {name} differently")

    def _closure(self, function: Callable[..., Any], type_: FunctionType) -> Closure:
        *params, result = map(self.unifier.resolve, parts(type_))
        run = self.boundary.extern("a Python function", function, FunctionType(tuple(params), result))

        def entry(args: list[Any], cursor: object, depth: int) -> Any:
            try:
                return run(args[1:])
            finally:
                heap.drop_all(args)
                args.clear()

        code = Code()
        code.entry = entry
        return heap.close(code, ())


def _describe(value: Any) -> str:
    if isinstance(value, dict):
        return f"a dict with the keys {list(value)[:3]}"
    if isinstance(value, tuple | list):
        return f"{len(value)} item(s)"
    return repr(value) if isinstance(value, Value | None) else f"a value of type {type(value).__name__}"
