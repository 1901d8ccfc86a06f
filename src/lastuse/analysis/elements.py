"""Symbolic evaluation of one element of an integer or mask computation, as a formula in its indices.

This is how a mask is proved to be causal, or to be the same in every row, whatever the sizes are.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import sympy

from lastuse.analysis.aliases import Aliases
from lastuse.ir.nodes import Argument, Block, Op, Var
from lastuse.ir.sizes import same
from lastuse.ir.types import TensorType

Formula: TypeAlias = Any
Index: TypeAlias = tuple[Any, ...]

HALF_LOWEST = -65504  # what stands for minus infinity in float16, and for cuDNN in bfloat16 too
_DEPTH = 60
_EXACT = ("bool", "int64", "int32")
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
}
_COMPARISONS = {
    "eq": sympy.Eq,
    "ne": sympy.Ne,
    "lt": sympy.Lt,
    "le": sympy.Le,
    "gt": sympy.Gt,
    "ge": sympy.Ge,
}
_LOGIC = {
    **dict.fromkeys(("__and__", "bitwise_and", "logical_and"), sympy.And),
    **dict.fromkeys(("__or__", "bitwise_or", "logical_or"), sympy.Or),
    **dict.fromkeys(("bitwise_not", "logical_not"), sympy.Not),
}
_FILLS = {"ones": 1, "new_ones": 1, "ones_like": 1, "zeros": 0, "new_zeros": 0, "zeros_like": 0}
_FILL_ARGUMENTS = {"full": 1, "full_like": 1, "new_full": 2, "scalar_tensor": 0}


def truth(formula: Formula) -> Formula:
    """Convert a formula to a condition, in which a number is true unless it is zero."""
    return formula if _is_condition(formula) else sympy.Ne(formula, 0)


def _is_condition(formula: Formula) -> bool:
    return not isinstance(formula, sympy.Expr)


def _number(formula: Formula) -> Formula:
    return sympy.Piecewise((1, formula), (0, True)) if _is_condition(formula) else formula


class Elements:
    """A symbolic evaluator of single elements of a block's tensors.

    What cannot be followed becomes an unknown function of its indices. `ones` are known to be all ones.
    """

    def __init__(self, block: Block, aliases: Aliases, ones: Iterable[Var] = ()) -> None:
        self._producers = {var: op for op in block.ops for var in op.results}
        self._aliases, self._ones = aliases, frozenset(ones)
        self._known: dict[tuple[Var, Index], Formula] = {}
        self._unknowns: dict[Var, Any] = {}
        self._depth = 0

    @property
    def unknowns(self) -> list[Var]:
        """The tensors that have been met and could not be followed."""
        return list(self._unknowns)

    def at(self, var: Var, index: Index) -> Formula:
        """Return the formula for the element of `var` at a symbolic index."""
        type_ = var.tensor
        index = tuple(
            sympy.sympify(0 if size == 1 else at) for size, at in zip(type_.shape, index, strict=True)
        )
        if (var, index) not in self._known:
            formula = self._follow(var, index)
            if formula is None:
                unknown = self._unknowns.setdefault(var, sympy.Function(f"f{len(self._unknowns)}", real=True))
                formula = unknown(*index)
            self._known[var, index] = truth(formula) if type_.dtype == "bool" else _number(formula)
        return self._known[var, index]

    def _follow(self, var: Var, index: Index) -> Formula | None:
        op = self._producers.get(var)
        if not self._aliases.is_plain(var) or self._depth > _DEPTH:
            return None
        if op is None or not op.name.startswith("aten.") or len(op.results) > 1:
            return sympy.Integer(1) if var in self._ones else None
        if not all(
            isinstance(item.type, TensorType) and self._aliases.is_plain(item) for item in op.operands
        ):
            return None
        self._depth += 1
        try:
            return self._moved(op, index) if op.name.split(".")[1] in _MOVES else self._computed(op, index)
        finally:
            self._depth -= 1

    def _operand(self, argument: Argument, index: Index) -> Formula:
        if isinstance(argument, Var):
            return self.at(argument, index[len(index) - argument.tensor.rank :])
        return sympy.sympify(argument)

    def _moved(self, op: Op, index: Index) -> Formula | None:
        source = _MOVES[op.name.split(".")[1]](op, index)
        return None if source is None else self._operand(op.args[0], source)

    def _computed(self, op: Op, index: Index) -> Formula | None:
        name, args, dtype = op.name.split(".")[1], op.args, op.result.tensor.dtype

        def operand(position: int) -> Formula:
            return self._operand(args[position], index)

        exact = dtype in _EXACT and all(var.tensor.dtype in _EXACT for var in op.operands)
        exact = exact and not any(isinstance(arg, float) for arg in args)
        if name in _FILLS:
            return sympy.Integer(_FILLS[name])
        if name in _FILL_ARGUMENTS and not isinstance(args[_FILL_ARGUMENTS[name]], complex):
            return _stored(sympy.sympify(args[_FILL_ARGUMENTS[name]]), dtype)
        if name == "_to_copy":
            return _stored(operand(0), dtype) if not exact else operand(0)
        if name == "where" and len(args) == 3:
            return _choice(operand(0), _stored(operand(1), dtype), _stored(operand(2), dtype))
        if name == "masked_fill":
            return _choice(operand(1), _stored(operand(2), dtype), operand(0))
        if name in ("tril", "triu") and not isinstance(args[1], Var):
            inside = (sympy.Le if name == "tril" else sympy.Ge)(index[-1] - index[-2], args[1])
            return _choice(inside, operand(0), sympy.Integer(0))
        if name == "index":
            return self._indexed(op, index)
        return self._integer(op, name, index, operand) if exact else None

    def _integer(self, op: Op, name: str, index: Index, operand: Callable[[int], Formula]) -> Formula | None:
        args = op.args
        if name == "arange":
            start, step = args[0] if len(args) > 1 else 0, args[2] if len(args) > 2 else 1
            return start + step * index[0]
        if name in _ARITHMETIC and op.kwargs.get("alpha", 1) == 1 and args[2:] in ((), (1,)):
            return _ARITHMETIC[name](_number(operand(0)), _number(operand(1)))
        if name in _COMPARISONS:
            return _COMPARISONS[name](sympy.expand(_number(operand(0)) - _number(operand(1))), 0)
        if name in _LOGIC and op.result.tensor.dtype == "bool":
            return _LOGIC[name](*(truth(operand(position)) for position in range(len(args))))
        if name == "cumsum":
            step = _number(self.at(args[0], _replaced(index, args[1], sympy.Dummy(integer=True))))
            return step * (index[args[1]] + 1) if step.is_Integer else None
        if name == "cat":
            return self._continued(op, index)
        return self._difference(op, index) if name == "diff" else None

    def _continued(self, op: Op, index: Index) -> Formula | None:
        """A sequence with one element in front that its own formula gives. `diff` decomposes into this."""
        parts, dim = op.args
        if len(parts) != 2 or any(part.tensor.rank != len(index) for part in parts):
            return None
        if parts[0].tensor.shape[dim] != 1 or any(part.tensor.dtype != "int64" for part in parts):
            return None
        at = sympy.Dummy(integer=True)
        rest = self.at(parts[1], _replaced(index, dim, at))
        fits = sympy.expand(rest.subs(at, -1) - self.at(parts[0], index)) == 0
        return rest.subs(at, index[dim] - 1) if fits else None

    def _difference(self, op: Op, index: Index) -> Formula | None:
        """The constant step of a sequence, if what is prepended continues it."""
        source, order, dim, prepended, appended = op.args
        if order != 1 or appended is not None or source.tensor.dtype == "bool":
            return None
        at = sympy.Dummy(integer=True)
        steps = set()
        if source.tensor.shape[dim] != 1:
            later, earlier = (self.at(source, _replaced(index, dim, place)) for place in (at + 1, at))
            steps.add(sympy.expand(later - earlier))
        if prepended is not None and prepended.tensor.shape[dim] == 1:
            steps.add(
                sympy.expand(self.at(source, _replaced(index, dim, 0)) - _number(self.at(prepended, index)))
            )
        elif prepended is not None:
            return None
        return steps.pop() if len(steps) == 1 and all(step.is_Integer for step in steps) else None

    def _indexed(self, op: Op, index: Index) -> Formula | None:
        source, indices = op.args
        if len(indices) != source.tensor.rank or any(
            item is None or item.tensor.dtype == "bool" for item in indices
        ):
            return None
        places = tuple(self._operand(item, index) for item in indices)
        value = self.at(source, places)
        # A negative index counts from the end, which the formula would not know.
        return value if all(place.is_nonnegative for place in places) or not value.free_symbols else None


def _stored(formula: Formula, dtype: str) -> Formula | None:
    """`formula` if every dtype holds it exactly, or it is so low that no score can make up for it."""
    if _is_condition(formula):
        return formula
    if formula.is_Number and float(formula) in (0, 1):
        return sympy.Integer(formula)
    if isinstance(formula, sympy.Piecewise) and all(
        _stored(value, dtype) is not None for value, _ in formula.args
    ):
        return formula
    if formula.is_Number and formula is not sympy.nan:
        wide = dtype in ("float32", "float64", "bfloat16")
        if (
            (formula == -sympy.oo and "float" in dtype)
            or (wide and formula < -1e30)
            or (dtype in ("float16", "bfloat16") and float(formula) == HALF_LOWEST)
            or (dtype == "int64" and formula.is_Integer)
        ):
            return formula
    return None


def _choice(condition: Formula, yes: Formula | None, no: Formula | None) -> Formula | None:
    if yes is None or no is None:
        return None
    if _is_condition(yes) or _is_condition(no):
        return sympy.Or(sympy.And(condition, truth(yes)), sympy.And(sympy.Not(condition), truth(no)))
    return sympy.Piecewise((yes, condition), (no, True))


def _replaced(index: Index, dim: int, value: Any) -> Index:
    dim %= len(index)
    return (*index[:dim], value, *index[dim + 1 :])


def _reshaped(op: Op, index: Index) -> Index | None:
    """Map an index through a reshape, if that only adds or removes dimensions of size 1."""
    kept = [(size, at) for size, at in zip(op.result.tensor.shape, index, strict=True) if size != 1]
    sizes = [size for size in op.args[0].tensor.shape if size != 1]
    if len(sizes) != len(kept) or not all(same(a, b) for a, (b, _) in zip(sizes, kept, strict=True)):
        return None
    supply = (at for _, at in kept)
    return tuple(0 if size == 1 else next(supply) for size in op.args[0].tensor.shape)


def _sliced(op: Op, index: Index) -> Index | None:
    _, dim, start, _, step = op.args
    start = sympy.sympify(start or 0)
    return _replaced(index, dim, start + step * index[dim]) if start.is_nonnegative else None


def _padded(op: Op, index: Index) -> Index | None:
    return index if all(amount == 0 for amount in op.args[1]) else None


_MOVES: dict[str, Callable[[Op, Index], Index | None]] = {
    **dict.fromkeys(("alias", "clone", "contiguous", "expand"), lambda op, index: index),
    **dict.fromkeys(("pad", "constant_pad_nd"), _padded),
    "reshape": _reshaped,
    "slice": _sliced,
    "permute": lambda op, index: tuple(index[op.args[1].index(dim)] for dim in range(len(index))),
}
