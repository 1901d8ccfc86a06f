"""The summary of a plan as plain data, from which every view of it is made."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from lastuse.analysis.profile import bytes_of, iteration, loop_bounds
from lastuse.ir.nodes import Block, Op
from lastuse.ir.sizes import Sizes
from lastuse.plan.layout import ARENA, HEAP, WHOLE, Slot

if TYPE_CHECKING:
    from lastuse.plan.plan import Plan


def summary(plan: Plan) -> dict[str, Any]:
    """Collect the facts of a plan in a dict."""
    layout = plan.layout
    kernels = [op for op in layout.trace.instructions if op.is_kernel]
    inside = [slot for slot in layout.placed if slot.block != HEAP and slot.offset != WHOLE]
    return {
        "peak_bytes": plan.peak_bytes,
        "arena_bytes": plan.arena_bytes,
        "lower_bound_bytes": plan.lower_bound_bytes,
        "eager_bytes": plan.eager_bytes,
        "resident_bytes": plan.resident_bytes,
        "budget": plan.budget,
        "breakdown": plan.breakdown,
        "modelled_slowdown": round(plan.slowdown, 3),
        "operations": len(kernels),
        "in_place": sum(map(_is_in_place, kernels)),
        "recomputed": sum(any(var.recomputed for var in op.results) for op in kernels),
        "buffers": len(inside),
        "buffer_bytes": sum(slot.size for slot in inside),
        "buffers_sharing": _sharing([slot for slot in inside if slot.block == ARENA]),
        "no_arena": layout.no_arena,
        "loops": list(_loops(plan.function.body, plan.sizes, 0)),
        "outside": _outside(plan),
        "alive_at_peak": [describe(plan, slot) for slot in layout.alive_at_peak()],
        "unread": plan.unread,
        "assumptions": plan.assumptions,
        "notes": list(plan.context.notes),
        "process": _process(plan) if plan.process.limit_bytes or plan.process.stored else None,
    }


def _process(plan: Plan) -> dict[str, Any]:
    """Summarise the process.

    Only a plan with a limit or stores has this, so that others' summaries repeat.
    """
    process, pinned = plan.process, set(plan.process.pinned)
    return {
        "limit_bytes": process.limit_bytes,
        "memory_bytes": plan.memory_bytes,
        "breakdown": plan.process_breakdown,
        "stored_bytes": sum(map(process.bytes_in_file, process.stored)),
        "fetched_bytes": plan.fetched_bytes,
        "spilled_bytes": plan.spilled_bytes,
        "disk_rate": process.disk_rate,
        "reads": [
            {
                "name": read.input.name,
                "bytes": read.bytes,
                "module": read.op.source.module,
                "source": str(read.op.source),
                "pinned": read.input in pinned,
                "sparse": read.is_sparse,
            }
            for read in process.traffic.reads
        ],
    }


def to_json(plan: Plan) -> str:
    """Format a plan's summary as JSON."""
    return json.dumps(summary(plan))


def describe(plan: Plan, slot: Slot) -> dict[str, Any]:
    """Collect the facts of one buffer: its name, size, operator and source line."""
    item = slot.allocation
    op = plan.layout.trace.instructions[item.instruction]
    name = item.var.name if item.var else "scratch"
    return {
        "name": name,
        "bytes": item.size,
        "operator": op.name,
        "module": op.source.module,
        "source": str(op.source),
    }


def _is_in_place(op: Op) -> bool:
    return bool(op.results) and (
        (op.name.split(".")[1].endswith("_") and "__" not in op.name) or "grad_input" in op.kwargs
    )


def _sharing(slots: list[Slot]) -> int:
    """How many of the buffers have a byte in common with another."""
    shared: set[int] = set()
    end, owner = 0, -1
    for number, slot in enumerate(sorted(slots, key=lambda slot: slot.offset)):
        if slot.offset < end:
            shared.update((number, owner))
        end, owner = max((end, owner), (slot.offset + slot.size, number))
    return len(shared)


def _outside(plan: Plan) -> list[dict[str, Any]]:
    groups: dict[str, list[Slot]] = {}
    for slot in plan.layout.placed:
        if slot.allocation.outside:
            groups.setdefault(slot.allocation.why_outside, []).append(slot)
    return [
        {
            "why": why,
            "count": len(slots),
            "bytes": sum(slot.size for slot in slots),
            "names": [describe(plan, slot)["name"] for slot in sorted(slots, key=lambda slot: -slot.size)],
        }
        for why, slots in groups.items()
    ]


def _loops(block: Block, sizes: Sizes, depth: int) -> Iterator[dict[str, Any]]:
    for op in block.ops:
        inner = sizes
        if op.name == "for":
            extent, step = loop_bounds(op, sizes)
            inner = iteration(op, sizes, min(step, extent))
            yield {
                "depth": depth,
                "extent": extent,
                "step": step,
                **_contents(op, inner, extent / min(step, extent)),
            }
        for nested in op.blocks:
            yield from _loops(nested, inner, depth + (op.name == "for"))


def _all_equal(names: tuple[str, ...]) -> bool:
    return len(set(names)) == 1


def _contents(loop: Op, sizes: Sizes, trips: float) -> dict[str, Any]:
    """Where a loop lies in the model, and the largest value that it keeps from being whole."""
    body = loop.blocks[0]
    weights: Counter[Op] = Counter()
    for op in body.ops:
        if op.is_kernel and op.name.split(".")[1] not in ("narrow", "reshape", "permute", "expand", "view"):
            weights[op] = sum(bytes_of(var, sizes) for var in op.results)
    largest, size = weights.most_common(1)[0] if weights else (loop, 0)
    paths = [op.source.module.split(".") for op in body.walk() if op.is_kernel and op.source.module]
    return {
        "operations": sum(op.is_kernel for op in body.walk()),
        "module": ".".join(names[0] for names in takewhile(_all_equal, zip(*paths, strict=False))),
        "largest": largest.name,
        "source": str(largest.source),
        "tile_bytes": size,
        "whole_bytes": int(size * trips),
    }
