"""The description of a graph of Python objects, apart from its tensors. It is hashable, so it keys caches.

The records are tuples, which compare quickly. No two kinds can be equal, since their fields differ in type.
"""

from __future__ import annotations

import types
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias


class Leaf(NamedTuple):
    """A tensor, or an integer that may vary, by its position among the leaves."""

    position: int


class BackReference(NamedTuple):
    """A mutable object that was met before, by its position. An outer one is among the call's arguments."""

    position: int
    is_outer: bool = False


class Immutable(NamedTuple):
    """An immutable value. Its class tells `1` from `True`."""

    cls: type
    value: Any


class Number(NamedTuple):
    """A float or a complex number as text, which tells 0.0 from -0.0 and lets a NaN equal itself."""

    cls: type
    text: str


class Tuple(NamedTuple):
    """A tuple, or an instance of a subclass."""

    cls: type
    items: tuple[Spec, ...]


class Slice(NamedTuple):
    """A `slice`."""

    start: Spec
    stop: Spec
    step: Spec


class Array(NamedTuple):
    """A NumPy array, with its contents."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes


class Instance(NamedTuple):
    """A mutable object: its items, if it is a dict, a list or a set, and its attributes."""

    cls: type
    items: Pairs
    attributes: Pairs


class Same:
    """An object that stands for itself, such as a function or a module."""

    def __init__(self, item: Any) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(getattr(self.item, "__func__", self.item))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Same):
            return False
        return self.item is other.item or (
            isinstance(self.item, types.MethodType) and self.item == other.item
        )


Spec: TypeAlias = Leaf | BackReference | Immutable | Number | Tuple | Slice | Array | Instance | Same
Pairs: TypeAlias = tuple[tuple[Any, Spec], ...]
NOTHING = Immutable(type(None), None)


def parts_in(spec: Spec) -> Iterator[Spec]:
    """The description and all those inside it."""
    yield spec
    if isinstance(spec, Instance):
        for _, part in (*spec.items, *spec.attributes):
            yield from parts_in(part)
    elif isinstance(spec, Tuple | Slice):
        for part in spec.items if isinstance(spec, Tuple) else spec:
            yield from parts_in(part)


def leaf_paths(spec: Spec, path: str = "") -> Iterator[tuple[int, str]]:
    """A name for each leaf: the keys that lead to it."""
    if isinstance(spec, Leaf):
        yield spec.position, path
    elif isinstance(spec, Tuple | Instance):
        parts = enumerate(spec.items) if isinstance(spec, Tuple) else (*spec.items, *spec.attributes)
        for key, item in parts:
            yield from leaf_paths(item, f"{path}.{key}" if path else str(key))
