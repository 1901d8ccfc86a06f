"""The message for a budget that no plan fits."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter

from lastuse.ir.devices import HOST_SPACE
from lastuse.ir.nodes import Op
from lastuse.ir.operators import HeapReason, Operators
from lastuse.plan.layout import Layout
from lastuse.plan.options import Options
from lastuse.plan.plan import Plan
from lastuse.support.units import format_bytes

_MOST_LINES = 8
_NOTABLE_PARTS = 8  # a tensor below one such part of the peak is not what keeps it high


def explain_no_fit(plan: Plan, operators: Operators, budget: int, options: Options) -> str:
    """Explain why the smallest plan exceeds a budget, and list what is alive at its peak."""
    result_bytes = plan.layout.live_bytes[plan.layout.trace.ticks[-1]]
    room = format_bytes(budget) if budget >= 0 else "a budget that other tensors have used up"
    lines = [
        f"no plan fits in {room}; the smallest found needs {format_bytes(plan.peak_bytes)} "
        f"(budget={plan.peak_bytes})."
    ]
    if result_bytes > budget:
        lines.append(_too_large_results(plan, result_bytes, is_limited=options.has_store))
    elif options.exact:
        lines.append("exact=True rules out tiling, which is where most savings come from.")
    if not options.exact:
        lacking = {op.name: op for op in _around_peak(plan.layout) if operators.lacks_rule(op)}
        lines += [
            f"{name} has no tiling rule, so its tensors stay whole: {op.source}"
            for name, op in lacking.items()
        ]
    lines.append("Alive at that peak:")
    alive = _alive(plan.layout).most_common(_MOST_LINES)
    lines += [f"  {format_bytes(size):>10}  {name}  {line}" for (line, name), size in alive if size]
    return "\n".join(lines)


def _too_large_results(plan: Plan, result_bytes: int, is_limited: bool) -> str:
    """Say that the results exceed the budget, and name `memory=` where it could move some out of memory."""
    trains = bool(plan.breakdown["gradients"])
    what = "results and new gradients" if trains else "results"
    text = f"The {what} alone take {format_bytes(result_bytes)}, and no plan can shrink those."
    if is_limited:
        return text
    movable = "gradients" if trains else "results and caches"
    return f"{text} With memory= in place of budget=, {movable} that do not fit can leave memory."


def _peak_instruction(layout: Layout) -> int:
    moment = layout.live_bytes.index(max(layout.live_bytes))
    return min(bisect_right(layout.trace.ticks, moment), len(layout.trace.instructions)) - 1


def _alive(layout: Layout) -> Counter[tuple[str, str]]:
    """The bytes at the peak, by line and operator."""
    trace, by_line = layout.trace, Counter[tuple[str, str]]()
    for slot in layout.alive_at_peak():
        op = trace.instructions[slot.allocation.instruction]
        by_line[str(op.source), op.name + ("" if slot.allocation.var else " (scratch)")] += slot.size
    running = _peak_instruction(layout)
    if running in trace.footprints and layout.space == HOST_SPACE:
        op = trace.instructions[running]
        by_line[str(op.source), f"{op.name} (scratch)"] += max(
            item.hidden for item in trace.footprints[running]
        )
    return by_line


def _around_peak(layout: Layout) -> list[Op]:
    """The kernel that runs at the peak, and those that make or last read its large temporaries."""
    ops, positions = layout.trace.instructions, [_peak_instruction(layout)]
    for slot in layout.alive_at_peak():
        allocation = slot.allocation
        if allocation.outside is not HeapReason.RESULT and slot.size * _NOTABLE_PARTS >= layout.peak_bytes:
            positions += [allocation.instruction, allocation.end[0] - 1] if allocation.var else []
    return [ops[at] for at in positions if at >= 0 and ops[at].is_kernel]
