"""`lastuse.register_op`, and the table of what users have declared about their own operators."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from lastuse.errors import UsageError
from lastuse.internals import CUSTOM_OP_OVERLOAD, OpOverload, OpOverloadPacket, schema_of
from lastuse.ops.equation import Equation, parse_equation


@dataclass(frozen=True)
class Declaration:
    """The facts that a user has declared about one operator."""

    shape_only: frozenset[str] = frozenset()
    tiling: Equation | None = None


_declarations: dict[OpOverload, Declaration] = {}
_revision = 0


def register_op(
    op: Any, *, shape_only: Iterable[str | int] | str | int = (), tiling: str | None = None
) -> None:
    """Declare facts about a custom operator. A later call replaces an earlier one.

    `shape_only` names (or numbers) the inputs whose data the operator never reads.

    `tiling` is an einsum-like equation over its tensor inputs and results, such as `"...*, * -> ...*"`.
    A letter that reaches the results is a dimension that passes through, one that reaches none is
    summed over, `*` is a dimension that must stay whole, and `...` stands for leading dimensions that
    pass through. Giving one also declares that the operator has no effects.
    """
    global _revision
    overload = _overload(op)
    tensors = [argument.name for argument in schema_of(overload).arguments if "Tensor" in str(argument.type)]
    items = [shape_only] if isinstance(shape_only, str | int) else shape_only
    names = frozenset(_input_name(overload, item, tensors) for item in items)
    if tiling is not None and schema_of(overload).is_mutable:
        raise UsageError(f"{overload} changes its inputs, so it cannot be tiled")
    equation = (
        None if tiling is None else parse_equation(tiling, len(tensors), len(schema_of(overload).returns))
    )
    _declarations[overload] = Declaration(names, equation)
    _revision += 1


def declared(op: OpOverload) -> Declaration:
    """Return an operator's declaration, which is empty if it has none."""
    return _declarations.get(op, Declaration())


def is_declared(op: OpOverload) -> bool:
    """Return whether `register_op` has been called for an operator."""
    return op in _declarations


def declarations_text() -> str:
    """Return all that has been declared, in a form that is the same in every process."""
    return repr(
        sorted((str(op), sorted(item.shape_only), repr(item.tiling)) for op, item in _declarations.items())
    )


def version() -> int:
    """Return a number that changes with every declaration, so that older plans are not reused."""
    return _revision


def _overload(op: Any) -> OpOverload:
    if isinstance(op, str):
        namespace, _, rest = op.replace("::", ".").partition(".")
        name, _, overload = rest.partition(".")
        found = getattr(getattr(torch.ops, namespace), name, None) if name else None
        op = (getattr(found, overload, None) if overload else found) or op
    op = getattr(op, CUSTOM_OP_OVERLOAD, op)
    if isinstance(op, OpOverloadPacket):
        overloads = op.overloads()
        if len(overloads) != 1:
            raise UsageError(f"{op} has the overloads {', '.join(overloads)}: name one of them")
        op = getattr(op, overloads[0])
    if not isinstance(op, OpOverload):
        raise UsageError(f"{op!r} is not a registered operator: pass torch.ops.NAMESPACE.NAME or a custom_op")
    return op


def _input_name(op: OpOverload, item: str | int, tensors: list[str]) -> str:
    arguments = schema_of(op).arguments
    name = arguments[item].name if isinstance(item, int) and 0 <= item < len(arguments) else item
    if name not in tensors:
        raise UsageError(f"{op} has no tensor input {item!r}; its tensor inputs are {', '.join(tensors)}")
    written = next(argument for argument in arguments if argument.name == name).alias_info
    if written is not None:
        raise UsageError(f"{op} changes or returns its input {name!r}, so it needs more than its shape")
    return str(name)
