"""What a plan reports about its capture: what is resident, and what its bound rests on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from lastuse.capture.capture import Capture
from lastuse.capture.stand_ins import dispatches_itself
from lastuse.ir.nodes import Var
from lastuse.ir.sizes import Sizes, symbols_of
from lastuse.ir.types import TensorType
from lastuse.jit.call import BoundCall
from lastuse.ops.table import TorchOperators
from lastuse.plan.eager import Recording
from lastuse.plan.plan import Context


def tensor_bytes(tensors: Iterable[Any]) -> int:
    """Add up the bytes of the distinct tensors among these values."""
    unique = {id(item): item for item in tensors if isinstance(item, torch.Tensor)}
    plain = (item for item in unique.values() if not dispatches_itself(type(item)))  # its parts are counted
    return sum(item.numel() * item.element_size() for item in plain)


def context_of(call: BoundCall, sizes: Sizes, ones: Sequence[Var], fetched: frozenset[int]) -> Context:
    """Describe a call for its plan's report.

    `ones` are the masks that the plan takes to hide nothing. Inputs at `fetched` are not resident.
    """
    capture, count = call.capture, len(call.capture.passed)
    held = [None if position in fetched else item for position, item in enumerate(call.inputs)]
    state = held[count:]
    resident = {
        "weights": tensor_bytes(item for item in state if isinstance(item, torch.nn.Parameter)),
        "buffers": tensor_bytes(item for item in state if not isinstance(item, torch.nn.Parameter)),
        "inputs": tensor_bytes(held[:count]),
    }
    recording = Recording(capture.block, capture.held, len(capture.trained))
    names = ", ".join(var.name for var in ones)
    notes = (f"This plan is for calls in which {names} is all ones.",) if ones else ()
    assumptions = tuple(dict.fromkeys(_assumptions(capture, sizes)))
    copied = tensor_bytes(call.inputs[at] for at in capture.checks.written) if capture.checks else 0
    return Context(resident, assumptions, notes, recording, fetched=fetched, held_bytes=copied)


def _assumptions(capture: Capture, sizes: Sizes) -> Iterable[str]:
    symbols, block, operators = capture.symbols, capture.block, TorchOperators(measure=False)
    told: set[str] = set()
    for var in block.params:
        for dim, size in enumerate(getattr(var.type, "shape", ())):
            if symbols_of(size) - told and len(symbols_of(size)) == 1 and str(size) in sizes:
                told.add(str(size))
                most = sizes[str(size)]
                yield f"dimension {dim} of {var.name} is at most {most}; a larger call is planned anew"
    for op in block.walk():
        shapes = [size for var in op.results if isinstance(var.type, TensorType) for size in var.type.shape]
        for name in sorted(
            {name for size in shapes for name in symbols_of(size)} & symbols.bounds.keys() - told
        ):
            told.add(name)
            basis = "is guessed to be" if name in symbols.guessed else "is taken to be"
            yield f"a size that depends on data ({op.name} at {op.source}) {basis} at most {sizes[name]}"
        if op.is_kernel and op.name not in told and (facts := operators.facts(op)).opaque and facts.ordered:
            told.add(op.name)
            yield f"{op.name} allocates nothing but its results, and what it keeps is not counted"
    if capture.donations:
        yield "nothing else holds the tensors that the call replaces in its arguments, such as the old cache"
