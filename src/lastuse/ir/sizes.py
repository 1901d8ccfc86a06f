"""Sizes, which are integers or sympy expressions over named integers.

A symbol gets its value from the first function parameter that has it as a whole dimension (or as its
`SizeType`), or from the loop that has it as a parameter. An `UnbackedSymbol` stands for a size that depends
on data: it describes types, and a running program never evaluates it.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

import sympy

Size: TypeAlias = Any  # int | sympy.Expr
Sizes: TypeAlias = Mapping[str, int]

_NAMESPACE = {"__builtins__": {}, "min": min, "max": max}
_RELATIONS: dict[str, Callable[[int, int], bool]] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}


class UnbackedSymbol(sympy.Symbol):
    """A size that depends on data, so that no input gives it a value."""

    __slots__ = ()


def unbacked_symbol(number: int) -> Size:
    """Return the symbol `u<number>`, for a size that depends on data."""
    return UnbackedSymbol(f"u{number}", integer=True, nonnegative=True)


def symbol(name: str) -> Size:
    """Return the size symbol with this name."""
    return sympy.Symbol(name, integer=True, nonnegative=True)


def is_symbolic(value: object) -> bool:
    """Return whether a value is a sympy expression and not a plain number."""
    return isinstance(value, sympy.Basic)


def is_symbol(value: object) -> bool:
    """Return whether a value is a single symbol."""
    return isinstance(value, sympy.Symbol)


def normal(size: Size) -> Size:
    """Convert a constant sympy expression to an `int`, and leave any other size as it is."""
    return int(size) if isinstance(size, sympy.Integer) else size


def product(sizes: Iterable[Size]) -> Size:
    """Multiply sizes."""
    total = 1
    for size in sizes:
        total = total * size
    return normal(total)


def least(first: Size, second: Size) -> Size:
    """Return the minimum of two sizes, unsimplified, since simplifying takes sympy milliseconds."""
    return (
        sympy.Min(first, second, evaluate=False)
        if is_symbolic(first) or is_symbolic(second)
        else min(first, second)
    )


def floor_divide(size: Size, divisor: Size) -> Size:
    """Divide two sizes, rounding down."""
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor
    return normal(sympy.floor(sympy.sympify(size) / divisor))


@lru_cache(maxsize=1 << 14)
def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """Return `size / divisor` if that is an integer for all values of the symbols, and else None."""
    if divisor == 0:
        return None
    if isinstance(size, int) and isinstance(divisor, int):
        return None if size % divisor else size // divisor
    numerator, denominator = sympy.cancel(sympy.sympify(size) / divisor).as_numer_denom()
    return normal(numerator) if denominator == 1 else None


def same(first: Size, second: Size) -> bool:
    """Return whether two sizes are equal whatever the symbols are."""
    if first == second:
        return True
    return is_symbolic(first) and is_symbolic(second) and _difference(first, second) == 0


@lru_cache(maxsize=1 << 14)
def _difference(first: Size, second: Size) -> Size:
    return sympy.expand(first - second)


@lru_cache(maxsize=1 << 14)
def symbols_of(size: Size) -> frozenset[str]:
    """Return the names of the symbols in a size."""
    return frozenset(item.name for item in size.free_symbols) if is_symbolic(size) else frozenset()


def depends_on_data(size: Size) -> bool:
    """Return whether a size contains an unbacked symbol."""
    return is_symbolic(size) and _has_unbacked(size)


@lru_cache(maxsize=1 << 14)
def _has_unbacked(size: Size) -> bool:
    return any(isinstance(item, UnbackedSymbol) for item in size.free_symbols)


def evaluate(size: Size, sizes: Sizes) -> int:
    """Return the value of a size, given those of its symbols."""
    value: int = size if isinstance(size, int) else evaluator(size)(sizes)
    return value


@lru_cache(maxsize=1 << 12)
def evaluator(size: Size | tuple[Size, ...]) -> Callable[[Sizes], Any]:
    """Compile a size, or a tuple of sizes, into a function of the symbols' values."""
    parts = size if isinstance(size, tuple) else (size,)
    text = "".join(f"{size_text(part)}, " for part in parts) if parts is size else size_text(size)
    names = sorted(set[str]().union(*map(symbols_of, parts)))
    values = ", ".join(f"sizes[{name!r}]" for name in names)
    function: Callable[[Sizes], Any] = eval(
        f"lambda sizes, size=lambda {', '.join(names)}: ({text}): size({values})", _NAMESPACE
    )
    return function


@lru_cache(maxsize=1 << 12)
def size_text(size: Size) -> str:
    """Print a size as a Python expression. Anything but integer arithmetic raises `ValueError`."""
    if isinstance(size, int | sympy.Integer):
        return str(int(size))
    if isinstance(size, sympy.Symbol) and size.name.isidentifier() and size.name.isascii():
        return str(size.name)
    if isinstance(size, sympy.floor):
        numerator, denominator = sympy.together(size.args[0]).as_numer_denom()
        return f"({_factor_text(numerator)} // {_factor_text(denominator)})"
    if isinstance(size, sympy.Mod):
        return f"({_factor_text(size.args[0])} % {_factor_text(size.args[1])})"
    if isinstance(size, sympy.Min | sympy.Max):
        return f"{type(size).__name__.lower()}({', '.join(map(size_text, size.args))})"
    if isinstance(size, sympy.Add):
        return " + ".join(map(size_text, size.as_ordered_terms())).replace("+ -", "- ")
    if isinstance(size, sympy.Mul):
        return "*".join(map(_factor_text, size.args)).replace("(-1)*", "-", 1)
    if isinstance(size, sympy.Pow) and size.exp.is_Integer and size.exp > 0:
        return "*".join([_factor_text(size.base)] * int(size.exp))
    raise ValueError(f"{size} is not an integer expression")


def _factor_text(size: Size) -> str:
    text = size_text(size)
    compound = isinstance(size, sympy.Add | sympy.Mul | sympy.Pow) or text.startswith("-")
    return f"({text})" if compound else text


def holds(condition: Any, sizes: Sizes) -> bool:
    """Return whether a comparison of sizes, or `And`, `Or` or `Not` of such, is true."""
    if isinstance(condition, sympy.And | sympy.Or):
        return (all if isinstance(condition, sympy.And) else any)(holds(arg, sizes) for arg in condition.args)
    if isinstance(condition, sympy.Not):
        return not holds(condition.args[0], sizes)
    left, right = (evaluate(normal(side), sizes) for side in condition.args)
    return _RELATIONS[condition.rel_op](left, right)
