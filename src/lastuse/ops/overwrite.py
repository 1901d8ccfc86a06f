"""The conversion of calls to and from their in-place forms, where both give the same bits."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import torch

from lastuse.devices.table import device_named
from lastuse.internals import schema_of
from lastuse.ir.devices import Feature
from lastuse.ir.in_place import COMMUTATIVE, PLANNED_IN_PLACE
from lastuse.ir.nodes import Op, Var
from lastuse.ir.types import TensorType
from lastuse.ops import native
from lastuse.ops.resolve import arguments, base_name, overload

BY_GRAD_INPUT = frozenset(
    "threshold_backward gelu_backward silu_backward tanh_backward sigmoid_backward".split()
)
# Each copies its first operand, and changes the elements of the copy that its indices name.
SCATTERS = frozenset(
    "scatter scatter_add scatter_reduce index_add index_copy index_fill index_reduce index_put put".split()
)
_FILLS = {"aten.fill_.Scalar": "aten.full_like.default", "aten.zero_.default": "aten.zeros_like.default"}
_PURIFIED = PLANNED_IN_PLACE | SCATTERS | {"tril", "triu", "addmm"}
_SOFTMAX = frozenset({"softmax", "_softmax", "log_softmax", "_log_softmax"})
_FUSED = "lastuse.cross_entropy_backward"


@cache
def variant(name: str) -> str | None:
    """Return the in-place overload with the same arguments as a plain one, and the other way round."""
    base, known = base_name(name), overload(name)
    twin = base.removesuffix("_") if base.endswith("_") else f"{base}_"
    packet = getattr(torch.ops.aten, twin, None) if name.startswith("aten.") else None
    if known is None or packet is None:
        return None
    wanted = [(item.name, str(item.type)) for item in schema_of(known).arguments]
    for candidate in (getattr(packet, item) for item in packet.overloads()):
        if [(item.name, str(item.type)) for item in schema_of(candidate).arguments] == wanted:
            return str(candidate)
    return None


def plain_form(op: Op) -> Op | None:
    """Return the out-of-place form of an in-place call, unless that could promote its dtype or shape."""
    if op.name in _FILLS:
        return replace(op, name=_FILLS[op.name])
    name = base_name(op.name)
    plain = variant(op.name) if name.endswith("_") and name[:-1] in _PURIFIED else None
    if plain is None:
        return None
    dtypes = {var.type.dtype for var in op.operands if isinstance(var.type, TensorType)}
    keeps_type = name == "masked_fill_" or name[:-1] in SCATTERS
    if keeps_type or (op.args[0].tensor.is_floating and dtypes <= {op.args[0].tensor.dtype, "bool"}):
        return replace(op, name=plain)
    return None


def overwritable(op: Op) -> list[Var]:
    """List the operands over which a call can write its result."""
    name = base_name(op.name)
    if name in BY_GRAD_INPUT and op.name.endswith(".default"):
        candidates = op.args[:2]
    elif name in PLANNED_IN_PLACE and variant(op.name):
        candidates = op.args[: 2 if _commutes(op) else 1]
    elif name == "lastuse.assign" or (name in SCATTERS and variant(op.name)):
        candidates = () if op.args[0] in op.operands[1:] else op.args[:1]
    elif op.name == _FUSED or (name in _SOFTMAX and _is_plain_softmax(op)):
        candidates = op.args[:1]
    elif op.name in native.NATIVE:
        candidates = tuple(native.overwritable(op))
    else:
        return []
    result = op.result.type
    return [var for var in candidates if isinstance(var, Var) and _can_hold(var.type, result)]


def _commutes(op: Op) -> bool:
    """Reduced precisions round a second operand that is a scalar differently from a first."""
    types = [getattr(arg, "type", None) for arg in op.args]
    return (
        op.name in COMMUTATIVE
        and op.kwargs.get("alpha", 1) == 1
        and all(isinstance(item, TensorType) and "complex" not in item.dtype for item in types)
        and all(isinstance(item, TensorType) and item.numel != 1 for item in types)
    )


def _is_plain_softmax(op: Op) -> bool:
    type_ = op.args[0].tensor
    last = type_.rank > 0 and arguments(op)["dim"] % type_.rank == type_.rank - 1
    return bool(last and type_.is_contiguous and device_named(type_.device).has(Feature.SOFTMAX_IN_PLACE))


def _can_hold(operand: object, result: object) -> bool:
    return (
        isinstance(operand, TensorType)
        and isinstance(result, TensorType)
        and (operand.dtype, operand.shape, operand.device) == (result.dtype, result.shape, result.device)
        and operand.has_strides(result.strides)
        and not result.depends_on_data
    )


def overwrite(op: Op, operand: Var) -> Op:
    """Return the form of a call that writes its result over `operand`."""
    name = base_name(op.name)
    if op.name in native.NATIVE:
        return native.overwrite(op, operand)
    if name in BY_GRAD_INPUT:
        return replace(op, name=f"aten.{name}.grad_input", kwargs={**op.kwargs, "grad_input": operand})
    if name in _SOFTMAX:
        return replace(op, name="lastuse.softmax_", args=(operand, op.args[1], "log" in name), kwargs={})
    args = op.args if op.args[0] is operand else op.args[::-1]
    return replace(op, name=variant(op.name) or f"{op.name}_", args=args)
