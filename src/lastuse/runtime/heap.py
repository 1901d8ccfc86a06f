"""Making, sharing and freeing counted objects."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from lastuse.errors import ProgramError
from lastuse.ir.nodes import Source
from lastuse.ir.types import OPTION
from lastuse.runtime.objects import COUNTED, Cell, Closure, Code, Constructor, Ref, Weak, constructor


@dataclass(slots=True)
class Tally:
    """Totals since the process began."""

    cells: int = 0
    closures: int = 0
    refs: int = 0
    reused: int = 0
    freed: int = 0
    collected: int = 0

    @property
    def allocated(self) -> int:
        return self.cells + self.closures + self.refs

    @property
    def alive(self) -> int:
        return self.allocated - self.freed


TALLY = Tally()

# The live refs that were given a value whose type can lead back to them. Every cycle has one.
SUSPECTS: dict[Ref, None] = {}

_NONE, _SOME = constructor(OPTION, "None"), constructor(OPTION, "Some")


def dup(value: Any) -> Any:
    if type(value) in COUNTED:
        value.count += 1
    elif type(value) is tuple:
        for item in value:
            dup(item)
    return value


def drop(value: Any) -> None:
    """Give up one reference. A chain of any length is freed in a loop."""
    pending = [value]
    while pending:
        value = pending.pop()
        kind = type(value)
        if kind is tuple:
            pending += value
        elif kind in COUNTED:
            value.count -= 1
            if value.count == 0:
                pending += value.fields
                value.fields = ()
                TALLY.freed += 1
                if kind is Ref:
                    SUSPECTS.pop(value, None)
            elif value.count < 0:
                raise ProgramError(f"a {kind.__name__.lower()} was dropped more often than it was shared")


def abandon(values: Iterable[Any]) -> None:
    """Drop what a failed call still owned. An interrupt may have come just after one was freed."""
    drop(tuple(value for value in values if type(value) not in COUNTED or value.count > 0))


def construct(kind: Constructor, fields: tuple[Any, ...], token: Cell | None = None) -> Cell:
    if not fields:
        kind.only.count += 1
        return kind.only
    if token is None:
        token = Cell()
        token.count = 1
        TALLY.cells += 1
    else:
        TALLY.reused += 1
    token.constructor = kind
    token.fields = fields
    return token


def recycle(cell: Cell) -> Cell | None:
    """Drop `cell`. If nothing else has it, it is emptied and returned to be built anew."""
    if cell.count > 1:
        cell.count -= 1
        return None
    fields, cell.fields = cell.fields, ()
    drop(fields)
    return cell


def close(code: Code, environment: tuple[Any, ...]) -> Closure:
    closure = Closure()
    closure.count, closure.fields, closure.code = 1, environment, code
    TALLY.closures += 1
    return closure


def member(code: Code, sibling: Closure) -> Closure:
    """One closure of a recursive group, rebuilt from any other."""
    return dup(sibling) if sibling.code is code else close(code, dup(sibling.fields))


def new_ref(value: Any, source: Source) -> Ref:
    ref = Ref()
    ref.count, ref.fields, ref.source = 1, (value,), source
    TALLY.refs += 1
    return ref


def write(ref: Ref, value: Any) -> tuple[()]:
    old, ref.fields = ref.fields, (value,)
    drop(old)
    return ()


def upgrade(weak: Weak) -> Cell:
    return construct(_SOME, (dup(weak.target),)) if weak.target.count else construct(_NONE, ())
