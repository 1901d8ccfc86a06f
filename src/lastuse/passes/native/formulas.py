"""The lowering of operators to formulas over rows of floats, the form in which `lastuse.fused` runs them.

A formula is a list of steps, each of which names earlier ones by their positions:

    load 0 0 1; load 1 _ 0; add 0 1; number 0.5; mul 2 3          (x + bias) * 0.5

It runs over the result's dimensions in their order in memory, and the last of those is the row. A `load`
gives an operand, and then for each of those dimensions the operand's own, or `_` where it is broadcast.
`sum`, `mean`, `amax` and `dot` make a row into one number, and `cat` joins two rows.

Every step computes in float32. `bfloat16` and `float16` round to those, wherever eager would, and as the last
step they give the result its dtype.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, TypeAlias

from lastuse.ir.nodes import Op, Var
from lastuse.ir.types import TensorType
from lastuse.passes.views import PERMUTE, RESHAPE

FUSED = "lastuse.fused"
_LONGEST_ROW = 8192  # of a reduction or a `cat`, which hold whole rows in the cache
_MOST_JOINED = 4
_CONVERTS = ("aten._to_copy.default", "aten.layer_norm.default")
_HALVES = ("bfloat16", "float16")
_EXACT = frozenset(
    "clone neg abs relu amax cat".split()
)  # each result is one of the operands, or its negative

Dims: TypeAlias = tuple[int | None, ...]
Term: TypeAlias = Any  # a Load, a number, or a function's name followed by its terms


@dataclass(frozen=True)
class Load:
    """The leaf of a formula that reads a tensor."""

    var: Var
    dims: Dims


class _Unfit(Exception):
    """The signal that a call has no formula along these rows."""


def is_float(var: object) -> bool:
    """Return whether this is a tensor that the native kernels take."""
    type_ = getattr(var, "type", None)
    return (
        isinstance(type_, TensorType)
        and type_.dtype in ("float32", *_HALVES)
        and type_.device == "cpu"
        and not type_.depends_on_data
        and 0 not in type_.shape
    )


def are_alike(values: Sequence[Var]) -> bool:
    """Return whether the native kernels take all of these tensors, and they have one dtype."""
    return all(map(is_float, values)) and len({var.tensor.dtype for var in values}) == 1


def load(var: Var, dims: Dims) -> Load:
    """Build the leaf that reads `var` along `dims`.

    Dimensions that it lacks or that have size 1 broadcast.
    """
    shape = var.tensor.shape
    return Load(var, tuple(None if dim is None or dim < 0 or shape[dim] == 1 else dim for dim in dims))


def lower(op: Op, dims: Dims) -> Term | None:
    """Return the term for a call's result read along `dims`, or None if the call has no formula."""
    rule = _RULES.get(op.name.removeprefix("aten.")) if op.name.startswith("aten.") else None
    if rule is None or len(op.results) != 1 or not all(map(is_float, (*op.operands, op.result))):
        return None
    try:
        term, dtype = rule(_Operands(op, dims)), op.result.tensor.dtype
    except _Unfit:
        return None
    is_exact = isinstance(term, Load) or (
        op.name.split(".")[1] in _EXACT and are_alike((*op.operands, op.result))
    )
    if is_exact or dtype == "float32":
        return term
    return (dtype, term[1] if term[0] == "clone" else term)


def reduces(op: Op) -> bool:
    """Return whether a call's term would give one number for each row."""
    return op.name.removeprefix("aten.") in _REDUCTIONS


def loads(term: Term) -> Iterator[Load]:
    """Yield the leaves of a term that read tensors."""
    if isinstance(term, Load):
        yield term
    elif isinstance(term, tuple):
        for part in term[1:]:
            yield from loads(part)


def formula(result: Var, inlined: Mapping[Var, Term]) -> tuple[tuple[Var, ...], str]:
    """Flatten the terms for `result` into the operands and the text of one `lastuse.fused`.

    `inlined` has the terms of the values that are not loaded from memory.
    """
    operands: dict[Var, int] = {}
    steps: dict[str, int] = {}
    known: dict[Var, int] = {}

    def step(term: Term) -> int:
        if isinstance(term, Load) and term.var in inlined:
            if term.var not in known:
                known[term.var] = step(inlined[term.var])
            return known[term.var]
        if isinstance(term, Load):
            text = _load_text(operands.setdefault(term.var, len(operands)), term.dims)
        elif isinstance(term, tuple):
            text = " ".join([term[0], *(str(step(part)) for part in term[1:])])
        else:
            text = f"number {float(term)!r}"
        return steps.setdefault(text, len(steps))

    term, dtype = inlined[result], result.tensor.dtype
    step(term if dtype == "float32" or term[0] == dtype else (dtype, term))
    return tuple(operands), "; ".join(steps)


