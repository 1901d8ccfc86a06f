"""Learn what a kernel allocates by running it once, on stand-ins and within a limit on memory."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import torch

from lastuse.devices.settings import TorchSettings, torch_settings
from lastuse.devices.table import device_named
from lastuse.ir.devices import working_device
from lastuse.ir.nodes import Argument, Name, Op, Var
from lastuse.ir.operators import Footprint, ResultStorage, View
from lastuse.ir.sizes import Sizes, evaluate, is_symbolic
from lastuse.ir.types import BOOL, FLOAT, INT, SizeType, TensorType, Type, itemsize
from lastuse.ops.facts import draws
from lastuse.ops.resolve import argument_names, constant, kernel, name_of, overload
from lastuse.ops.stand_ins import ZEROS, ProbeOperand, valid_rows, with_narrow_gaps

_ANY_NUMBER: dict[Type, float] = {FLOAT: 1.0, BOOL: True, INT: 1}
_GENERATOR = Name("generator")
_REFUSALS = (RuntimeError, IndexError, ValueError, OSError)


class OverLimit(Exception):
    """The signal that a probe was stopped, because its kernel asked for more memory than it may have."""

    def __init__(self, needed_bytes: int = 0) -> None:
        self.needed_bytes = needed_bytes  # the call takes at least this, with its results


@dataclass(frozen=True)
class _ProbeKey:
    """Everything that a kernel's allocations depend on, as the key under which its probe is cached."""

    name: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    device: str
    settings: TorchSettings
    text: str  # equal numbers of different types make different calls
    limit_bytes: int = field(compare=False)
    only_for_limit: int | None  # if None, the outcome is reused under any limit


def probe(
    op: Op, values: Mapping[Var, Any], sizes: Sizes, limit_bytes: int, repeatable: bool = False
) -> Footprint | None:
    """Run a call on stand-ins and return its footprint, or None if it fails or cannot be run safely.

    `values` has a `View` for each tensor that is there, the value of each known number, and otherwise None.
    A `repeatable` probe makes no use of what one with another limit has found.
    """
    rows, safe = valid_rows(op, sizes), _with_own_generator(op) if draws(op) else op
    if rows is None or safe is None:
        return None

    def concrete(argument: Argument) -> Any:
        if not isinstance(argument, Var):
            return evaluate(argument, sizes) if is_symbolic(argument) else argument
        value = values[argument]
        if isinstance(value, View):
            return ProbeOperand(
                op.operands.index(argument), with_narrow_gaps(value), rows.get(argument, ZEROS)
            )
        if value is None and isinstance(argument.type, SizeType):
            return evaluate(argument.type.size, sizes)
        return _ANY_NUMBER.get(argument.type) if value is None else value

    given = _map_leaves(concrete, safe.args), _map_leaves(concrete, tuple(safe.kwargs.items()))
    limits = limit_bytes, limit_bytes if repeatable else None
    found = _probe(_ProbeKey(safe.name, *given, working_device(op), torch_settings(), repr(given), *limits))
    if found is None or not op.results:
        return found and replace(found, results=())
    return found if _is_credible(found, op, sizes) else None


def _map_leaves(function: Callable[[Argument], Any], argument: Argument) -> Any:
    if type(argument) is tuple:
        return tuple([_map_leaves(function, item) for item in argument])
    return function(argument)


def _with_own_generator(op: Op) -> Op | None:
    """The call in a form that leaves the global generator alone, which other threads draw from too."""
    found, names = overload(op.name), argument_names(op.name)
    if "generator" in names[: len(op.args)]:
        return op.with_arg(names.index("generator"), _GENERATOR)
    forms = [f"{found.overloadpacket}.{item}" for item in found.overloadpacket.overloads()] if found else []
    for name in (op.name, *forms):
        if set(argument_names(name)) == {*names, "generator"}:
            return replace(op, name=name, kwargs={**op.kwargs, "generator": _GENERATOR})
    return None


def _is_credible(found: Footprint, op: Op, sizes: Sizes) -> bool:
    """Return whether to believe a probe. Its shapes beat the types', unless made-up data decided them."""
    if len(found.results) != len(op.results):
        return False
    types = [var.type for var in (*op.operands, *op.results)]
    if not any(item in _ANY_NUMBER or getattr(item, "depends_on_data", False) for item in types):
        return True
    return all(
        stored.view is not None and stored.view.shape == var.type.sizes_at(sizes)
        for var, stored in zip(op.results, found.results, strict=True)
        if isinstance(var.type, TensorType)
    )


@lru_cache(maxsize=1 << 13)
def _probe(call: _ProbeKey) -> Footprint | None:
    """Zeros cost no memory to read. A kernel that refuses them, as a solver does, gets regular values."""
    with suppress(*_REFUSALS):
        return _run(call, regular=False)
    views = [item.view for item in call.args if isinstance(item, ProbeOperand)]
    left_bytes = call.limit_bytes - sum(view.span * itemsize(view.dtype) for view in views)
    if left_bytes <= 0:
        raise OverLimit
    with suppress(*_REFUSALS):
        return _run(replace(call, limit_bytes=left_bytes), regular=True)
    return None


def _run(call: _ProbeKey, regular: bool) -> Footprint:
    tensors: dict[int, torch.Tensor] = {}

    def real(argument: Any) -> Any:
        if isinstance(argument, ProbeOperand):
            if argument.position not in tensors:
                tensors[argument.position] = argument.make(regular)
            return tensors[argument.position]
        if isinstance(argument, tuple):
            return [real(item) for item in argument]
        if isinstance(argument, Name):
            return torch.Generator(call.device) if argument == _GENERATOR else constant(argument)
        return argument

    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            args, kwargs = real(call.args), {key: real(value) for key, value in call.kwargs}
            owners = {tensor.untyped_storage().data_ptr(): position for position, tensor in tensors.items()}
            result, events, addresses = device_named(call.device).record(
                lambda: kernel(call.name)(*args, **kwargs), owners, call.limit_bytes
            )
    except torch.OutOfMemoryError:
        raise OverLimit(call.limit_bytes + 1) from None
    finally:
        tensors.clear()  # `real` refers to itself, so they would wait for the collector
    results: Sequence[Any] = result if isinstance(result, list | tuple) else [result]
    return Footprint(events, tuple(_outcome(item, owners, addresses) for item in results))


def _outcome(result: Any, owners: dict[int, int], addresses: dict[int, int]) -> ResultStorage:
    if not isinstance(result, torch.Tensor):
        return ResultStorage(None)
    address = result.untyped_storage().data_ptr()
    operands = (owners[address],) if address in owners else ()
    view = View(
        name_of(result.dtype), tuple(result.shape), result.stride(), str(result.device), result.requires_grad
    )
    return ResultStorage(view, addresses.get(address), operands)
