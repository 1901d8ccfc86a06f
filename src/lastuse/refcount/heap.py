"""The operations that make, share and free counted objects."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lastuse.errors import ProgramError
from lastuse.ir.nodes import Source
from lastuse.ir.types import OPTION
from lastuse.refcount.objects import (
    COUNTED,
    Cell,
    Closure,
    Code,
    Constructor,
    Counted,
    Ref,
    Weak,
    constructor,
)


@dataclass(slots=True)
class Tally:
    """The counts of objects since the process began."""

    cells: int = 0
    closures: int = 0
    refs: int = 0
    reused: int = 0
    freed: int = 0
    collected: int = 0

    @property
    def allocated(self) -> int:
        """The number of objects made, not counting reused cells."""
        return self.cells + self.closures + self.refs

    @property
    def alive(self) -> int:
        """The number of objects not yet freed."""
        return self.allocated - self.freed


TALLY = Tally()

# The live refs that were given a value whose type can lead back to them. Every cycle has one.
SUSPECTS: dict[Ref, None] = {}

_NONE, _SOME = constructor(OPTION, "None"), constructor(OPTION, "Some")


def dup(value: Any) -> Any:
    """Take one more reference to a value, and return it."""
    if type(value) in COUNTED:
        value.count += 1
    elif type(value) is tuple:
        for item in value:
            dup(item)
    return value


def drop(value: Any) -> None:
    """Give up one reference to a value."""
    drop_all((value,))


def drop_all(values: Sequence[Any]) -> None:
    """Give up one reference to each. A chain of any length is freed in a loop."""
    pending = [values]
    while pending:
        for value in pending.pop():
            kind = type(value)
            if kind in COUNTED:
                value.count -= 1
                if value.count <= 0:
                    pending.append(_free(value))
            elif kind is tuple:
                pending.append(value)


def _free(dead: Counted) -> tuple[Any, ...]:
    """Mark an object as freed, and return its fields, which are still to be dropped."""
    if dead.count < 0:
        raise ProgramError(f"a {type(dead).__name__.lower()} was dropped more often than it was shared")
    fields, dead.fields = dead.fields, ()
    TALLY.freed += 1
    if type(dead) is Ref:
        SUSPECTS.pop(dead, None)
    return fields


def construct(kind: Constructor, fields: tuple[Any, ...], token: Cell | None = None) -> Cell:
    """Make a cell of a data type, in the memory of `token` if there is one."""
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
    drop_all(fields)
    return cell


def close(code: Code, environment: tuple[Any, ...]) -> Closure:
    """Make a closure of `code` over its environment."""
    closure = Closure()
    closure.count, closure.fields, closure.code = 1, environment, code
    TALLY.closures += 1
    return closure


def member(code: Code, sibling: Closure) -> Closure:
    """Return one closure of a recursive group, rebuilt from any other."""
    return dup(sibling) if sibling.code is code else close(code, dup(sibling.fields))


def new_ref(value: Any, source: Source) -> Ref:
    """Make a mutable cell that holds `value`."""
    ref = Ref()
    ref.count, ref.fields, ref.source = 1, (value,), source
    TALLY.refs += 1
    return ref


def write(ref: Ref, value: Any) -> tuple[()]:
    """Put a value into a ref, and drop the one that it held."""
    old, ref.fields = ref.fields, (value,)
    drop_all(old)
    return ()


def upgrade(weak: Weak) -> Cell:
    """Turn a weak reference into `Some(ref)`, or `None` if the ref is dead."""
    return construct(_SOME, (dup(weak.target),)) if weak.target.count else construct(_NONE, ())
