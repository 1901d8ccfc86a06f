"""An estimate as plain data, and the largest batches that fit."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from lastuse.estimating.answer import Estimate
from lastuse.estimating.batches import batch_of, largest_batch, with_batch
from lastuse.estimating.question import Question

_SLACK = 0.03  # a plan takes seconds, so lastuse's largest batch is found to within this share


def totals(plans: Sequence[Estimate], calls: int = 1) -> dict[str, Any]:
    """Summarise the estimates of a job as JSON data.

    The first of its `calls` has the first plan, and the others are counted at the last plan.
    """
    eager = max(plans, key=lambda plan: sum(plan.eager_breakdown.values()))
    plan = max(plans, key=lambda plan: plan.resident_bytes + plan.peak_bytes)
    resident = dict(plan.context.resident)
    if plan.process.pinned:
        resident["pinned weights"] = plan.process.pinned_bytes
    return {
        "peak_bytes": plan.peak_bytes,
        "eager_bytes": eager.eager_bytes,
        "resident_bytes": plan.resident_bytes,
        "memory_bytes": plan.memory_bytes,
        "stored_bytes": sum(map(plan.process.bytes_in_file, plan.process.stored)),
        "fetched_bytes": plans[0].fetched_bytes + (calls - 1) * plans[-1].fetched_bytes,
        "spilled_bytes": plan.spilled_bytes,
        "eager": {
            "resident": dict(eager.eager_resident),
            "working": dict(eager.eager.kinds),
            "overhead_bytes": eager.eager_overhead_bytes,
            "loading_bytes": eager.loading_bytes,
            "process_bytes": eager.eager_process_bytes,
        },
        "lastuse": {
            "resident": resident,
            "working": {kind: size for kind, size in plan.breakdown.items() if kind not in resident},
            "overhead_bytes": plan.overhead_bytes,
            "loading_bytes": plan.loading_bytes if plan.loads_weights else 0,
            "process_bytes": plan.process_bytes,
        },
        "modelled_slowdown": round(plan.slowdown, 3),
        "assumptions": plan.assumptions,
        "notes": list(plan.context.notes),
    }


def largest_batches(question: Question, limit: int) -> dict[str, int]:
    """Find the largest batch with which the whole process fits in `limit`, in eager and in lastuse.

    Lastuse's is for `budget="min"`.
    """
    plan, arguments = question.plan, (question.args, question.kwargs)
    fixed = plan.resident_bytes - plan.context.resident["inputs"]

    @cache
    def asked(batch: int) -> Question:
        args, kwargs = with_batch(arguments, batch)
        return replace(question, args=args, kwargs=kwargs, budget="min")

    def eager_needs(batch: int) -> int:
        context, use = asked(batch).eager
        more_holes = max(use.malloc_bytes - plan.eager.malloc_bytes, 0)  # than the overhead has
        return context.resident["inputs"] + use.peak_bytes + more_holes

    def planned_needs(batch: int) -> int:
        return asked(batch).plan.context.resident["inputs"] + asked(batch).plan.peak_bytes

    room = limit - fixed - plan.eager_overhead_bytes
    eager = largest_batch(eager_needs, room, batch_of(arguments)) if room > 0 else 0
    room = limit - fixed - plan.overhead_bytes
    return {"eager": eager, "lastuse": largest_batch(planned_needs, room, eager, _SLACK) if room > 0 else 0}
