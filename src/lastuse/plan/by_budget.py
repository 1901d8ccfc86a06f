"""Planning under a budget: the fastest plan that fits, or else a refusal.

The search works on models of scratch. Its answer is then traced with real kernels and packed, and if that
comes out over the budget, the search runs again with what it has learnt and a lower limit.
"""

from __future__ import annotations

import logging
from dataclasses import replace

from lastuse.errors import BudgetError
from lastuse.plan.attempts import Attempt, enough_slowdown, next_limit
from lastuse.plan.no_fit import explain_no_fit
from lastuse.plan.plan import Plan
from lastuse.plan.policies import (
    AS_CHECKPOINTING,
    AS_THE_NET,
    FOR_A_BUDGET,
    FOR_A_FIRST_LOOK,
    FOR_A_REFUSAL,
    FOR_A_TRY,
    MOST_FOR_A_BUDGET,
    WITHOUT_ARENA,
    SearchEffort,
    Slowdown,
)
from lastuse.plan.search import Goal, Search, Solution
from lastuse.plan.smallest import Smallest
from lastuse.plan.task import Task, timed

_log = logging.getLogger(__name__)

_NEAR = 8  # a program whose temporaries are within this ratio of another's keeps that one's policy
_HOPELESS = 2  # a budget is not searched for any further if the smallest plan takes this many times as much
_MOST_UNFUSED = 3  # solutions that are tried again without native kernels


def plan_in_budget(task: Task, search: Search, budget: int) -> Plan:
    """Return the fastest plan found that fits, or raise `BudgetError` with a budget that would work."""
    if task.options.is_optional:
        if plan := _within(task, search, budget, FOR_A_TRY, slowdown=AS_THE_NET):
            return plan
        needed = max(task.eager.peak_bytes, 2 * budget)  # what the call takes as it is written
        raise BudgetError("a brief search has found no plan that fits", needed)
    if plan := _within(task, search, budget, FOR_A_BUDGET, at_first=FOR_A_FIRST_LOOK):
        return plan
    task.operators.forget()
    smallest = Smallest(task, MOST_FOR_A_BUDGET, FOR_A_REFUSAL)
    if smallest.solution.peak <= _HOPELESS * budget and (plan := _at_any_cost(task, search, budget)):
        return plan
    plan = smallest.plan(budget)
    if plan.peak_bytes > budget:
        raise BudgetError(explain_no_fit(plan, task.operators, budget, task.options), plan.peak_bytes)
    return plan


def _at_any_cost(task: Task, search: Search, budget: int) -> Plan | None:
    """Search with every policy, and then without an arena if values cross a cut and would lie beside it."""
    if plan := _within(task, search, budget, FOR_A_BUDGET):
        return plan
    if search.saves_beside_arena:
        return _within(task, task.search(has_arena=False), budget, FOR_A_TRY)
    return None


def _within(
    task: Task,
    search: Search,
    budget: int,
    effort: SearchEffort,
    at_first: SearchEffort | None = None,
    slowdown: Slowdown = MOST_FOR_A_BUDGET,
) -> Plan | None:
    """The fastest plan found that fits, with an arena or not. `at_first` is the first attempt's effort."""
    earlier, is_near = task.options.decisions, task.inherited(search, _NEAR) is not None
    favourite, miss = (earlier.policy, earlier.unmodelled_bytes) if earlier else (None, 0)
    began, seconds = task.estimator.work, search.start.seconds
    attempts: list[Attempt] = []
    missed: list[Solution] = []
    best: Plan | None = None
    while (limit := next_limit(attempts, budget, search.result_bytes, miss)) is not None:
        if best and task.estimator.work - began > effort.total * (2 if best.layout.no_arena else 1):
            break
        enough = AS_CHECKPOINTING if is_near and not attempts else Slowdown(enough_slowdown(attempts))
        goal = Goal(limit, slowdown.of(seconds), enough.of(seconds), favourite)
        with timed("search"):
            solution = search.fastest(goal, effort if attempts else at_first or effort)
        if solution is None:
            _log.info("attempt %d: nothing found under a limit of %d bytes", len(attempts) + 1, limit)
            if not attempts or not attempts[-1].is_repeated:
                break
            # A correction holds for every call of its line, and can overshoot. Lower the limit instead.
            attempts[-1] = replace(attempts[-1], corrected_scratch=False)
            task.operators.forget()
            search = task.search(search.means.arena)
            continue
        plan, attempt = _attempt(task, search, solution, budget, limit, len(attempts) + 1)
        attempts.append(attempt)
        favourite, best = solution.policy or favourite, _faster(best, plan, budget)
        missed = [] if any(item.fits for item in attempts) else [*missed, solution][:_MOST_UNFUSED]
        del plan  # it is large
        if attempt.is_repeated:
            search = task.search(search.means.arena)
    # A native kernel can take more scratch than ATen's, so those go before the arena does.
    for solution in missed if task.options.native else ():
        if best and task.estimator.work - began > effort.total:
            break
        plan, packed_bytes = task.realise(search, solution, budget, fusing=False)
        _log.info("without native kernels: packed %d bytes", packed_bytes)
        if packed_bytes <= budget:
            return _faster(best, plan, budget)
    return best


def _attempt(
    task: Task, search: Search, solution: Solution, budget: int, limit: int, number: int
) -> tuple[Plan, Attempt]:
    corrections = task.operators.corrections
    plan, packed_bytes = task.realise(search, solution, budget)
    is_corrected = packed_bytes > budget and task.operators.corrections != corrections
    attempt = Attempt(
        number=number,
        limit_bytes=limit,
        modelled_bytes=solution.peak,
        packed_bytes=packed_bytes,
        slowdown=plan.slowdown,
        fits=packed_bytes <= budget,
        corrected_scratch=is_corrected and search.peak_of(solution.block) > limit,
    )
    _log.info("%s", attempt)
    return plan, attempt


def _faster(best: Plan | None, plan: Plan, budget: int) -> Plan | None:
    """Return the faster of two plans, of those that fit in the budget."""

    def slowdown(item: Plan) -> float:
        return item.slowdown * (WITHOUT_ARENA if item.layout.no_arena else 1)

    return min(
        (item for item in (best, plan) if item and item.peak_bytes <= budget), key=slowdown, default=None
    )
