"""The choice of an operator's overload from the types of its arguments."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import torch

from lastuse.errors import ProgramError
from lastuse.internals import (
    OpOverload,
    OpOverloadPacket,
    has_kernel,
    overload_name_of,
    schema_of,
    takes_numbers_as_tensors,
)
from lastuse.ir.nodes import Name
from lastuse.ir.printer import Printer
from lastuse.ir.types import ANY_TENSOR, BOOL, FLOAT, INT, SEQUENCE, NamedType, TupleType, Type
from lastuse.ir.unify import Unifier
from lastuse.ops.resolve import constant

# An argument's type, or the constant that it is (a string, None or a Name), or a list of these.
Given: TypeAlias = Any

# For each kind of parameter, the types that it takes, and how much worse each is than an exact fit.
_COSTS: dict[str, dict[Type, int]] = {
    "TensorType": {ANY_TENSOR: 0},
    "IntType": {INT: 0},
    "SymIntType": {INT: 0},
    "FloatType": {FLOAT: 0, INT: 2},
    "BoolType": {BOOL: 0},
    "SymBoolType": {BOOL: 0},
    "NumberType": {INT: 1, FLOAT: 1, BOOL: 1},
    "VarType": {INT: 1, FLOAT: 1, BOOL: 1},
}
_NUMBER_FOR_TENSOR: dict[Type, int] = {ANY_TENSOR: 0, INT: 3, FLOAT: 3, BOOL: 3}
_NOT_A_KERNEL = 10
_NAMED = {"ScalarTypeType": torch.dtype, "LayoutType": torch.layout, "MemoryFormatType": torch.memory_format}


@dataclass(frozen=True)
class Choice:
    """The overload chosen for one call of an operator.

    `results` has a type for each result. `assumed` pairs each argument's type with the one it must be.
    """

    name: str
    results: tuple[Type, ...]
    assumed: tuple[tuple[Type, Type], ...]


@cache
def overloads(name: str) -> list[OpOverload]:
    """List an operator's overloads, in the order of preference."""
    namespace, operator, *rest = name.split(".")
    packet = getattr(getattr(torch.ops, namespace, None), operator, None)
    if not isinstance(packet, OpOverloadPacket):
        raise ProgramError(f"there is no operator {namespace}.{operator}")
    names = packet.overloads()
    if rest and ".".join(rest) not in names:
        raise ProgramError(
            f"{namespace}.{operator} has no overload {'.'.join(rest)}; it has {', '.join(names)}"
        )
    preferred = sorted(rest or names, key=lambda item: (item != "Tensor", item != "default"))
    return [getattr(packet, item) for item in preferred]


def choices(name: str, args: Sequence[Given], kwargs: Mapping[str, Given], unifier: Unifier) -> list[Choice]:
    """List the overloads that could take these arguments, best first, or raise `ProgramError` if there is
    none.
    """
    found = []
    for overload in overloads(name):
        fit = _Fit(unifier, takes_numbers_as_tensors(name.split(".")[1]))
        results = [_result_type(item.real_type) for item in schema_of(overload).returns]
        if None not in results and fit.call(schema_of(overload), args, kwargs):
            is_kernel = has_kernel(overload)
            choice = Choice(str(overload), tuple(filter(None, results)), tuple(fit.assumed))
            found.append((fit.cost + _NOT_A_KERNEL * (not is_kernel), choice))
    if not found:
        given = arguments_text(args, kwargs, unifier)
        schemas = [str(schema_of(item)) for item in overloads(name) if "out" not in overload_name_of(item)]
        raise ProgramError(f"{name} cannot take ({given}); it has " + "; ".join(schemas[:3]))
    return [choice for _, choice in sorted(found, key=lambda pair: pair[0])]


def types_in(given: Given) -> Iterator[Type]:
    """Yield each type in an argument, which may be a list."""
    if isinstance(given, list):
        for item in given:
            yield from types_in(item)
    elif isinstance(given, Type):
        yield given