def read_in_step(fused: Op) -> list[Var]:
    """Return the operands of which each element is read only for the result's element at the same place."""
    operands, shape, order, text = fused.args
    dims = tuple(None if shape[dim] == 1 else dim for dim in order)
    steps = text.split("; ")
    return [
        var
        for number, var in enumerate(operands)
        if operands.count(var) == 1
        and [step for step in steps if step.startswith(f"load {number} ")] == [_load_text(number, dims)]
    ]


def _load_text(operand: int, dims: Dims) -> str:
    return " ".join(["load", str(operand), *("_" if dim is None else str(dim) for dim in dims)])


class _Operands:
    """A kernel call's arguments, as the terms of a formula."""

    def __init__(self, op: Op, dims: Dims) -> None:
        self.args, self.kwargs, self.dims, self.result = op.args, op.kwargs, dims, op.result.tensor
        self.converts = op.name in _CONVERTS  # any other call rounds a wider operand first

    def __getitem__(self, position: int) -> Term:
        return self.term(self.args[position])

    def term(self, argument: Any) -> Term:
        """An argument that broadcasts to the result."""
        if isinstance(argument, Var):
            _require(
                argument.tensor.dtype == self.result.dtype or self.result.dtype == "float32" or self.converts
            )
            missing = self.result.rank - argument.tensor.rank
            return load(argument, tuple(None if dim is None else dim - missing for dim in self.dims))
        _require(isinstance(argument, int | float))
        return argument

    def rounded(self, position: int) -> Term:
        """An argument that ATen converts to the result's dtype even if it is a number."""
        is_as_given = isinstance(self.args[position], Var) or self.result.dtype == "float32"
        return self[position] if is_as_given else (self.result.dtype, self[position])

    def scaled(self, term: Term, keyword: str) -> Term:
        factor = self.kwargs.get(keyword, 1)
        return term if factor == 1 else ("mul", term, self.term(factor))

    def row_length(self, var: Var, dim: int) -> int:
        """Rows whose elements lie apart in memory are left to ATen, which reads across them."""
        _require(var.tensor.rank > 0)
        length = var.tensor.shape[dim]
        _require(isinstance(length, int) and length <= _LONGEST_ROW)
        _require(length == 1 or var.tensor.strides[dim] == 1)
        return int(length)

    def runs_along(self, dim: int) -> int:
        """The length of the first argument's `dim`, which must be the row."""
        length = self.row_length(self.args[0], dim)
        _require(self.dims[-1] == dim % self.result.rank)
        return length

    def across(self, var: Var, dim: int, place: Callable[[int], int | None]) -> Load:
        """`var` along its own `dim`, for a result that has one number a row. `place` maps the others."""
        _require(self.dims[-1] is None)
        self.row_length(var, dim)
        return load(var, (*(None if item is None else place(item) for item in self.dims[:-1]), dim))


def _require(condition: object) -> None:
    if not condition:
        raise _Unfit


def _power(call: _Operands) -> Term:
    """Lower `pow` for the exponents that ATen also treats specially."""
    x, exponent = call[0], call[1]
    square = ("mul", x, x)
    forms = {
        **{1: ("clone", x), 2: square, 3: ("mul", square, x), 0.5: ("sqrt", x)},
        **{-0.5: ("rsqrt", x), -1: ("div", 1, x), -2: ("div", 1, square)},
    }
    _require(exponent in forms)
    return forms[exponent]


def _clamp(call: _Operands) -> Term:
    term = call[0]
    for name, bound in zip(("maximum", "minimum"), call.args[1:], strict=True):
        term = term if bound is None else (name, term, call.term(bound))
    return term


def _reduction(name: str) -> Callable[[_Operands], Term]:
    def rule(call: _Operands) -> Term:
        source, dims, keeps = call.args
        _require(dims and len(dims) == 1 and source.tensor.rank)
        _require(call.result.dtype in (source.tensor.dtype, "float32"))
        dim = dims[0] % source.tensor.rank
        return (name, call.across(source, dim, lambda other: other + (other >= dim and not keeps)))

    return rule


def _softmax(call: _Operands) -> Term:
    call.runs_along(call.args[1])
    powers = ("exp", ("sub", call[0], ("amax", call[0])))
    return ("mul", powers, ("div", 1, ("sum", powers)))


def _layer_norm(call: _Operands) -> Term:
    _require(len(call.args[1]) == 1)
    length = call.runs_along(-1)
    centred = ("sub", call[0], ("mean", call[0]))
    variance = ("div", ("dot", centred, centred), length)
    term: Term = ("mul", centred, ("rsqrt", ("add", variance, call[4])))
    for name, operand in zip(("mul", "add"), call.args[2:4], strict=True):
        term = term if operand is None else (name, term, call.term(operand))
    return term


