"""The plan without a budget: the least memory in unnoticed time."""

from __future__ import annotations

from dataclasses import replace

from lastuse.plan.plan import Plan
from lastuse.plan.policies import FOR_HALF, FOR_NO_BUDGET, UNNOTICED, WITHOUT_ARENA
from lastuse.plan.search import Goal, Search, Solution
from lastuse.plan.task import Task, timed

_MODELLED_SHARE = 0.94  # of a plan's bytes, which measured scratch and packing add to
_SLACK = 1.03  # tiles at other sizes do not come out at quite the same share
_NEAR = 2  # a program whose temporaries are within this ratio of another's takes over its decisions
_TRIES_FOR_HALF = 3
_SMALL_ARENA = 16 << 20
_NEGLIGIBLE = 1 / 32  # of the inputs' bytes


def plan_by_default(task: Task, search: Search) -> Plan:
    """It goes on to half of eager's memory, if the arena wins back the time that this takes."""
    if _is_lean(task, search):
        return _unbudgeted(task, search, search.start)
    unnoticed, half = UNNOTICED.of(search.start.seconds), task.eager.peak_bytes // 2
    if solution := _as_before(task, search, unnoticed * WITHOUT_ARENA):
        return replace(_unbudgeted(task, search, solution), decisions=task.options.decisions)
    with timed("search"):
        solution = search.leanest(unnoticed, FOR_NO_BUDGET)
    limit, plans = int(_MODELLED_SHARE * half), list[Plan]()
    while search.means.arena and len(plans) < _TRIES_FOR_HALF:
        with timed("search"):
            goal = Goal(limit, unnoticed * WITHOUT_ARENA, favourite=solution.policy)
            smaller = solution if solution.peak <= limit else search.fastest(goal, FOR_HALF)
        if smaller is None:
            break
        plans.append(_unbudgeted(task, search, solution := smaller))
        if plans[-1].peak_bytes <= half:
            break
        limit = solution.peak - (plans[-1].peak_bytes - half) - half // 64
    return min(plans or [_unbudgeted(task, search, solution)], key=lambda plan: plan.peak_bytes)


def _as_before(task: Task, search: Search, most_seconds: float) -> Solution | None:
    """By an earlier plan's policy, to the same share of the temporaries."""
    if (earlier := task.inherited(search, _NEAR)) is None:
        return None
    share = _SLACK * earlier.bytes_after / max(earlier.bytes_before, 1)
    limit = search.result_bytes + int(share * (search.start.peak - search.result_bytes))
    return search.fastest(Goal(limit, most_seconds, most_seconds, earlier.policy), FOR_NO_BUDGET)


def _is_lean(task: Task, search: Search) -> bool:
    """Whether the temporaries are so few beside the inputs that nobody would wait for a search."""
    inputs = sum(task.operators.held_bytes(var, task.sizes) for var in task.function.body.params)
    return search.start.peak - search.result_bytes <= min(_SMALL_ARENA, inputs * _NEGLIGIBLE)


def _unbudgeted(task: Task, search: Search, solution: Solution) -> Plan:
    """Beside large results, such as a cache, the arena must not take back much of what was saved."""
    allowance = max((task.eager.peak_bytes - solution.peak) // 3, _SMALL_ARENA)
    return task.realise(search, solution, min(solution.peak + allowance, task.eager.peak_bytes)).plan
