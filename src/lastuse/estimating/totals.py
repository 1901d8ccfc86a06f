"""An estimate as plain data: bytes by kind for eager and for lastuse, and the whole process."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from lastuse.estimating.batches import batch_of, largest_batch, with_batch
from lastuse.estimating.question import Question
from lastuse.frontends.trees import Flattened
from lastuse.measuring.memory import is_supported, settle

_SLACK = 0.03  # a plan takes seconds, so lastuse's largest batch is found to within this share


def totals(question: Question, bare_bytes: int) -> dict[str, Any]:
    """Python and its libraries are measured in this process: before planning for eager, after for lastuse.

    `bare_bytes` is what `process_bytes` gave before the model was made.
    """
    before = _overhead(question, bare_bytes)
    plan = question.plan
    resident = plan.context.resident
    working = {kind: size for kind, size in plan.breakdown.items() if kind not in resident}
    return {
        "peak_bytes": plan.peak_bytes,
        "eager_bytes": plan.eager_bytes,
        "resident_bytes": plan.resident_bytes,
        "eager": _side(resident, plan.eager.kinds, before),
        "lastuse": _side(resident, working, _overhead(question, before)),
        "modelled_slowdown": round(plan.slowdown, 3),
        "assumptions": plan.assumptions,
        "notes": list(plan.context.notes),
    }


def _side(resident: Mapping[str, int], working: Mapping[str, int], overhead: int) -> dict[str, Any]:
    return {
        "resident": dict(resident),
        "working": dict(working),
        "overhead_bytes": overhead,
        "process_bytes": sum(resident.values()) + sum(working.values()) + overhead,
    }


def process_bytes() -> int:
    """Resident now; where that cannot be told, the most so far."""
    if is_supported():
        return settle()
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _overhead(question: Question, least: int) -> int:
    """The resident bytes of this process that are not the model's tensors."""
    tensors = Flattened((question.args, question.kwargs)).leaves
    if isinstance(question.model, torch.nn.Module):
        tensors += [*question.model.parameters(), *question.model.buffers()]
    real = sum(tensor.nbytes for tensor in tensors if tensor.is_cpu)
    # Weights that are mapped from a file but not read yet would make the difference too small.
    return max(process_bytes() - real, least)


def largest_batches(question: Question, limit: int, overheads: Mapping[str, int]) -> dict[str, int]:
    """For the whole process to fit in `limit`. Lastuse's is for `budget="min"`."""

    @cache
    def asked(batch: int) -> Question:
        args, kwargs = with_batch((question.args, question.kwargs), batch)
        return replace(question, args=args, kwargs=kwargs, budget="min")

    def eager_needs(batch: int) -> int:
        context, use = asked(batch).eager
        return sum(context.resident.values()) + use.peak_bytes

    def planned_needs(batch: int) -> int:
        return asked(batch).plan.resident_bytes + asked(batch).plan.peak_bytes

    resident = question.plan.context.resident
    fixed = sum(resident.values()) - resident["inputs"]
    rooms = {side: limit - overhead - fixed for side, overhead in overheads.items()}
    eager = planned = 0
    if rooms["eager"] > 0:
        start = batch_of((question.args, question.kwargs))
        eager = largest_batch(lambda batch: eager_needs(batch) - fixed, rooms["eager"], start)
    if rooms["lastuse"] > 0:
        planned = largest_batch(lambda batch: planned_needs(batch) - fixed, rooms["lastuse"], eager, _SLACK)
    return {"eager": eager, "lastuse": planned}
