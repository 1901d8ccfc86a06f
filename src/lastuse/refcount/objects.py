"""The values that every engine shares.

Cells, closures and refs carry a count, which the program's own `dup` and `drop` keep. Numbers and
tensors are Python's and torch's own. A tuple has no count: sharing one shares each of its items.
"""

from __future__ import annotations

from collections.abc import Callable, MutableSequence
from functools import cache
from typing import Any, TypeAlias

from lastuse.ir.nodes import Source
from lastuse.ir.types import DataType

# Takes the arguments, the cursor and the depth of the call, and gives a value or a `TailCall`.
# It empties the list of arguments, so that the caller keeps nothing alive.
Entry: TypeAlias = Callable[[list[Any], MutableSequence[int], int], Any]


class Counted:
    """An object with a reference count.

    A count of 0 means freed: the fields are gone, and only a `Weak` can still lead here.
    """

    __slots__ = ("count", "fields")
    count: int
    fields: tuple[Any, ...]


class Cell(Counted):
    """A value of a data type: a constructor and its fields."""

    __slots__ = ("constructor",)
    constructor: Constructor


class Closure(Counted):
    """A function with the values that it captured.

    `fields` is the environment. The members of a recursive group share one, and are not in it.
    """

    __slots__ = ("code",)
    code: Code


class Ref(Counted):
    """A mutable cell, with the source line that made it."""

    __slots__ = ("source",)
    source: Source


class Weak:
    """A reference to a `Ref` that does not keep it alive."""

    __slots__ = ("target",)

    def __init__(self, target: Ref) -> None:
        self.target = target


COUNTED = frozenset((Cell, Closure, Ref))


class Constructor:
    """A constructor of a data type.

    One without fields has a single cell, `only`, which is never unique and never freed.
    """

    def __init__(self, type_: DataType, name: str) -> None:
        self.type, self.name = type_, name
        self.only = Cell()
        self.only.count, self.only.fields, self.only.constructor = 2, (), self


@cache
def constructor(type_: DataType, name: str) -> Constructor:
    """Find or make a constructor.

    Programs that declare the same type get the same constructors, so they can exchange values.
    """
    return Constructor(type_, name)


class Code:
    """A function, as one engine runs it. Any engine can call its `entry`."""

    __slots__ = ("bytecode", "entry")
    entry: Entry

    def __init__(self) -> None:
        self.bytecode: Any = None


class TailCall:
    """What a function returns to have a call made in its place."""

    __slots__ = ("args", "code")

    def __init__(self, code: Code, args: list[Any]) -> None:
        self.code, self.args = code, args


def call(code: Code, args: list[Any], cursor: MutableSequence[int], depth: int) -> Any:
    """Call `code`, and then each tail call that it returns."""
    result = code.entry(args, cursor, depth)
    while type(result) is TailCall:
        result = result.code.entry(result.args, cursor, depth)
    return result