def _cat(call: _Operands) -> Term:
    parts, dim = call.args
    _require(1 < len(parts) <= _MOST_JOINED and call.dims[-1] == dim % call.result.rank)
    for part in parts:
        _require(part.tensor.rank == call.result.rank)
        call.row_length(part, dim)
    return reduce(lambda left, right: ("cat", left, right), map(call.term, parts))


def _column(call: _Operands, left: Var, right: Var, is_transposed: bool = False) -> Term:
    """A matrix product that has one column."""
    rank, left_rank, right_rank = call.result.rank, left.tensor.rank, right.tensor.rank
    _require(right_rank >= 2 and (left_rank >= 2 or is_transposed) and call.result.shape[-1] == 1)
    rows = call.across(left, left_rank - 1, lambda dim: dim - rank + left_rank)
    summed = right_rank - 1 if is_transposed else right_rank - 2
    return (
        "dot",
        rows,
        call.across(right, summed, lambda dim: dim - rank + right_rank if dim < rank - 2 else None),
    )


def _linear(call: _Operands) -> Term:
    term = _column(call, call.args[0], call.args[1], is_transposed=True)
    return term if call.args[2] is None else ("add", term, call[2])


def _addmm(call: _Operands) -> Term:
    _require(call.kwargs.get("beta", 1) == 1)
    return ("add", call.scaled(_column(call, *call.args[1:]), "alpha"), call[0])


def _permute(call: _Operands) -> Term:
    source, order = call.args
    return load(source, tuple(None if dim is None else order[dim] % len(order) for dim in call.dims))


def _reshape(call: _Operands) -> Term:
    """Lower a reshape that only adds or removes dimensions of size 1."""
    before, after = (
        [(dim, size) for dim, size in enumerate(type_.shape) if size != 1]
        for type_ in (call.args[0].tensor, call.result)
    )
    _require([size for _, size in before] == [size for _, size in after])
    places: dict[int | None, int] = {new: old for (new, _), (old, _) in zip(after, before, strict=True)}
    return load(call.args[0], tuple(map(places.get, call.dims)))


def _direct(name: str) -> Callable[[_Operands], Term]:
    return lambda call: (name, *map(call.term, call.args))


def _conversion(call: _Operands) -> Term:
    _require(not call.kwargs.get("pin_memory"))
    return ("clone", call[0])


def _gelu(call: _Operands) -> Term:
    return ("gelu_tanh" if call.kwargs.get("approximate") == "tanh" else "gelu", call[0])


_UNARY = "clone neg abs relu relu6 hardsigmoid hardswish sqrt rsqrt exp log tanh sigmoid silu"
_REDUCTIONS: dict[str, Callable[[_Operands], Term]] = {
    "sum.dim_IntList": _reduction("sum"),
    "mean.dim": _reduction("mean"),
    "amax.default": _reduction("amax"),
    "linear.default": _linear,
    "addmm.default": _addmm,
    **dict.fromkeys(("mm.default", "bmm.default", "matmul.default"), lambda call: _column(call, *call.args)),
}
_RULES: dict[str, Callable[[_Operands], Term]] = {
    **_REDUCTIONS,
    **{f"{name}.default": _direct(name) for name in (*_UNARY.split(), "maximum", "minimum")},
    **{f"{name}.{kind}": _direct(name) for name in ("mul", "div") for kind in ("Tensor", "Scalar")},
    "add.Tensor": lambda call: ("add", call[0], call.scaled(call.rounded(1), "alpha")),
    "sub.Tensor": lambda call: ("sub", call[0], call.scaled(call.rounded(1), "alpha")),
    "rsub.Scalar": lambda call: (
        "sub",
        call.rounded(1),
        call[0] if call.args[2] == 1 else ("mul", call[0], call[2]),
    ),
    "reciprocal.default": lambda call: ("div", 1, call[0]),
    "square.default": lambda call: ("mul", call[0], call[0]),
    "pow.Tensor_Scalar": _power,
    "_to_copy.default": _conversion,
    "gelu.default": _gelu,
    "clamp.default": _clamp,
    "hardtanh.default": _clamp,
    "clamp_min.default": _direct("maximum"),
    "clamp_max.default": _direct("minimum"),
    "tanh_backward.default": lambda call: ("mul", call[0], ("sub", 1, ("mul", call[1], call[1]))),
    "sigmoid_backward.default": lambda call: ("mul", ("mul", call[0], ("sub", 1, call[1])), call[1]),
    "softmax.int": _softmax,
    "_softmax.default": _softmax,
    "layer_norm.default": _layer_norm,
    "cat.default": _cat,
    PERMUTE.removeprefix("aten."): _permute,
    RESHAPE.removeprefix("aten."): _reshape,
}
