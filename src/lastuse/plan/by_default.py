"""Planning without a budget: the least memory that costs little time."""

from __future__ import annotations

from dataclasses import replace

from lastuse.plan.plan import Plan
from lastuse.plan.policies import (
    BY_DEFAULT,
    FOR_A_SHARE,
    FOR_ANY_SAVING,
    FOR_LESS_THAN_HALF,
    FOR_NO_BUDGET,
    Decisions,
)
from lastuse.plan.search import Goal, Search, Solution
from lastuse.plan.task import Task, timed

_MODELLED_SHARE = 0.94  # of a plan's bytes, which measured scratch and packing add to
_SLACK = 1.03  # tiles at other sizes do not come out at quite the same share
_NEAR = 2  # a program whose temporaries are within this ratio of another's takes over its decisions
_TRAINING_SHARE = 0.4  # of eager's memory
_SPOILING = 0.15  # scratch beyond the model's, as a share of eager's memory
_TRIES_FOR_A_SHARE = 3
_SMALL_ARENA = 16 << 20
_NEGLIGIBLE = 1 / 32  # of the inputs' bytes


def plan_by_default(task: Task, search: Search) -> Plan:
    """Return the plan for a call without a budget.

    Where the kernels' real scratch spoils a plan, the search runs again with the corrected model. The program
    as it was captured then competes too, so that no rewrite takes a plan over eager's memory.
    """
    if _is_lean(task, search):
        return _unbudgeted(task, search, search.start)
    corrections = task.operators.corrections
    plan = _searched(task, search)
    if plan.decisions is None:
        return plan
    is_surprised = task.operators.corrections > corrections and _is_spoilt(plan, plan.decisions)
    if not is_surprised and plan.peak_bytes <= task.eager.peak_bytes:
        return plan
    search = task.search(search.means.arena)
    plans = (_unbudgeted(task, search, search.start), _searched(task, search), plan)
    return min(plans, key=lambda plan: plan.peak_bytes)


def _is_spoilt(plan: Plan, decisions: Decisions) -> bool:
    """Whether the bytes that the search did not foresee are many, or are what takes a plan over half."""
    unforeseen, over_half = decisions.unmodelled_bytes, plan.peak_bytes - plan.eager.peak_bytes // 2
    return unforeseen > _SPOILING * plan.eager.peak_bytes or 0 < over_half <= unforeseen


def _searched(task: Task, search: Search) -> Plan:
    """Find the least memory at a negligible slowdown, then aim at half of eager's if there is an arena.

    Values that are saved for backward lie beside the arena, so half may be in reach only without one.
    """
    seconds, eager_bytes = search.start.seconds, task.eager.peak_bytes
    if solution := _as_before(task, search, BY_DEFAULT.of(seconds)):
        return replace(_unbudgeted(task, search, solution), decisions=task.options.decisions)
    with timed("search"):
        solution = search.leanest(FOR_ANY_SAVING.of(seconds), FOR_NO_BUDGET)
    if not search.means.arena:
        return _unbudgeted(task, search, solution)
    half = Goal(eager_bytes // 2, BY_DEFAULT.of(seconds))
    plan = _with_arena(task, search, solution, half)
    if search.result_bytes < half.limit < plan.peak_bytes and search.saves_beside_arena:
        plain = task.search(has_arena=False)
        if halved := _reaching(plain, plain.start, half):
            return min(plan, task.realise(plain, halved, half.limit).plan, key=lambda plan: plan.peak_bytes)
    return plan


def _with_arena(task: Task, search: Search, solution: Solution, half: Goal) -> Plan:
    """Aim at half of eager's memory, since the arena wins back the time that this takes.

    Training then aims lower still, or where half is out of reach, midway to that.
    """
    seconds, eager_bytes = search.start.seconds, task.eager.peak_bytes
    halved = _reaching(search, solution, half)
    if search.trains and eager_bytes > _SMALL_ARENA:
        if halved:
            goal = Goal(int(_TRAINING_SHARE * eager_bytes), FOR_LESS_THAN_HALF.of(seconds))
        else:  # it may add no larger a share of time than it saves of memory
            midway = (half.limit + solution.peak) // 2
            goal = Goal(midway, min(half.most_seconds, FOR_ANY_SAVING.of(seconds) * solution.peak / midway))
        if smaller := _reaching(search, halved or solution, goal):
            return _packed_within(task, search, smaller, goal)
    return _packed_within(task, search, halved, half) if halved else _unbudgeted(task, search, solution)


def _reaching(search: Search, solution: Solution, goal: Goal, limit: int | None = None) -> Solution | None:
    """Return `solution` or the fastest other under `limit`, which by default leaves room for packing."""
    limit = int(_MODELLED_SHARE * goal.limit) if limit is None else limit
    if solution.peak <= limit:
        return solution
    with timed("search"):
        return search.fastest(goal._replace(limit=limit, favourite=solution.policy), FOR_A_SHARE)


def _packed_within(task: Task, search: Search, solution: Solution, goal: Goal) -> Plan:
    """The smallest of a few plans, each of which aims lower by what the last one was over the goal."""
    plans = [_unbudgeted(task, search, solution)]
    while (excess := plans[-1].peak_bytes - goal.limit) > 0 and len(plans) < _TRIES_FOR_A_SHARE:
        if (smaller := _reaching(search, solution, goal, solution.peak - excess - goal.limit // 64)) is None:
            break
        plans.append(_unbudgeted(task, search, solution := smaller))
    return min(plans, key=lambda plan: plan.peak_bytes)


def _as_before(task: Task, search: Search, most_seconds: float) -> Solution | None:
    """Apply an earlier plan's policy, aiming at the same share of the temporaries."""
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
    """Realise a solution, without an arena if that would take back much of what the search has saved."""
    allowance = max((task.eager.peak_bytes - solution.peak) // 3, _SMALL_ARENA)
    return task.realise(search, solution, min(solution.peak + allowance, task.eager.peak_bytes)).plan
