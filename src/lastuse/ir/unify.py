"""Unification with levels, as in Hindley-Milner inference."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from lastuse.ir.printer import type_text
from lastuse.ir.types import (
    ANY_TENSOR,
    BOOL,
    FLOAT,
    INT,
    NUMBER,
    NamedType,
    TensorType,
    Type,
    TypeVariable,
    parts,
    substitute,
    with_parts,
)

NUMERIC = frozenset((INT, FLOAT))
COMPARABLE = frozenset((INT, FLOAT, BOOL))
MAX_TYPE_PARTS = 2000
_MAX_TYPE_DEPTH = 200


class Mismatch(Exception):
    """The error that two types cannot be made the same. A message, if there is one, says more than that."""


@dataclass(frozen=True)
class Scheme:
    """A polymorphic type: `type`, for all values of the `quantified` variables."""

    type: Type
    quantified: tuple[str, ...] = ()


class Unifier:
    """A substitution for unknown types, which unification extends.

    Unknowns are the type variables made by `fresh`. Any other variable equals only itself.

    Every tensor type unifies with every other: shapes are checked when the program runs.
    """

    def __init__(self) -> None:
        self.level = 0
        self._links: dict[str, Type] = {}
        self._levels: dict[str, int] = {}
        self._limits: dict[str, frozenset[Type]] = {}

    def fresh(self, limit: frozenset[Type] | None = None) -> TypeVariable:
        """Create an unknown. If `limit` is given, it may only become one of those types."""
        name = f"_{len(self._levels)}"
        self._levels[name] = self.level
        if limit is not None:
            self._limits[name] = limit
        return TypeVariable(name)

    def head(self, type_: Type) -> Type:
        """Return `type_`, or its solution if it is a solved unknown."""
        solved = []
        while isinstance(type_, TypeVariable) and type_.name in self._links:
            solved.append(type_.name)
            type_ = self._links[type_.name]
        for name in solved[:-1]:
            self._links[name] = type_
        return ANY_TENSOR if isinstance(type_, TensorType) else type_

    def is_unknown(self, type_: Type) -> bool:
        """Return whether a type is an unsolved unknown."""
        head = self.head(type_)
        return isinstance(head, TypeVariable) and head.name in self._levels

    def limit(self, type_: Type) -> frozenset[Type] | None:
        """Return the only types that an unknown may become, or None if it may become any."""
        head = self.head(type_)
        return self._limits.get(head.name) if isinstance(head, TypeVariable) else None

    def unify(self, first: Type, second: Type) -> None:
        """Make two types equal by solving unknowns, or raise `Mismatch`."""
        first, second = self.head(first), self.head(second)
        if first is second or (isinstance(first, TypeVariable) and first == second):
            return
        for unknown, other in ((first, second), (second, first)):
            if isinstance(unknown, TypeVariable) and unknown.name in self._levels:
                self._solve(unknown.name, other)
                return
        if _outline(first) != _outline(second):
            raise Mismatch
        for pair in zip(parts(first), parts(second), strict=True):
            self.unify(*pair)

    def _solve(self, name: str, type_: Type) -> None:
        inside = self.variables(type_)
        if name in inside:
            raise Mismatch("this would need a type that contains itself")
        limit = self._limits.get(name)
        if limit is not None and isinstance(type_, TypeVariable) and type_.name in self._levels:
            self._limits[type_.name] = limit & self._limits.get(type_.name, limit)
        elif limit is not None and type_ not in limit:
            raise Mismatch
        self._lower(inside, self._levels[name])
        self._links[name] = type_

    def _lower(self, names: Iterable[str], level: int) -> None:
        for name in names:
            if name in self._levels:
                self._levels[name] = min(self._levels[name], level)

    def pin(self, type_: Type) -> None:
        """Keep the unknowns of `type_` from being generalised, so that later uses can settle them."""
        self._lower(self.variables(type_), 0)

    def variables(self, type_: Type) -> list[str]:
        """List the unsolved variables in a type. One that is too large raises `Mismatch`."""
        found = []
        pending = [(type_, 0)]
        for _ in range(MAX_TYPE_PARTS):
            item, depth = pending.pop()
            item = self.head(item)
            if depth > _MAX_TYPE_DEPTH:
                break
            if isinstance(item, TypeVariable):
                found.append(item.name)
            pending += [(part, depth + 1) for part in reversed(parts(item))]
            if not pending:
                return list(dict.fromkeys(found))
        raise Mismatch(f"a type may have at most {MAX_TYPE_PARTS} parts and {_MAX_TYPE_DEPTH} levels")

    def generalise(self, type_: Type, declared: Iterable[str] = ()) -> Scheme:
        """Quantify over `declared` and over the unknowns that only deeper levels have seen."""
        local = [name for name in self.variables(type_) if self._levels.get(name, 0) > self.level]
        return Scheme(self.resolve(type_), (*declared, *local))

    def instantiate(self, scheme: Scheme) -> Type:
        """Return a scheme's type with a fresh unknown for each quantified variable."""
        if not scheme.quantified:
            return scheme.type
        fresh = {name: self.fresh(self._limits.get(name)) for name in scheme.quantified}
        return substitute(self.resolve(scheme.type), fresh)

    def resolve(self, type_: Type) -> Type:
        """Return `type_` with every solved unknown replaced by its solution."""
        self.variables(type_)
        return self._resolve(type_)

    def _resolve(self, type_: Type) -> Type:
        head = self.head(type_)
        return with_parts(head, [self._resolve(part) for part in parts(head)])

    def final(self, type_: Type) -> Type:
        """Resolve a type for the IR, where an unknown that can only be a number becomes `NUMBER`."""
        numbers = {name: NUMBER for name in self.variables(type_) if name in self._limits}
        return substitute(self._resolve(type_), numbers)

    def text(self, type_: Type) -> str:
        """Print a type for an error message, showing an unknown as `_` or as its choices."""
        shown: dict[str, Type] = {}
        for name in self.variables(type_):
            choices = sorted(map(type_text, self._limits.get(name, ())), reverse=True)
            shown[name] = NamedType(" or ".join(choices) or ("_" if name in self._levels else name))
        return type_text(substitute(self._resolve(type_), shown))


def _outline(type_: Type) -> tuple[object, ...]:
    return type(type_), getattr(type_, "name", ""), len(parts(type_))
