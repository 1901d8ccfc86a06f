"""A plan as JSON. It serves only the release and the machine that made it, so its form is free to change."""

from __future__ import annotations

import importlib.metadata
import platform
from dataclasses import astuple, fields, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from lastuse.devices.cpu import arena
from lastuse.devices.cpu.kernels import kernel_library, vector_form
from lastuse.devices.settings import TorchSettings, torch_settings
from lastuse.devices.table import gpus
from lastuse.errors import ProgramError
from lastuse.ir.nodes import Function, Var
from lastuse.ir.operators import Footprint, HeapReason, ResultStorage, View
from lastuse.jit.as_json.programs import defined, encode_function
from lastuse.plan.eager import EagerUse
from lastuse.plan.layout import ARENA, HEAP, WHOLE, Layout, Slot
from lastuse.plan.plan import Context, Plan
from lastuse.plan.policies import Decisions, Method, Policy
from lastuse.plan.trace import Allocation, Trace
from lastuse.plan.verifier import verify

_RECORDS = (Plan, Context, Layout, Slot, Trace, Allocation, Footprint, ResultStorage, View)
_FIELDS_OF_ALLOCATION = attrgetter(*(field.name for field in fields(Allocation)))


def machine(settings: TorchSettings | None = None) -> dict[str, str]:
    """Everything that a kernel's allocations, and the meaning of a stored plan, may depend on."""
    return {
        "lastuse": _own_version(),
        "records": " ".join(field.name for record in _RECORDS for field in fields(record)),
        "torch": str(torch.__version__),
        "processor": f"{platform.machine()} {vector_form()} {_processor_name()}",
        "gpus": ", ".join(map(torch.cuda.get_device_name, gpus())),
        "settings": repr(settings or torch_settings()),
        "arena": str(arena.is_available()),
        "native": str(kernel_library() is not None),
    }


def _own_version() -> str:
    try:
        return importlib.metadata.version("lastuse")
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def _processor_name() -> str:
    try:
        with Path("/proc/cpuinfo").open(errors="replace") as lines:
            return next(
                (line.partition(":")[2].strip() for line in lines if line.startswith("model name")), ""
            )
    except OSError:
        return platform.processor()


def encode_plan(plan: Plan) -> dict[str, Any]:
    """Turn a plan into data that JSON can hold."""
    layout, trace, context = plan.layout, plan.layout.trace, plan.context
    numbers = {var: number for number, var in enumerate(defined(plan.function.body))}
    kinds = list(dict.fromkeys(item for seen in trace.footprints.values() for item in seen))
    kind_numbers = {footprint: number for number, footprint in enumerate(kinds)}

    def allocation(item: Allocation) -> tuple[Any, ...]:
        instruction, nth, size, var, *rest = _FIELDS_OF_ALLOCATION(item)
        return instruction, nth, size, var and numbers.get(var), *rest

    return {
        "function": encode_function(plan.function),
        "slots": [[allocation(slot.allocation), slot.block, slot.offset] for slot in layout.placed],
        "handed_over": list(map(allocation, trace.handed_over)),
        "kinds": list(map(astuple, kinds)),
        "footprints": [[at, [kind_numbers[item] for item in seen]] for at, seen in trace.footprints.items()],
        "ticks": trace.ticks,
        "block_sizes": layout.block_sizes,
        "no_arena": layout.no_arena,
        "eager": [plan.eager.kinds, plan.eager.levels, plan.eager.malloc_bytes],
        "slowdown": plan.slowdown,
        "decisions": plan.decisions and [astuple(plan.decisions.policy), *plan.decisions[1:]],
        "sizes": plan.sizes,
        "budget": plan.budget,
        "context": [context.resident, context.assumptions, context.notes],
    }


def decode_plan(data: dict[str, Any], function: Function, variables: list[Var]) -> Plan:
    """Rebuild a plan and verify it. `variables` are the function's, as `encode_plan` numbered them."""
    layout = _decode_layout(data, function, variables)
    _check_bounds(layout)
    verify(function, layout)
    (kinds, levels, malloc_bytes), (resident, assumptions, notes) = data["eager"], data["context"]
    eager = EagerUse(decode_values(kinds), tuple(map(int, levels)), int(malloc_bytes))
    context = Context(decode_values(resident), tuple(assumptions), tuple(notes))
    sizes, slowdown = decode_values(data["sizes"]), float(data["slowdown"])
    return Plan(
        function,
        layout,
        sizes,
        eager,
        slowdown,
        data["budget"],
        context,
        decisions=_decode_decisions(data["decisions"]),
    )


def _decode_decisions(row: list[Any] | None) -> Decisions | None:
    if row is None:
        return None
    (method, *settings), *sizes = row
    return Decisions(Policy(Method(method), *settings), *map(int, sizes))


def decode_values(data: dict[str, Any]) -> dict[str, int]:
    """Read a JSON object whose values must be integers."""
    return {name: int(value) for name, value in data.items()}


def _decode_layout(data: dict[str, Any], function: Function, variables: list[Var]) -> Layout:
    def allocation(row: list[Any]) -> Allocation:
        instruction, nth, size, var, outside, end, *rest = row
        var = None if var is None else variables[var]
        return Allocation(instruction, nth, size, var, _decode_reason(outside), tuple(end), *rest)

    placed = tuple(Slot(allocation(item), int(block), int(offset)) for item, block, offset in data["slots"])
    kinds = list(map(_decode_footprint, data["kinds"]))
    trace = Trace(
        list(function.body.walk()),
        [slot.allocation for slot in placed],
        list(map(allocation, data["handed_over"])),
        {int(at): [kinds[number] for number in seen] for at, seen in data["footprints"]},
        list(map(int, data["ticks"])),
    )
    return Layout(trace, placed, tuple(map(int, data["block_sizes"])), str(data["no_arena"]))


def _decode_footprint(row: list[Any]) -> Footprint:
    def stored(view: Any, allocation: int | None, operands: list[int]) -> ResultStorage:
        if view is not None:
            view = replace(View(*view), shape=tuple(view[1]), strides=tuple(view[2]))
        return ResultStorage(view, allocation, tuple(operands))

    events, results, hidden, unmeasured = row
    return Footprint(
        tuple(events), tuple(stored(*item) for item in results), hidden, _decode_reason(unmeasured)
    )


def _decode_reason(text: str | None) -> HeapReason | None:
    return HeapReason(text) if text else None


def _check_bounds(layout: Layout) -> None:
    """The allocator takes these numbers on trust."""
    sizes = layout.block_sizes
    if not sizes or not all(0 <= size < 1 << 62 for size in sizes):
        raise ProgramError("the plan is wrong: a block has an impossible size")
    for slot in (slot for slot in layout.placed if slot.block != HEAP):
        start = 0 if slot.offset == WHOLE and slot.block != ARENA else slot.offset
        if not (0 <= slot.block < len(sizes) and 0 <= start <= start + slot.size <= sizes[slot.block]):
            raise ProgramError("the plan is wrong: a buffer lies outside its block")
