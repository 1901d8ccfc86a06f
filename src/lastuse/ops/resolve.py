"""The translation between names in the IR and torch's operators and constants."""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from lastuse.errors import ProgramError
from lastuse.internals import OpOverload, kernel_of, schema_of
from lastuse.ir.cut import CUT
from lastuse.ir.nodes import Argument, Name, Op
from lastuse.ops.kernels import KERNELS

# Arithmetic on Python numbers, for sizes and scalars that depend on data.
_ARITHMETIC = "add sub mul truediv floordiv mod pow neg abs eq ne lt le gt ge and_ or_ not_"
SCALAR_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"py.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    "py.min": min,
    "py.max": max,
    "py.float": float,
    "py.int": int,
    "py.sqrt": math.sqrt,
    "py.trunc": math.trunc,
    "py.floor": math.floor,
    "py.ceil": math.ceil,
    "py.round": round,
}


@cache
def overload(name: str) -> OpOverload | None:
    """Return the operator called `namespace.name.overload`; None for one of lastuse's own kernels."""
    if name in KERNELS or name in SCALAR_FUNCTIONS or name == CUT:
        return None
    found: Any = torch.ops
    for part in name.split("."):
        found = getattr(found, part, None)
    if not isinstance(found, OpOverload):
        raise ProgramError(f"there is no operator {name}; import the library that registers it")
    return found


@cache
def kernel(name: str) -> Callable[..., Any]:
    """Return the function that runs the operator."""
    found = overload(name)
    return kernel_of(found) if found is not None else KERNELS.get(name) or SCALAR_FUNCTIONS[name]


@cache
def base_name(name: str) -> str:
    """Shorten `aten.add.Tensor` to `add`. Other namespaces stay in the name, so as not to match ATen's."""
    return name.split(".")[1] if name.startswith("aten.") else ".".join(name.split(".")[:2])


def arguments(op: Op) -> dict[str, Argument]:
    """Return the arguments of a call, by their names in the operator's schema."""
    return {**dict(zip(argument_names(op.name), op.args, strict=False)), **op.kwargs}


@cache
def argument_names(name: str) -> tuple[str, ...]:
    """Return the names of an operator's arguments, from its schema or its Python signature."""
    found = overload(name)
    if found is not None:
        return tuple(argument.name for argument in schema_of(found).arguments)
    return (
        () if name in SCALAR_FUNCTIONS or name == CUT else tuple(inspect.signature(kernel(name)).parameters)
    )


@cache
def defaults(name: str) -> dict[str, Any]:
    """Return the defaults of an operator's keyword-only arguments, which a call may leave out."""
    found = overload(name)
    return (
        {item.name: item.default_value for item in schema_of(found).arguments if item.kwarg_only}
        if found
        else {}
    )


def constant(name: Name) -> Any:
    """Return torch's dtype, layout or memory format of this name, or raise `ProgramError`."""
    value = getattr(torch, name.text, None)
    if not isinstance(value, torch.dtype | torch.layout | torch.memory_format):
        raise ProgramError(f"{name.text} is not a dtype, a layout or a memory format")
    return value


def name_of(value: torch.dtype | torch.layout | torch.memory_format) -> str:
    """Return the IR's name for a dtype, a layout or a memory format."""
    return str(value).removeprefix("torch.")
