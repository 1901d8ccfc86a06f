"""The aliasing and the effects of each operator. This is the one place that decides them.

The schema is trusted where it speaks. An operator that ATen composes from others may return an operand
without saying so, and one from outside ATen may do anything unless `register_op` says otherwise.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch

from lastuse.internals import DispatchKey, schema_of
from lastuse.ir.attention import FUSED, FUSED_BACKWARD, is_drawing
from lastuse.ir.caches import APPEND_IN_STORE, DROP_PAGES, HAND_OVER, PUT_IN_STORE
from lastuse.ir.checks import AFTER_CHECKS, CHECK
from lastuse.ir.cut import CUT
from lastuse.ir.devices import is_host
from lastuse.ir.fetching import FETCH, PUT_AWAY, STORED_GRADIENT
from lastuse.ir.nodes import Op, Var, variables
from lastuse.ir.operators import WIDE, Facts
from lastuse.ir.types import channels_last, dense_strides, is_tensor
from lastuse.ops.registry import declared
from lastuse.ops.resolve import argument_names, arguments, base_name, overload
from lastuse.ops.rules import is_known
from lastuse.ops.shape_only import DEVICES, shape_only_inputs


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_UNDECLARED_VIEWS = _names("_unsafe_view unsafe_split unsafe_split_with_sizes unsafe_chunk")
_WHOLE_VIEWS = _names(
    "alias detach view reshape _unsafe_view permute transpose t squeeze unsqueeze flatten contiguous"
)
_COMMON_VIEWS = _names(  # most of a program, so their schemas are not read for each call
    "aten.reshape.default aten.view.default aten.permute.default aten.t.default aten.narrow.default"
)
_SEES_LAYOUT = _names(
    """as_strided as_strided_copy as_strided_scatter _reshape_alias view.dtype sym_stride
    sym_storage_offset is_set_to"""
)
_UPDATES_STATISTICS = _names(
    """batch_norm native_batch_norm _batch_norm_impl_index cudnn_batch_norm miopen_batch_norm instance_norm
    batch_norm_update_stats"""
)
_STATISTICS = ("running_mean", "running_var")
_PURE_NAMESPACES = _names("aten prims py")
_ADDS = _names("lastuse.add_to lastuse.add_product lastuse.add_rows lastuse.add_grouped_product")
_DECIDES = _names("floor ceil round trunc sign sgn floor_divide remainder fmod frac heaviside")
_PLAIN = Facts()


@dataclass(frozen=True)
class _Schema:
    """What an overload's schema and tags say of all its calls."""

    views: tuple[str, ...]
    writes: tuple[str, ...]
    may_return_operand: bool
    random: bool
    checks: bool


@cache
def _schema(name: str) -> _Schema:
    op = overload(name)
    assert op is not None
    annotated = [item for item in schema_of(op).arguments if item.alias_info is not None]
    writes = tuple(item.name for item in annotated if item.alias_info and item.alias_info.is_write)
    aliased = any(item.alias_info is not None for item in schema_of(op).returns)
    views = tuple(item.name for item in annotated) if aliased else ()
    composite = op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)
    return _Schema(
        ("self",) if base_name(name) in _UNDECLARED_VIEWS else views,
        writes,
        may_return_operand=composite and not is_known(name),
        random=torch.Tag.nondeterministic_seeded in op.tags,
        checks=not schema_of(op).returns and not writes,
    )


@cache
def _only_computes(name: str) -> bool:
    """Whether every call of the operator does nothing but read its operands and make new results."""
    if not name.startswith("aten."):
        return name.startswith("py.")
    is_special = {base_name(name), name.removeprefix("aten.")} & (_SEES_LAYOUT | _UPDATES_STATISTICS)
    return not is_special and _schema(name) == _Schema((), (), False, False, False)


def facts(op: Op) -> Facts:
    """Work out what a kernel call aliases and writes, and whether it has other effects."""
    if _only_computes(op.name):
        return _PLAIN
    if op.name.startswith("lastuse."):
        return _own_facts(op)
    if op.name in _COMMON_VIEWS:
        return Facts(op.args[:1], allocates=False, whole=base_name(op.name) in _WHOLE_VIEWS)
    schema, given, name = _schema(op.name), arguments(op), base_name(op.name)
    tensors = tuple(var for var in op.operands if is_tensor(var.type))
    views = tuple(variables(given.get(item) for item in schema.views))
    writes = tuple(variables(given.get(item) for item in schema.writes))
    if _is_foreign(op):
        unread = shape_only(op)
        read = tuple(var for at, var in enumerate(op.operands) if at not in unread and is_tensor(var.type))
        return Facts(views, not views, writes=writes, ordered=True, escapes=read, opaque=True)
    if name in _UPDATES_STATISTICS and given.get("training", given.get("use_input_stats", True)):
        writes += tuple(variables(given.get(item) for item in _STATISTICS))
    is_product = name == "einsum" and len(tensors) > 1
    return Facts(
        views=views or (tensors if schema.may_return_operand and not is_product else ()),
        allocates=not views,
        whole=bool(views) and (name in _WHOLE_VIEWS or views == writes) and len(op.results) == 1,
        writes=writes,
        ordered=schema.checks or draws(op),
        escapes=tensors if _sees_layout(op) else (),
    )


