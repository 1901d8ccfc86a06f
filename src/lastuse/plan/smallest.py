"""The search for the smallest plan, which `budget="min"` asks for and a refusal names."""

from __future__ import annotations

from dataclasses import replace

from lastuse.plan.layout import on_heap
from lastuse.plan.plan import Plan
from lastuse.plan.policies import SearchEffort, Slowdown
from lastuse.plan.task import ABOUT, ARENA_TOO_LARGE, Task, timed

_ROUNDS = 2  # the second knows the scratch that the first has measured


class Smallest:
    """The search for the least memory. `solution` is what it finds by the models of scratch alone."""

    def __init__(self, task: Task, slowdown: Slowdown, effort: SearchEffort) -> None:
        self._task, self._slowdown, self._effort = task, slowdown, effort
        self._search = task.search(has_arena=False)
        with timed("search"):
            self.solution = self._search.leanest(slowdown.of(self._search.start.seconds), effort)

    def plan(self, budget: int | None = None) -> Plan:
        """Return the smallest plan found, or the first that fits in `budget`.

        A refusal names its peak, which must then work as a budget. So the solutions that are tried here do
        not depend on the budget. Their peaks do, since a probe may have been stopped, but a higher budget
        only lowers them, unless the kernel's scratch then joins the arena. So a plan without one is tried.
        """
        task, plans = self._task, list[Plan]()
        task.operators.forget(repeatably=budget is not None)
        for number in range(_ROUNDS):
            found = Smallest(task, self._slowdown, self._effort) if number else self
            corrections, about = task.operators.corrections, int(ABOUT * found.solution.peak)
            plan = task.realise(found._search, found.solution, about).plan
            if budget is not None and budget < plan.peak_bytes:
                heap = on_heap(plan.layout.trace, ARENA_TOO_LARGE)
                plan = replace(plan, layout=heap) if heap.peak_bytes <= budget else plan
            plans.append(plan)
            if plan.peak_bytes <= (budget or 0) or task.operators.corrections == corrections:
                break
            if found._search.peak_of(found.solution.block) <= about:
                break
        return min(plans, key=lambda plan: plan.peak_bytes)
