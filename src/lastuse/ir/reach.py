"""Reachability by type: which other values a value can keep alive."""

from __future__ import annotations

from collections.abc import Mapping

from lastuse.ir.types import (
    ANY_TENSOR,
    OPTION,
    DataType,
    FunctionType,
    NamedType,
    Type,
    TypeVariable,
    is_tensor,
    parts,
    substitute,
    with_parts,
)

_ANYTHING = TypeVariable("_")
_MAX_DEPTH = 8
_MAX_TYPES = 1000


class Reach:
    """An analysis of what values of each type can keep alive.

    Closures and type variables can hold anything. A weak reference holds nothing.
    """

    def __init__(self, types: Mapping[str, DataType]) -> None:
        self._types = {OPTION.name: OPTION, **types}
        self._known: dict[Type, set[Type]] = {}

    def holds_refs(self, type_: Type) -> bool:
        """Return whether a value of this type may keep a mutable ref alive."""
        return any(_is_open(item) or _is_ref(item) for item in self._reached(type_))

    def holds_tensors(self, type_: Type) -> bool:
        """Return whether a value of this type may keep a tensor alive."""
        return any(_is_open(item) or is_tensor(item) for item in self._reached(type_))

    def can_cycle(self, ref: Type) -> bool:
        """Return whether what is stored in a ref of this type can lead back to that ref."""
        if not _is_ref(ref):
            return True
        ref, reached = _plain(ref), self._reached(parts(ref)[0])
        return any(_is_open(item) or item == ref or (_is_ref(item) and _is_generic(ref)) for item in reached)

    def declarations(self, type_: Type) -> set[str]:
        """Return the names of the declared types that `type_` is written with, and theirs in turn."""
        names: set[str] = set()
        pending = [type_]
        while pending:
            item = pending.pop()
            pending += parts(item)
            if isinstance(item, NamedType) and item.name in self._types and item.name not in names:
                names.add(item.name)
                pending += [part for _, fields in self._types[item.name].constructors for part in fields]
        return names

    def _reached(self, start: Type) -> set[Type]:
        if start not in self._known:
            seen: set[Type] = set()
            pending = [_plain(start)]
            while pending and len(seen) < _MAX_TYPES:
                type_ = pending.pop()
                if type_ not in seen:
                    seen.add(type_)
                    pending += map(_plain, self._inside(type_))
            self._known[start] = seen | {_ANYTHING} if pending else seen
        return self._known[start]

    def _inside(self, type_: Type) -> list[Type]:
        if isinstance(type_, FunctionType) or (isinstance(type_, NamedType) and type_.name == "Weak"):
            return []
        if not isinstance(type_, NamedType) or type_.name not in self._types:
            return list(parts(type_))
        declared = self._types[type_.name]
        mapping = dict(zip(declared.params, type_.args, strict=True))
        return [substitute(item, mapping) for _, fields in declared.constructors for item in fields]


def _plain(type_: Type) -> Type:
    """Erase shapes. A very deep type stands for anything, since some declarations unfold without end."""
    layer = [type_]
    for _ in range(_MAX_DEPTH):
        layer = [part for item in layer for part in parts(item)]
        if len(layer) > _MAX_TYPES:
            break
    return _ANYTHING if layer else _without_shapes(type_)


def _without_shapes(type_: Type) -> Type:
    return ANY_TENSOR if is_tensor(type_) else with_parts(type_, list(map(_without_shapes, parts(type_))))


def _is_generic(type_: Type) -> bool:
    return isinstance(type_, TypeVariable) or any(map(_is_generic, parts(type_)))


def _is_open(type_: Type) -> bool:
    return isinstance(type_, FunctionType | TypeVariable)


def _is_ref(type_: Type) -> bool:
    return isinstance(type_, NamedType) and type_.name == "Ref"
