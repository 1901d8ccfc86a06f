"""Symbolic numbers as arguments of a program.

One that follows from the inputs' sizes is a size. Any other, such as a float or what `item()` gave, is
computed by `py.*` calls from the variables that hold its symbols.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import sympy

from lastuse.capture.symbols import NotSymbolic, Translator
from lastuse.ir.builder import Builder
from lastuse.ir.nodes import Argument, Var
from lastuse.ir.types import BOOL, FLOAT, INT

_CONDITIONS = {
    "Equality": "eq",
    "Unequality": "ne",
    "LessThan": "le",
    "StrictLessThan": "lt",
    "GreaterThan": "ge",
    "StrictGreaterThan": "gt",
    "And": "and_",
    "Or": "or_",
    "Not": "not_",
}
_ARITHMETIC = {
    **{name: name.lower() for name in ("Add", "Mul", "Min", "Max", "Abs")},
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), "pow"),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "floordiv"),
    **dict.fromkeys(("Mod", "PythonMod"), "mod"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "truediv"),
    "ToFloat": "float",
    "TruncToInt": "trunc",
    "FloorToInt": "floor",
    "CeilToInt": "ceil",
    "RoundToInt": "round",
    "OpaqueUnaryFn_sqrt": "sqrt",
}


class Scalars:
    """The variables that hold the symbols which depend on data. `builder` gives the place for new calls."""

    def __init__(self, translator: Translator, builder: Callable[[], Builder]) -> None:
        self._translator, self._builder = translator, builder
        self.variables: dict[Any, Var] = {}

    def argument(self, expression: Any) -> Argument:
        """Convert a symbolic number to a constant, a size, or a variable that is computed here."""
        if expression in self.variables:
            return self.variables[expression]
        if expression in (sympy.true, sympy.false):
            return bool(expression)
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if getattr(expression, "is_integer", False) and self._translator.is_backed(expression):
            try:
                return self._translator.expression(expression)
            except NotSymbolic:
                pass
        return self._computed(expression)

    def _computed(self, expression: Any) -> Argument:
        kind = type(expression).__name__
        if kind == "Identity":
            return self.argument(expression.args[0])
        if kind == "Piecewise" and [value for value, _ in expression.args] == [1, 0]:
            return self._builder().call("py.int", INT, self.argument(expression.args[0].cond))
        if kind not in _CONDITIONS and kind not in _ARITHMETIC:
            raise NotSymbolic(f"a program cannot compute the number {expression}")
        name = f"py.{_CONDITIONS.get(kind) or _ARITHMETIC[kind]}"
        type_ = BOOL if kind in _CONDITIONS else INT if expression.is_integer else FLOAT
        first, *others = map(self.argument, expression.args)
        call = self._builder().call
        return (
            reduce(lambda left, right: call(name, type_, left, right), others, first)
            if others
            else call(name, type_, first)
        )
