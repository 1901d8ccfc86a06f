"""A program's cells, closures and refs as Python holds them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from lastuse.errors import UsageError
from lastuse.ir.types import (
    FunctionType,
    TupleType,
    Type,
    TypeVariable,
    parts,
)
from lastuse.refcount import heap
from lastuse.refcount.objects import Cell, Closure, Ref
from lastuse.refcount.turns import TURN

if TYPE_CHECKING:
    from lastuse.refcount.boundary import Boundary

# A value from the top down: for each part, how to make it from its own parts, and how many those are.
# A part that needs no making stands there itself, with the count `READY`.
BuildSteps: TypeAlias = list[tuple[Any, int]]
READY = -1

UNKNOWN = TypeVariable("_")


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
        """The name of a data value's constructor."""
        return str(self._as(Cell, "data").constructor.name)

    @property
    def fields(self) -> tuple[Any, ...]:
        """The fields of a data value."""
        cell = self._as(Cell, "data")
        with TURN:
            return tuple(map(self._boundary.export, heap.dup(cell.fields), _field_types(cell, self._type)))

    def read(self) -> Any:
        """Return what a ref holds now."""
        ref = self._as(Ref, "a ref")
        with TURN:
            return self._boundary.export(heap.dup(ref.fields[0]), (*parts(self._type), UNKNOWN)[0])

    def __call__(self, *args: Any) -> Any:
        code = self._as(Closure, "a closure").code
        if not isinstance(self._type, FunctionType):
            raise UsageError("this closure's type is not known; annotate the function that returned it")
        return self._boundary.call(code, self._type, args, self._held)

    def to_python(self) -> Any:
        """Convert data to nested `{constructor: [fields]}`. Closures and refs inside it stay values."""
        steps: BuildSteps = []
        pending = [(self._held, self._type)]
        with TURN:
            while pending:
                held, type_ = pending.pop()
                inside: list[tuple[Any, Type]] = []
                if type(held) is Cell:
                    inside = list(zip(held.fields, _field_types(held, type_), strict=True))
                    steps.append((partial(_as_dict, held.constructor.name), len(inside)))
                elif type(held) is tuple:
                    inside = list(zip(held, item_types(held, type_), strict=True))
                    steps.append((tuple, len(inside)))
                else:
                    steps.append((self._boundary.export(heap.dup(held), type_), READY))
                pending += reversed(inside)
        return build(steps)

    def _as(self, kind: type, what: str) -> Any:
        if type(self._held) is not kind:
            raise UsageError(f"{self!r} is not {what}")
        return self._held


def build(steps: BuildSteps) -> Any:
    """Build Python data by a list of steps, without recursion."""
    made: list[Any] = []
    for make, count in reversed(steps):
        if count != READY:
            items = tuple(made[: -count - 1 : -1])
            del made[len(made) - count :]
            make = make(items)
        made.append(make)
    return made.pop()


def _as_dict(name: str, fields: tuple[Any, ...]) -> dict[str, list[Any]]:
    return {name: list(fields)}


def item_types(items: tuple[Any, ...], type_: Type) -> Sequence[Type]:
    """Return the type of each item of a tuple, as far as that is known."""
    return type_.items if isinstance(type_, TupleType) else [UNKNOWN] * len(items)


def _field_types(cell: Cell, type_: Type) -> Sequence[Type]:
    declared = cell.constructor.type
    return declared.fields(cell.constructor.name, parts(type_) or [UNKNOWN] * len(declared.params))
