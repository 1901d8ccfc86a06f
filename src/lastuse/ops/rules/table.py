"""The table of tiling rules, and the small language in which they are written."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from lastuse.ir.nodes import Op, Var, variables
from lastuse.ir.operators import Axis, Window
from lastuse.ir.types import TensorType
from lastuse.ops.resolve import argument_names, arguments, defaults


class KernelCall:
    """A kernel call as a rule sees it: `call["name"]` is an argument, and `call.axis` builds an answer."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.given = arguments(op)
        self.unknown_names: set[str] = set()  # the names that a rule has cut, and this operator lacks
        self.result = next((var.type for var in op.results if isinstance(var.type, TensorType)), None)

    def __getitem__(self, name: str) -> Any:
        return self.given[name] if name in self.given else defaults(self.op.name).get(name)

    @property
    def out(self) -> TensorType:
        """The type of the first tensor result."""
        assert self.result is not None
        return self.result

    def type(self, name: str | None = None) -> TensorType:
        """Return the type of an argument, by default of the first."""
        var: Var = self.op.operands[0] if name is None else self.given[name]
        return var.tensor

    def rank(self, name: str) -> int | None:
        """Return the rank of an argument; None if it is not a tensor."""
        type_ = getattr(self[name], "type", None)
        return type_.rank if isinstance(type_, TensorType) else None

    def dims(self, name: str, rank: int) -> set[int]:
        """Return the dimensions that an argument names. None or an empty list names them all."""
        value = self[name]
        listed = (value,) if isinstance(value, int) else value or range(rank)
        return {dim % max(rank, 1) for dim in listed}

    def other_dims(self, name: str, rank: int) -> list[int]:
        """Return the dimensions that an argument does not name."""
        return sorted(set(range(rank)) - self.dims(name, rank))

    def axis(self, results: Any, window: Window | None = None, /, **dims: Any) -> Axis:
        """Build an axis from the dimension that is cut in the results, and in each named argument.

        Arguments that are not named stay whole. `results` may instead say how partial results combine, as
        `SUM` does. It, and each of `dims`, is one value for all of its tensors or a list with one for each.
        """
        self.unknown_names |= dims.keys() - argument_names(self.op.name) - self.given.keys()
        operands = [
            dim if isinstance(var.type, TensorType) else None
            for name, value in self.given.items()
            for var, dim in _paired(variables((value,)), dims.get(name))
        ]
        outcomes = [
            dim if isinstance(var.type, TensorType) else None
            for var, dim in _paired(list(self.op.results), results)
        ]
        return Axis(tuple(operands), tuple(outcomes), window)

    def everywhere(self, dim: int) -> dict[str, int]:
        """Return the keywords for `axis` that cut every operand along the same dimension."""
        return dict.fromkeys(self.given, dim)

    def broadcast(self, dim: int, *names: str, shape: tuple[Any, ...] | None = None) -> dict[str, Any]:
        """Return the keywords for `axis` that cut the named arguments, or all, along the result's `dim`.

        An argument that broadcasts along it stays whole.
        """
        shape = self.out.shape if shape is None else shape
        return {
            name: [aligned_dim(var, dim, shape) for var in variables((self[name],))]
            for name in names or self.given
        }


def aligned_dim(var: Var, dim: int, shape: tuple[Any, ...]) -> int | None:
    """Return the dimension of `var` that lines up with `dim` of `shape`, or None if it broadcasts there."""
    if not isinstance(var.type, TensorType):
        return None
    own = dim - len(shape) + var.type.rank
    return own if own >= 0 and var.type.shape[own] != 1 else None


def _paired(items: list[Var], dims: Any) -> Iterable[tuple[Var, Any]]:
    return zip(items, dims if isinstance(dims, list) else [dims] * len(items), strict=True)


Rule: TypeAlias = Callable[[KernelCall], Iterable[Axis]]
RULES: dict[str, Rule] = {}


def rule(names: str) -> Callable[[Rule], Rule]:
    """Register a rule under operators' base names, or under `name.overload` for one overload."""

    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register
