"""Translate torch's symbolic sizes to the IR's, with the conditions under which a capture holds."""

from __future__ import annotations

from fractions import Fraction
from typing import Any

import sympy
import torch

from lastuse.errors import CaptureError
from lastuse.internals import pytree
from lastuse.ir.sizes import Size, Sizes, evaluate, floor_divide, normal, symbol, symbols_of, unbacked_symbol
from lastuse.ir.types import TensorType, dense_strides
from lastuse.ops.resolve import name_of

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_ASSUMED_COUNT = 1 << 10


class NotSymbolic(Exception):
    """The error for a size that the IR cannot express. The capture is then made for fixed sizes."""


class FillsCache(CaptureError):
    """The error for a cache that is filled under a variable size, which needs fixed sizes first."""


class FixesSizes(CaptureError):
    """The error for a native kernel that asks for variable sizes' values. Its Python form may not."""


_OPERATORS: dict[str, Any] = {
    "Add": sympy.Add,
    "Mul": sympy.Mul,
    "Pow": sympy.Pow,
    "PowByNatural": sympy.Pow,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), floor_divide),
    **dict.fromkeys(("Mod", "PythonMod"), sympy.Mod),
    "Identity": lambda value: value,
    "Equality": sympy.Eq,
    "Unequality": sympy.Ne,
    "LessThan": sympy.Le,
    "StrictLessThan": sympy.Lt,
    "GreaterThan": sympy.Ge,
    "StrictGreaterThan": sympy.Gt,
    "And": sympy.And,
    "Or": sympy.Or,
    "Not": sympy.Not,
}


class Symbols:
    """The size symbols of one capture, with their examples, bounds and conditions."""

    def __init__(self) -> None:
        self.example: dict[str, int] = {}  # each symbol's value in the capture
        self.bounds: dict[str, int] = {}  # the most that each size which depends on data is taken to be
        self.guessed: set[str] = set()  # those whose bound is no more than a guess
        self.counted: list[Size] = []  # the elements of the operands from which such sizes come
        self.conditions: dict[Any, None] = {}

    def require(self, condition: Any) -> None:
        """Add a condition under which the capture holds."""
        if condition is sympy.false:
            raise NotSymbolic("a condition of the capture never holds")
        if condition is not sympy.true:
            self.conditions[condition] = None

    def bounds_at(self, sizes: Sizes) -> dict[str, int]:
        """The upper bound of each size that depends on data, at these sizes of the inputs.

        A count that torch cannot bound, as when the input's size varies, is guessed from the inputs.
        """
        guess = max(self._largest_operand(sizes), _ASSUMED_COUNT)
        return {name: guess if name in self.guessed else bound for name, bound in self.bounds.items()}

    def _largest_operand(self, sizes: Sizes) -> int:
        return max((evaluate(count, {**self.bounds, **sizes}) for count in self.counted), default=0)


