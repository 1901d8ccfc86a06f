"""A plan as one HTML page that loads nothing. The page's script reads the data as columns."""

from __future__ import annotations

import html
import os
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from lastuse.ir.nodes import Op, Var
from lastuse.ir.operators import Footprint
from lastuse.plan.layout import ARENA, HEAP, WHOLE, Slot
from lastuse.plan.trace import Trace
from lastuse.report.pages import render, write_page
from lastuse.report.summary import describe, summary

if TYPE_CHECKING:
    from lastuse.plan.plan import Plan

_Key = tuple[int, int]  # an instruction, and the rank of an allocation inside it


def write_html(plan: Plan, path: str | os.PathLike[str]) -> None:
    """Write a plan's page to a file."""
    write_page(path, _page(plan))


def inline_html(plan: Plan) -> str:
    """Wrap a plan's page in a frame, which keeps its styles and scripts apart from a notebook's."""
    style = "width: 100%; height: 960px; border: 0"
    page = html.escape(_page(plan))
    return f'<iframe title="Memory plan" sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'


def _page(plan: Plan) -> str:
    return render("plan.html", facts=summary(plan), resident=plan.context.resident, data=_data(plan))


def _data(plan: Plan) -> dict[str, Any]:
    layout, trace = plan.layout, plan.layout.trace
    readers, starts = _readers(trace), list(accumulate(layout.block_sizes, initial=0))
    items = [slot.allocation for slot in layout.placed]
    return {
        "buffers": {
            "label": [describe(plan, slot)["name"] for slot in layout.placed],
            "size": [item.size for item in items],
            "lower": [item.lower for item in items],
            "upper": [item.upper for item in items],
            "offset": [_address(slot, starts) for slot in layout.placed],
            "maker": [item.instruction for item in items],
            "readers": [readers.get((item.instruction, item.nth), []) for item in items],
            "kind": _interned([_kind(slot, trace) for slot in layout.placed]),
            "type": _interned([_type_text(item.var) for item in items]),
            "place": _interned([_place(slot, layout.no_arena) for slot in layout.placed]),
        },
        "instructions": {
            "tick": trace.ticks,
            "operator": _interned([op.name for op in trace.instructions]),
            "module": _interned([op.source.module for op in trace.instructions]),
            "source": _interned([str(op.source) for op in trace.instructions]),
        },
        "alive": layout.live_bytes[: max(trace.ticks[-1], 1)],
        "eager": plan.eager.levels,
        "lowerBound": plan.lower_bound_bytes,
    }


def _interned(texts: list[str]) -> dict[str, Any]:
    numbers: dict[str, int] = {}
    codes = [numbers.setdefault(text, len(numbers)) for text in texts]
    return {"texts": list(numbers), "codes": codes}


def _address(slot: Slot, starts: list[int]) -> int | None:
    """Return a slot's address in the drawing, where results that lend their memory lie above the arena."""
    return None if slot.block == HEAP else starts[slot.block] + max(slot.offset, 0)


def _kind(slot: Slot, trace: Trace) -> str:
    item = slot.allocation
    if trace.instructions[item.instruction].name == "lastuse.gradient":
        return "gradient"
    if item.end[0] == len(trace.instructions):
        return "result"
    if item.var is None:
        return "scratch"
    return "recomputed" if item.var.recomputed else "activation"


def _type_text(var: Var | None) -> str:
    if var is None or not hasattr(var.type, "shape"):
        return ""
    return f"{var.tensor.dtype}[{', '.join(map(str, var.tensor.shape))}]"


def _place(slot: Slot, no_arena: str) -> str:
    if slot.block == HEAP:
        return f"on the heap: {slot.allocation.why_outside or no_arena}"
    if slot.block == ARENA:
        return "in the arena"
    return (
        "on the heap, and lent out until it is made" if slot.offset == WHOLE else "in a result not yet made"
    )


def _readers(trace: Trace) -> dict[_Key, list[int]]:
    """The instructions that use each allocation, itself or through a view. Making a view is no use."""
    storage: dict[Var, set[_Key]] = {}
    branches: dict[Var, list[Any]] = {}  # what each arm gives for a result
    readers: dict[_Key, list[int]] = {}

    def held(var: Any) -> set[_Key]:
        return storage.get(var) or set().union(*(held(item) for item in branches.get(var, ())))

    for number, op in enumerate(trace.instructions):
        if op.blocks:
            for place, var in enumerate(op.results):
                branches[var] = [block.results[place] for block in op.blocks]
        if not (seen := trace.footprints.get(number)):
            continue
        for var, stored in zip(op.results, seen[0].results, strict=True):
            own = set() if stored.allocation is None else {(number, stored.allocation)}
            storage[var] = own.union(*(held(op.operands[place]) for place in stored.operands))
        if not _is_view(op, seen[0]):
            for key in set[_Key]().union(*map(held, op.operands)):
                readers.setdefault(key, []).append(number)
    return readers


def _is_view(op: Op, footprint: Footprint) -> bool:
    """Return whether a call returns its operand unchanged.

    One that writes it has a name or an `out=` to say so.
    """
    writes = op.name.split(".")[1].endswith("_") or not footprint.results or bool(op.kwargs)
    return not (writes or footprint.events) and all(stored.operands for stored in footprint.results)
