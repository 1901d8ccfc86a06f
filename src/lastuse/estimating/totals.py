"""An estimate as plain data, and the largest batches that fit."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from lastuse.estimating.answer import Estimate
from lastuse.estimating.batches import batch_of, largest_batch, with_batch
from lastuse.estimating.question import Question

_SLACK = 0.03  # a plan takes seconds, so lastuse's largest batch is found to within this share


def totals(plan: Estimate) -> dict[str, Any]:
    def side(breakdown: Mapping[str, int], overhead: int, total: int) -> dict[str, Any]:
        return {
            "resident": dict(plan.context.resident),
            "working": {kind: size for kind, size in breakdown.items() if kind not in plan.context.resident},
            "overhead_bytes": overhead,
            "process_bytes": total,
        }

    return {
        "peak_bytes": plan.peak_bytes,
        "eager_bytes": plan.eager_bytes,
        "resident_bytes": plan.resident_bytes,
        "eager": side(plan.eager_breakdown, plan.eager_overhead_bytes, plan.eager_process_bytes),
        "lastuse": side(plan.breakdown, plan.overhead_bytes, plan.process_bytes),
        "modelled_slowdown": round(plan.slowdown, 3),
        "assumptions": plan.assumptions,
        "notes": list(plan.context.notes),
    }


def largest_batches(question: Question, limit: int) -> dict[str, int]:
    """For the whole process to fit in `limit`. Lastuse's is for `budget="min"`."""
    plan, arguments = question.plan, (question.args, question.kwargs)
    fixed = plan.resident_bytes - plan.context.resident["inputs"]

    @cache
    def asked(batch: int) -> Question:
        args, kwargs = with_batch(arguments, batch)
        return replace(question, args=args, kwargs=kwargs, budget="min")

    def eager_needs(batch: int) -> int:
        context, use = asked(batch).eager
        return context.resident["inputs"] + use.peak_bytes

    def planned_needs(batch: int) -> int:
        return asked(batch).plan.context.resident["inputs"] + asked(batch).plan.peak_bytes

    room = limit - fixed - plan.eager_overhead_bytes
    eager = largest_batch(eager_needs, room, batch_of(arguments)) if room > 0 else 0
    room = limit - fixed - plan.overhead_bytes
    return {"eager": eager, "lastuse": largest_batch(planned_needs, room, eager, _SLACK) if room > 0 else 0}
