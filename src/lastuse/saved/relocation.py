"""The relocation of a saved model's description to another device."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from lastuse.errors import UsageError
from lastuse.internals import runs_on
from lastuse.ir.nodes import Block, Function, Op, Var
from lastuse.ir.types import TensorType
from lastuse.jit.as_json.programs import decode_function, defined, encode_function
from lastuse.ops.resolve import overload


def on_device(description: dict[str, Any], device: torch.device | str | None) -> dict[str, Any]:
    """Return the description for loading on `device`. With None, check that its own devices exist.

    What was on an accelerator goes to `device`. If nothing was, everything does.
    """
    used = {item["device"] for item in description["tensors"]}
    used |= {leaf[1] for leaf in description["call"]["leaves"] if isinstance(leaf, list)}
    if device is None:
        for name in sorted(used):
            _checked(torch.device(name), 'it was saved on {}, which is not here; pass device="cpu"')
        return description
    target = _checked(device, "there is no device {!r} here")
    sources = (used - {"cpu"} or used) - {target}
    if not sources:
        return description
    _check_kernels(decode_function(description["capture"]["function"]).body, target)
    return moved(description, dict.fromkeys(sources, target))


def moved(description: dict[str, Any], moves: Mapping[str, str]) -> dict[str, Any]:
    """Copy a description with its devices renamed, and without its plan, which was for the old devices."""
    new = copy.deepcopy(description)
    function = decode_function(new["capture"]["function"])
    renamed = {var: _moved_variable(var, moves) for var in defined(function.body)}
    body = _moved_block(function.body, renamed, moves)
    new["capture"]["function"] = encode_function(Function("main", body, frozenset(body.params)))
    for item in new["tensors"]:
        item["device"] = moves.get(item["device"], item["device"])
    for leaf in new["call"]["leaves"]:
        if isinstance(leaf, list):
            leaf[1] = moves.get(leaf[1], leaf[1])
    new["planned"] |= {"machine": None, "plan": None}
    return new


def _checked(device: Any, complaint: str) -> str:
    """The device's full name."""
    try:
        return str(torch.empty(0, device=device).device)
    except (AssertionError, RuntimeError, TypeError, ImportError):
        raise UsageError(f"cannot load the model: {complaint.format(device)}") from None


def _moved_variable(var: Var, moves: Mapping[str, str]) -> Var:
    if isinstance(var.type, TensorType) and var.type.device in moves:
        return var.with_type(replace(var.type, device=moves[var.type.device]))
    return var


def _moved_block(block: Block, renamed: Mapping[Var, Var], moves: Mapping[str, str]) -> Block:
    def moved(argument: Any) -> Any:
        if isinstance(argument, Var):
            return renamed[argument]
        if type(argument) is tuple:
            return tuple(map(moved, argument))
        if isinstance(argument, str):  # a device, with its number or without
            return next((new for old, new in moves.items() if argument in (old, old.split(":")[0])), argument)
        return argument

    ops = []
    for op in block.ops:
        kwargs = {key: moved(item) for key, item in op.kwargs.items()}
        blocks = tuple(_moved_block(inner, renamed, moves) for inner in op.blocks)
        ops.append(Op(op.name, moved(op.args), kwargs, moved(op.results), op.source, blocks, op.unpack))
    return Block(moved(block.params), tuple(ops), moved(block.results))


def _check_kernels(block: Block, device: str) -> None:
    for op in block.walk():
        found = overload(op.name) if op.is_kernel else None
        if found is not None and not runs_on(found, torch.device(device).type):
            raise UsageError(f"the saved program calls {op.name}, which {device} lacks; compile it there")
