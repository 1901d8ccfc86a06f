"""Python values into a program and out of it.

Numbers, tensors and tuples cross as they are. A cell, a closure or a ref comes out as a `Value`, and goes
back in as that `Value`. Data may also go in as `{"Cons": [1, {"Nil": []}]}`, and a closure as any callable.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from lastuse.errors import ProgramError, UsageError
from lastuse.ir.reach import Reach
from lastuse.ir.sizes import is_symbolic, size_text
from lastuse.ir.types import (
    ANY_TENSOR,
    BOOL,
    FLOAT,
    INT,
    NUMBER,
    OPTION,
    DataType,
    FunctionType,
    NamedType,
    TensorType,
    TupleType,
    Type,
    TypeVariable,
    is_tensor,
    parts,
    with_parts,
)
from lastuse.ir.unify import COMPARABLE, Mismatch, Unifier
from lastuse.runtime import heap
from lastuse.runtime.calls import enter
from lastuse.runtime.objects import COUNTED, Cell, Closure, Code, Ref, Weak, constructor
from lastuse.runtime.tensors import check_annotation
from lastuse.runtime.turns import TURN

# A value from the top down: for each part, how to make it from its own parts, and how many those are.
_Recipe: TypeAlias = list[tuple[Callable[[tuple[Any, ...]], Any], int]]

_UNKNOWN = TypeVariable("_")


class Value:
    """A cell, a closure, a ref or a weak reference that Python holds. Dropping it frees what only it kept."""

    def __init__(self, held: Any, type_: Type, boundary: Boundary) -> None:
        self._held, self._type, self._boundary = held, type_, boundary
        self._release = partial(TURN.release, may_cycle=boundary.reach.holds_refs(type_))

    def __del__(self) -> None:
        self._release(self._held)

    def __copy__(self) -> Value:
        return self

    def __reduce__(self) -> Any:
        raise UsageError("a program's value cannot be pickled or deep-copied; use its to_python()")

    def __repr__(self) -> str:
        held = self._held
        if type(held) is Cell:
            return f"<{held.constructor.name}{'(...)' if held.fields else ''}>"
        return f"<{type(held).__name__.lower()}>"

    @property
    def constructor(self) -> str:
        return str(self._as(Cell, "data").constructor.name)

    @property
    def fields(self) -> tuple[Any, ...]:
        cell = self._as(Cell, "data")
        with TURN:
            return tuple(map(self._boundary.export, heap.dup(cell.fields), _field_types(cell, self._type)))

    def read(self) -> Any:
        """What a ref holds now."""
        ref = self._as(Ref, "a ref")
        with TURN:
            return self._boundary.export(heap.dup(ref.fields[0]), (*parts(self._type), _UNKNOWN)[0])

    def __call__(self, *args: Any) -> Any:
        code = self._as(Closure, "a closure").code
        if not isinstance(self._type, FunctionType):
            raise UsageError("this closure's type is not known; annotate the function that returned it")
        return self._boundary.call(code, self._type, args, self._held)

    def to_python(self) -> Any:
        """Data as nested `{constructor: [fields]}`. Closures and refs inside it stay values."""
        recipe: _Recipe = []
        pending = [(self._held, self._type)]
        with TURN:
            while pending:
                held, type_ = pending.pop()
                inside: list[tuple[Any, Type]] = []
                if type(held) is Cell:
                    inside = list(zip(held.fields, _field_types(held, type_), strict=True))
                    recipe.append((partial(_as_dict, held.constructor.name), len(inside)))
                elif type(held) is tuple:
                    inside = list(zip(held, _item_types(held, type_), strict=True))
                    recipe.append((tuple, len(inside)))
                else:
                    recipe.append((partial(_given, self._boundary.export(heap.dup(held), type_)), 0))
                pending += reversed(inside)
        return _follow(recipe)

    def _as(self, kind: type, what: str) -> Any:
        if type(self._held) is not kind:
            raise UsageError(f"{self!r} is not {what}")
        return self._held


class Boundary:
    """Converts values for the programs that have these types."""

    def __init__(self, types: Mapping[str, DataType]) -> None:
        self.types = {OPTION.name: OPTION, **types}
        self.reach = Reach(types)
        self.owners = {name: type_ for type_ in self.types.values() for name, _ in type_.constructors}

    def export(self, value: Any, type_: Type) -> Any:
        """Takes over the reference."""
        if type(value) is tuple:
            return tuple(map(self.export, value, _item_types(value, type_)))
        return Value(value, type_, self) if type(value) in COUNTED or type(value) is Weak else value

    def value(self, data: Any) -> Any:
        reader = _Reader(self, "the data")
        type_ = reader.unifier.fresh()
        recipe = reader.read(data, type_)
        with TURN:
            return self.export(_follow(recipe), reader.unifier.resolve(type_))

    def call(
        self, code: Code, type_: FunctionType, args: Sequence[Any], closure: Closure | None = None
    ) -> Any:
        if len(args) != len(type_.params):
            raise ProgramError(f"expected {len(type_.params)} argument(s), but got {len(args)}")
        reader = _Reader(self, "an argument", refuse_gradients=torch.is_grad_enabled())
        *params, result = parts(reader.opened(type_))
        recipes = [reader.read(arg, param) for arg, param in zip(args, params, strict=True)]
        with TURN:
            owned = [*([] if closure is None else [heap.dup(closure)]), *map(_follow, recipes)]
            may_cycle = any(map(self.reach.holds_refs, params)) or closure is not None
            return self.export(enter(code, owned, [0], may_cycle), reader.unifier.resolve(result))

    def extern(self, name: str, function: Callable[..., Any], type_: FunctionType) -> Callable[..., Any]:
        """`function` as the program sees it: it borrows a list of arguments, and gives an owned value."""
        converts = not all(map(_crosses_as_it_is, type_.params))

        def run(args: list[Any]) -> Any:
            given = list(map(self.export, heap.dup(tuple(args)), type_.params)) if converts else args
            result = TURN.call_outside(function, given)
            if type(result) is Tensor and type_.result == ANY_TENSOR:
                return result
            reader = _Reader(self, f"the result of {name}")
            return _follow(reader.read(result, reader.opened(type_.result)))

        return run


class _Reader:
    """Checks Python values against types. It changes no count, so a bad value leaves nothing behind."""

    def __init__(self, boundary: Boundary, what: str, refuse_gradients: bool = False) -> None:
        self.boundary, self.what, self.refuse_gradients = boundary, what, refuse_gradients
        self.unifier = Unifier()

    def opened(self, type_: Type, unknowns: dict[str, Type] | None = None) -> Type:
        """`type_` with an unknown for each of its variables."""
        unknowns = {} if unknowns is None else unknowns
        if type_ in (NUMBER, _UNKNOWN):
            return self.unifier.fresh(COMPARABLE if type_ == NUMBER else None)
        if isinstance(type_, TypeVariable):
            return unknowns.setdefault(type_.name, self.unifier.fresh())
        return with_parts(type_, [self.opened(part, unknowns) for part in parts(type_)])

    def read(self, value: Any, type_: Type) -> _Recipe:
        recipe: _Recipe = []
        seen: set[int] = set()
        pending = [(value, type_, 0)]
        while pending:
            value, type_, depth = pending.pop()
            seen.add(id(value))
            if depth > len(seen):
                raise ProgramError(f"{self.what} contains itself")
            try:
                make, inside = self._step(value, type_)
            except Mismatch:
                wanted = self.unifier.text(type_)
                raise ProgramError(f"{self.what} has {_describe(value)} where {wanted} belongs") from None
            recipe.append((make, len(inside)))
            pending += [(item, wanted, depth + 1) for item, wanted in reversed(inside)]
        return recipe

    def _step(self, value: Any, type_: Type) -> tuple[Callable[..., Any], list[tuple[Any, Type]]]:
        head = self.unifier.head(type_)
        if isinstance(value, Mapping):
            return self._cell(value, head)
        if isinstance(value, tuple | list) or value is None:
            items = value or ()
            if not isinstance(head, TupleType) or len(head.items) != len(items):
                head = TupleType(tuple(self.unifier.fresh() for _ in items))
                self.unifier.unify(type_, head)
            return tuple, list(zip(items, head.items, strict=True))
        if isinstance(value, Value):
            self._check_value(value, head)
            return lambda _: heap.dup(value._held), []
        if callable(value) and isinstance(head, FunctionType):
            return lambda _: self._closure(value, head), []
        return partial(_given, self._plain(value, type_)), []

    def _cell(
        self, value: Mapping[Any, Any], head: Type
    ) -> tuple[Callable[..., Any], list[tuple[Any, Type]]]:
        name, fields = next(iter(value.items()), (None, None))
        if len(value) != 1 or name not in self.boundary.owners or not isinstance(fields, list | tuple):
            raise Mismatch
        declared = self.boundary.owners[name]
        if not isinstance(head, NamedType) or head.name != declared.name:
            unknown, head = (
                head,
                NamedType(declared.name, tuple(self.unifier.fresh() for _ in declared.params)),
            )
            self.unifier.unify(unknown, head)
        types = declared.fields(name, head.args)
        if len(fields) != len(types):
            raise ProgramError(f"{self.what} gives {name} {len(fields)} field(s), not {len(types)}")
        return partial(heap.construct, constructor(declared, name)), list(zip(fields, types, strict=True))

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
            known = NamedType(held.constructor.type.name, (_UNKNOWN,) * len(held.constructor.type.params))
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
                heap.drop(tuple(args))
                args.clear()

        code = Code()
        code.entry = entry
        return heap.close(code, ())


def _crosses_as_it_is(type_: Type) -> bool:
    if isinstance(type_, TupleType):
        return all(map(_crosses_as_it_is, type_.items))
    return is_tensor(type_) or type_ in COMPARABLE


def _follow(recipe: _Recipe) -> Any:
    made: list[Any] = []
    for make, count in reversed(recipe):
        made.append(make(tuple([made.pop() for _ in range(count)])))
    return made.pop()


def _given(value: Any, _: object) -> Any:
    return value


def _as_dict(name: str, fields: tuple[Any, ...]) -> dict[str, list[Any]]:
    return {name: list(fields)}


def _item_types(items: tuple[Any, ...], type_: Type) -> Sequence[Type]:
    return type_.items if isinstance(type_, TupleType) else [_UNKNOWN] * len(items)


def _field_types(cell: Cell, type_: Type) -> Sequence[Type]:
    declared = cell.constructor.type
    return declared.fields(cell.constructor.name, parts(type_) or [_UNKNOWN] * len(declared.params))


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a dict with the keys {list(value)[:3]}"
    if isinstance(value, tuple | list):
        return f"{len(value)} item(s)"
    return repr(value) if isinstance(value, Value | None) else f"a value of type {type(value).__name__}"