def arguments_text(args: Sequence[Given], kwargs: Mapping[str, Given], unifier: Unifier) -> str:
    """Format the types of a call's arguments for an error."""
    named = [f"{key}={_text(value, unifier)}" for key, value in kwargs.items()]
    return ", ".join([*(_text(arg, unifier) for arg in args), *named])


def _text(given: Given, unifier: Unifier) -> str:
    if isinstance(given, list):
        return f"[{', '.join(_text(item, unifier) for item in given)}]"
    return unifier.text(given) if isinstance(given, Type) else Printer().argument(given)


def _result_type(returned: Any) -> Type | None:
    """None for a result that the language has no type for. A `Scalar` is read as a `Float`."""
    if returned.kind() == "ListType":
        item = _result_type(returned.getElementType())
        return None if item is None else NamedType(SEQUENCE, (item,))
    return FLOAT if returned.kind() == "NumberType" else next(iter(_COSTS.get(returned.kind(), ())), None)


class _Fit:
    """The measure of how well some arguments fit one schema."""

    def __init__(self, unifier: Unifier, takes_numbers_for_tensors: bool) -> None:
        self.unifier = unifier
        self.costs = {**_COSTS, "TensorType": _NUMBER_FOR_TENSOR} if takes_numbers_for_tensors else _COSTS
        self.cost = 0
        self.assumed: list[tuple[Type, Type]] = []

    def call(self, schema: Any, args: Sequence[Given], kwargs: Mapping[str, Given]) -> bool:
        positional = [param.name for param in schema.arguments if not param.kwarg_only]
        given = {**dict(zip(positional, args, strict=False)), **kwargs}
        if len(given) < len(args) + len(kwargs) or not given.keys() <= {
            item.name for item in schema.arguments
        }:
            return False
        return all(
            self._value(param.real_type, given[param.name], bool(param.N))
            if param.name in given
            else param.has_default_value()
            for param in schema.arguments
        )

    def _value(self, wanted: Any, given: Given, repeats: bool = False) -> bool:
        """`repeats` says that one number may stand for a list of it."""
        kind = wanted.kind()
        if kind == "OptionalType":
            return given is None or self._value(wanted.getElementType(), given, repeats)
        if kind == "ListType":
            return self._list(wanted.getElementType(), given, repeats)
        if isinstance(given, Name):
            return isinstance(constant(given), _NAMED.get(kind, ()))
        if isinstance(given, str):
            return kind in ("StringType", "DeviceObjType")
        if isinstance(given, list):
            return kind == "VarType" and all(self._value(wanted, item) for item in given)
        return given is not None and self._type(self.costs.get(kind, {}), given)

    def _list(self, wanted: Any, given: Given, repeats: bool) -> bool:
        head = self.unifier.head(given) if isinstance(given, Type) else None
        if isinstance(given, list):
            return all(self._value(wanted, item) for item in given)
        if isinstance(head, TupleType):
            return all(self._value(wanted, item) for item in head.items)
        if isinstance(head, NamedType) and head.name == SEQUENCE:
            return self._value(wanted, head.args[0])
        self.cost += 1
        if head is not None and self.unifier.is_unknown(head) and not (repeats or self.unifier.limit(head)):
            item = _result_type(wanted)
            self.assumed.append((given, NamedType(SEQUENCE, (item or ANY_TENSOR,))))
            return True
        return repeats and self._value(wanted, given)

    def _type(self, costs: Mapping[Type, int], given: Type) -> bool:
        head, limit = self.unifier.head(given), self.unifier.limit(given)
        if self.unifier.is_unknown(head):
            head = next((type_ for type_ in costs if limit is None or type_ in limit), head)
            self.cost += head != ANY_TENSOR
            self.assumed.append((given, head))
        self.cost += costs.get(head, 0)
        return head in costs