def _sees_layout(op: Op) -> bool:
    if base_name(op.name) == "view_as_complex":  # any contiguous tensor will do, so also a copy of one
        return not op.args[0].tensor.is_contiguous
    return base_name(op.name) in _SEES_LAYOUT or op.name.removeprefix("aten.") in _SEES_LAYOUT


def _is_foreign(op: Op) -> bool:
    found = overload(op.name)
    return found is not None and found.namespace not in _PURE_NAMESPACES and declared(found).tiling is None


def draws(op: Op) -> bool:
    """Return whether the call takes random numbers."""
    if overload(op.name) is None:
        return op.name.startswith("lastuse.draw")
    return _schema(op.name).random and _has_dropout(arguments(op))


def _has_dropout(given: dict[str, Any]) -> bool:
    """Attention and recurrent layers count as random, but draw nothing without dropout."""
    return all(given.get(name, 1) != 0 for name in ("dropout_p", "dropout", "train", "training"))


def _own_facts(op: Op) -> Facts:
    if op.name in _ADDS:
        return Facts(writes=(op.args[0],), accumulates=True)
    if op.name == "lastuse.combine":
        return Facts(writes=(op.args[0],))
    if op.name.endswith("_"):
        return Facts(views=(op.args[0],), allocates=False, writes=(op.args[0],))
    if op.name in (FUSED, FUSED_BACKWARD):
        return Facts(ordered=is_drawing(op))
    if op.name == FETCH:
        return Facts(read_only=True)
    if op.name == CUT:
        return Facts(writes=op.args[1], ordered=True, read_only=True)
    if op.name in (PUT_AWAY, STORED_GRADIENT):
        return Facts(allocates=False, opaque=True)
    if op.name in (APPEND_IN_STORE, PUT_IN_STORE):
        return Facts(allocates=False, ordered=True, opaque=True)
    if op.name == CHECK:
        return Facts(ordered=True, checks=True)
    if op.name in (HAND_OVER, DROP_PAGES, AFTER_CHECKS):
        return Facts(ordered=True, opaque=True)
    if op.name == "lastuse.update":
        return Facts(writes=(op.args[2],), opaque=True)
    return Facts(ordered=op.name.startswith("lastuse.draw"), opaque=op.name == "lastuse.gradient")


def shape_only(op: Op) -> tuple[int, ...]:
    """Return the positions among a call's operands whose data it never reads."""
    found, given = overload(op.name), arguments(op)
    names = shape_only_inputs(found, given) if found is not None else ()
    if not names:
        return ()
    owners = [name for name, value in given.items() for _ in variables((value,))]
    return tuple(
        position
        for position, (name, var) in enumerate(zip(owners, op.operands, strict=True))
        if name in names and getattr(var.type, "device", "").split(":")[0] in DEVICES
    )


def repeatable(op: Op) -> Op | None:
    """Return a pure call that recomputes this one's results, or None if there is none.

    A discrete choice made from floating-point data is never repeated, since rounding could change it.
    """
    if _chooses(op) and not facts(op).is_view:
        return None
    if base_name(op.name) in ("batch_norm", "native_batch_norm") and arguments(op)["training"]:
        if _has_statistics_to_reuse(op):
            return Op("lastuse.normalize", (*op.args[:3], *op.results[1:]), {}, op.results[:1], op.source)
        names = argument_names(op.name)
        args = tuple(None if name in _STATISTICS else arg for name, arg in zip(names, op.args, strict=True))
        return replace(op, args=args)
    return op if facts(op).is_pure else None


def _has_statistics_to_reuse(op: Op) -> bool:
    """Return whether a batch norm can be repeated from its saved statistics, with the same bits.

    Gathering them is most of its time on the CPU.
    """
    data = op.args[0].tensor
    is_dense = any(
        data.has_strides(dense_strides(data.shape, order)) for order in (None, channels_last(data.rank))
    )
    return len(op.results) == 3 and is_host(data.device) and data.dtype in WIDE and is_dense


def _chooses(op: Op) -> bool:
    def floats(var: Var) -> bool:
        return bool(getattr(var.type, "is_floating", False))

    discrete = any(is_tensor(var.type) and not floats(var) for var in op.results)
    return (discrete or base_name(op.name) in _DECIDES) and any(map(floats, op.operands))