class Translator:
    """The translator of one shape environment's expressions into the IR's sizes."""

    def __init__(self, environment: Any) -> None:
        self._environment = environment
        self._symbols = Symbols()
        self._converted: dict[Any, Size] = {}
        self._counted: dict[Any, list[Size]] = {}

    def size(self, value: Any) -> Size:
        """Translate a size, which may be a plain integer."""
        return self.expression(value.node.expr) if isinstance(value, SYMBOLIC) else value

    def expression(self, expression: Any) -> Size:
        """Translate one of torch's sympy expressions."""
        return normal(self._convert(expression))

    def type(self, tensor: torch.Tensor) -> TensorType:
        """Give the IR's type of a fake tensor."""
        shape = tuple(map(self.size, tensor.shape))
        try:
            strides = tuple(map(self.size, tensor.stride()))
        except NotSymbolic:
            strides = dense_strides(shape)
        return TensorType(name_of(tensor.dtype), shape, strides, str(tensor.device))

    def is_backed(self, expression: Any) -> bool:
        """Whether the inputs' sizes give the expression its value."""
        return bool(expression.free_symbols <= self._environment.backed_var_to_val.keys())

    def unbacked(self, values: Any) -> set[Any]:
        """Torch's symbols that depend on data, in a tree of numbers and tensors."""
        if not self._environment.var_to_range:
            return set()
        numbers = (size for item in pytree.tree_leaves(values) for size in getattr(item, "shape", (item,)))
        found = {
            part for item in numbers if isinstance(item, SYMBOLIC) for part in item.node.expr.free_symbols
        }
        return found - self._environment.backed_var_to_val.keys()

    def note_origin(self, unbacked: Any, counts: list[Size]) -> None:
        """Note that a symbol comes from operands with these numbers of elements."""
        self._counted[unbacked] = counts

    def require(self, condition: Any) -> None:
        """Add a condition under which the capture holds."""
        self._symbols.require(condition)

    def finish(self) -> tuple[Symbols, dict[Size, Size]]:
        """Collect what torch has assumed of the sizes, and the values of the symbols it has solved for."""
        environment, symbols = self._environment, self._symbols
        for guard in environment.guards:
            self.require(self._convert(environment.replace(guard.expr)))
        for original, interval in list(environment.var_to_range.items()):
            if original in environment.backed_var_to_val and interval.is_int:
                size = self._convert(environment.replace(original))
                for compare, bound in ((sympy.Ge, interval.lower), (sympy.Le, interval.upper)):
                    if bound.is_Integer:
                        self.require(compare(size, bound))
        solved = {
            size: self._convert(environment.replace(original))
            for original, size in list(self._converted.items())
            if original.is_Symbol and environment.replace(original) != original
        }
        for original, size in self._converted.items():
            if original.is_Symbol and size in solved:
                symbols.example.pop(size.name, None)
                symbols.bounds.pop(size.name, None)
            elif original.is_Symbol and size.name in symbols.bounds:
                self._bound(original, size.name)
        conditions, symbols.conditions = symbols.conditions, {}
        for condition in conditions:
            self.require(condition.xreplace(solved))
        symbols.counted = [normal(sympy.sympify(count).xreplace(solved)) for count in symbols.counted]
        return symbols, solved

    def _bound(self, original: Any, name: str) -> None:
        upper = self._environment.var_to_range[original].upper
        if upper.is_Integer and upper < 1 << 40:
            self._symbols.bounds[name] = int(upper)
        else:
            self._symbols.guessed.add(name)
            self._symbols.counted += self._counted.get(original, ())

    def _convert(self, expression: Any) -> Size:
        if expression not in self._converted:
            self._converted[expression] = sympy.sympify(self._build(sympy.sympify(expression)))
        return self._converted[expression]

    def _build(self, expression: Any) -> Size:
        kind = type(expression).__name__
        if expression.is_Integer or expression in (sympy.true, sympy.false):
            return expression
        if expression.is_Symbol:
            return self._symbol(expression)
        if kind in ("TruncToInt", "FloorToInt", "CeilToInt"):
            return self._rounded(kind, self._rational(expression.args[0]))
        if expression.is_Relational and not all(arg.is_integer for arg in expression.args):
            difference = self._rational(expression.lhs) - self._rational(expression.rhs)
            return _OPERATORS[kind](sympy.together(difference).as_numer_denom()[0], 0)
        if kind not in ("Min", "Max", *_OPERATORS) or (
            kind.startswith("Pow") and not (expression.args[1].is_Integer and expression.args[1] > 0)
        ):
            raise NotSymbolic(str(expression))
        args = [self._convert(arg) for arg in expression.args]
        return _OPERATORS[kind](*args) if kind in _OPERATORS else self._extreme(kind, args)

    def _symbol(self, original: Any) -> Size:
        values, symbols = self._environment.backed_var_to_val, self._symbols
        if not original.is_integer:
            raise NotSymbolic(str(original))
        if original in values:
            name = f"s{len(symbols.example)}"
            symbols.example[name] = int(values[original])
            return symbol(name)
        size = unbacked_symbol(len(symbols.bounds))
        symbols.bounds[size.name] = _ASSUMED_COUNT
        return size

    def _extreme(self, kind: str, args: list[Size]) -> Size:
        """The example decides which is least or greatest, and that becomes a condition."""
        if not all(symbols_of(arg) <= self._symbols.example.keys() for arg in args):
            return getattr(sympy, kind)(*args)
        values = {symbol(name): value for name, value in self._symbols.example.items()}
        sign = 1 if kind == "Max" else -1
        chosen = max(args, key=lambda arg: (sign * arg.subs(values), bool(arg.free_symbols)))
        for other in args:
            self.require(sympy.Ge(sign * (chosen - other), 0))
        return chosen

    def _rational(self, expression: Any) -> Size:
        """Floating-point arithmetic on sizes, where it is exact."""
        kind = type(expression).__name__
        if expression.is_Float and Fraction(float(expression)).denominator <= 1 << 10:
            return sympy.Rational(float(expression))
        if kind == "Mul":
            quotients = (item for item in expression.args if type(item).__name__ == "IntTrueDiv")
            if any(not item.args[1].is_Integer or int(item.args[1]).bit_count() != 1 for item in quotients):
                raise NotSymbolic(str(expression))  # 29 / 7 * 7 is more than 29
            return sympy.Mul(*map(self._rational, expression.args))
        if kind == "IntTrueDiv" and expression.args[1].is_Integer:
            return self._convert(expression.args[0]) / expression.args[1]
        return self._convert(expression.args[0] if kind == "ToFloat" else expression)

    def _rounded(self, kind: str, value: Size) -> Size:
        if kind == "TruncToInt" and not value.is_nonnegative:
            raise NotSymbolic(str(value))
        return -sympy.floor(-value) if kind == "CeilToInt" else sympy.floor(value)
