"""From a captured function to a verified Plan.

The search works on models of scratch. Its answer is then traced with real kernels and packed, and if that
comes out over the budget, the search runs again with what it has learnt and a lower limit.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from time import perf_counter
from typing import NamedTuple

from lastuse.analysis.aliases import aliases_in
from lastuse.analysis.profile import Estimator
from lastuse.errors import BudgetError, UsageError
from lastuse.ir.cut import find_cut
from lastuse.ir.devices import HOST_SPACE, bounded_spaces
from lastuse.ir.fetching import Stored
from lastuse.ir.nodes import Block, Function, Var
from lastuse.ir.operators import Operators
from lastuse.ir.sizes import Sizes
from lastuse.passes.fetch import fetch_weights
from lastuse.passes.native.freeze import freeze
from lastuse.passes.native.products import Native
from lastuse.passes.native.selection import use_native_kernels
from lastuse.passes.pipeline import finish, prepare
from lastuse.passes.stage import PassContext
from lastuse.plan.attempts import Attempt, enough_slowdown, next_limit
from lastuse.plan.eager import EagerUse, Recording, eager_use, undo_capture
from lastuse.plan.layout import Layout, in_arena, on_heap
from lastuse.plan.no_fit import explain_no_fit
from lastuse.plan.plan import Context, Plan
from lastuse.plan.policies import (
    AS_CHECKPOINTING,
    AS_THE_NET,
    BEARABLE,
    FOR_A_BUDGET,
    FOR_A_FIRST_LOOK,
    FOR_A_REFUSAL,
    FOR_A_TRY,
    FOR_HALF,
    FOR_NO_BUDGET,
    FOR_THE_LEAST,
    MINIMAL,
    MINIMAL_ON_GPU,
    UNNOTICED,
    WITHOUT_ARENA,
    Decisions,
    Effort,
    Slowdown,
)
from lastuse.plan.search import Goal, Means, Search, Solution
from lastuse.plan.trace import trace
from lastuse.plan.verifier import verify
from lastuse.support.collector import collecting_rarely
from lastuse.support.units import parse_bytes

_log = logging.getLogger(__name__)

_MODELLED_SHARE = 0.94  # of a plan's bytes, which measured scratch and packing add to
_ABOUT = 1.1  # peaks within this ratio count as alike
_SLACK = 1.03  # tiles at other sizes do not come out at quite the same share
# A program whose temporaries are within this ratio of another's takes over its decisions. Without a budget
# those include how far memory goes down, which changes more with the sizes.
_NEAR, _NEAR_BY_DEFAULT = 8, 2
_HOPELESS = 2  # a budget is not searched for any further if the smallest plan takes this many times as much
_TRIES_FOR_HALF = 3
_ROUNDS = 2  # of a search for the least memory; the second knows the scratch that the first has measured
_WORK_TO_REALISE = 40  # for each instruction: its fusion, its trace and its layout
_SMALL_ARENA = 16 << 20
_NEGLIGIBLE = 1 / 32  # of the inputs' bytes
_MOST_UNFUSED = 3  # solutions that are tried again without native kernels
_ARENA_TOO_LARGE = "beside the results, it would raise the peak"


@dataclass(frozen=True)
class Options:
    """What the user's settings ask of the planner."""

    budget: int | str | None = None  # bytes, "min" or None
    exact: bool = False
    arena: bool = True
    native: Native | None = None  # the kernels beside ATen's, which round differently
    frozen: tuple[Var, ...] | None = None  # the inputs that may be folded and packed
    stored: tuple[tuple[Var, Stored], ...] = ()  # the inputs that live in files
    has_store: bool = False  # in which activations may wait
    is_optional: bool = False  # the call can run without a plan, so only one that is soon found will do
    decisions: Decisions | None = None  # those of the nearest earlier plan
    search_bytes: int | None = None  # what the search itself may take


def parse_budget(budget: object) -> int | str | None:
    if budget is None or (isinstance(budget, str) and budget.strip().lower() == "min"):
        return budget and "min"
    try:
        return parse_bytes(budget, "budget")
    except UsageError as error:
        raise UsageError(f'{error}; "min" and None are budgets too') from None


@collecting_rarely()
def make_plan(
    function: Function,
    sizes: Sizes,
    operators: Operators,
    options: Options,
    context: Context | None = None,
    ones: Iterable[Var] = (),
) -> Plan:
    """`sizes` has the largest value of each symbol. `ones` are inputs known to hold nothing but ones."""
    given = tuple(var for var in function.body.params if var not in function.borrowed)
    recording = (context and context.recording) or Recording(function.body)
    operators.bound(function.body, options.budget if isinstance(options.budget, int) else None)
    try:
        block, artefacts = undo_capture(function.body, operators, ones)
        with _timed("eager estimate"):
            eager = eager_use(recording, operators, sizes, given, artefacts)
        block, recipe = _prepared(
            block, PassContext(operators, sizes, options.exact, options.native), options
        )
        borrowed = function.borrowed.union(recipe.returned if recipe else ())
        function = Function(function.name, block, borrowed)
        plan = _Planner(function, given, sizes, Estimator(operators), options, eager).plan()
        if plan.peak_bytes > eager.peak_bytes and operators.corrections:  # eager takes that scratch too
            plan = replace(plan, eager=eager_use(recording, operators, sizes, given, artefacts))
    finally:
        aliases_in.cache_clear()
    with _timed("verify"):
        verify(plan.function, plan.layout)
    _log.info("planned a peak of %d bytes, at a modelled slowdown of %.3f", plan.peak_bytes, plan.slowdown)
    context = replace(context or Context(), recording=None)
    return replace(plan, budget=options.budget, context=context, recipe=recipe)


def _prepared(block: Block, known: PassContext, options: Options) -> tuple[Block, Block | None]:
    """The block that the search starts from, and the recipe of its frozen weights if it has any."""
    block = prepare(block, known.operators, known.sizes, options.exact)
    if options.stored:
        block = fetch_weights(block, dict(options.stored), known)
    if options.frozen is None:
        return block, None
    return freeze(block, options.frozen, known.operators, options.exact, options.native)


class _Realised(NamedTuple):
    """A solution as a plan. That has no arena if one would waste memory."""

    plan: Plan
    packed_bytes: int  # its peak with an arena


class _Leanest(NamedTuple):
    """The solution with the lowest peak, and the search that has found it."""

    search: Search
    solution: Solution


@dataclass(frozen=True)
class _Planner:
    """The searches for one prepared function, and the layout of what they find."""

    function: Function
    given: tuple[Var, ...]  # the inputs that it may free
    sizes: Sizes
    estimator: Estimator
    options: Options
    eager: EagerUse

    @property
    def operators(self) -> Operators:
        return self.estimator.operators

    @cached_property
    def is_on_host(self) -> bool:
        return bounded_spaces(self.function.body.walk()) == {HOST_SPACE}

    def plan(self) -> Plan:
        budget = self.options.budget
        if isinstance(budget, str):
            slowdown = MINIMAL if self.is_on_host else MINIMAL_ON_GPU
            return self._smallest(self._leanest(slowdown, FOR_THE_LEAST), slowdown, FOR_THE_LEAST)
        search = self._search(has_arena=self.options.arena and self.is_on_host)
        if budget is None:
            return self._by_default(search)
        if not self.options.is_optional:
            return self._within(search, budget, FOR_A_FIRST_LOOK) or self._at_any_cost(search, budget)
        if plan := self._within(search, budget, FOR_A_TRY, AS_THE_NET):
            return plan
        needed = max(self.eager.peak_bytes, 2 * budget)  # what the call takes as it is written
        raise BudgetError("a brief search has found no plan that fits", needed)

    def _at_any_cost(self, search: Search, budget: int) -> Plan:
        """For a budget that the first policies have missed. It is refused if the smallest plan is far off."""
        self.operators.forget()
        leanest = self._leanest(BEARABLE, FOR_A_REFUSAL)
        if leanest.solution.peak <= _HOPELESS * budget:
            if plan := self._within(search, budget, FOR_A_BUDGET):
                return plan
            has_cut = find_cut(self.function.body.ops) is not None
            if (
                search.means.arena
                and has_cut
                and (plan := self._within(self._search(False), budget, FOR_A_TRY))
            ):
                return plan
        plan = self._smallest(leanest, BEARABLE, FOR_A_REFUSAL, budget)
        if plan.peak_bytes > budget:
            raise BudgetError(
                explain_no_fit(plan, self.operators, budget, self.options.exact), plan.peak_bytes
            )
        return plan

    def _leanest(self, slowdown: Slowdown, effort: Effort) -> _Leanest:
        search = self._search(has_arena=False)
        with _timed("search"):
            return _Leanest(search, search.leanest(slowdown.of(search.start.seconds), effort))

    def _search(self, has_arena: bool) -> Search:
        """A new one, with the present model of scratch."""
        means = Means(
            tiles=not self.options.exact,
            store=self.options.has_store,
            arena=has_arena,
            bytes=self.options.search_bytes,
        )
        with _timed("schedule"):
            return Search(self.function.body, self.estimator, self.sizes, self.given, means, self._fused)

    def _fused(self, block: Block) -> Block:
        native = self.options.native
        return use_native_kernels(block, self.operators, self.sizes, native) if native else block

    def _within(
        self, search: Search, budget: int, effort: Effort, slowdown: Slowdown = BEARABLE
    ) -> Plan | None:
        """The fastest plan found that fits in `budget`, with its arena or without."""
        has_arena, began = search.means.arena, self.estimator.work
        earlier, inherited = self.options.decisions, self._inherited(search, _NEAR)
        favourite, miss = (earlier.policy, earlier.unmodelled_bytes) if earlier else (None, 0)
        attempts: list[Attempt] = []
        missed: list[Solution] = []
        best: Plan | None = None
        while (limit := next_limit(attempts, budget, search.result_bytes, miss)) is not None:
            if best and self.estimator.work - began > effort.total * (2 if best.layout.no_arena else 1):
                break
            seconds = search.start.seconds
            enough = AS_CHECKPOINTING if inherited and not attempts else Slowdown(enough_slowdown(attempts))
            with _timed("search"):
                solution = search.fastest(
                    Goal(limit, slowdown.of(seconds), enough.of(seconds), favourite), effort
                )
            if solution is None:
                _log.info("attempt %d: nothing found under a limit of %d bytes", len(attempts) + 1, limit)
                if not attempts or not attempts[-1].is_repeated:
                    break
                # A correction holds for every call of its line, and can overshoot. Lower the limit instead.
                attempts[-1] = replace(attempts[-1], corrected_scratch=False)
                self.operators.forget()
                search = self._search(has_arena)
                continue
            effort = FOR_A_BUDGET if effort is FOR_A_FIRST_LOOK else effort  # the budget is within reach
            favourite, corrections = solution.policy or favourite, self.operators.corrections
            plan, packed_bytes = self._realise(search, solution, budget)
            is_corrected = packed_bytes > budget and self.operators.corrections != corrections
            attempt = Attempt(
                number=len(attempts) + 1,
                limit_bytes=limit,
                modelled_bytes=solution.peak,
                packed_bytes=packed_bytes,
                slowdown=plan.slowdown,
                fits=packed_bytes <= budget,
                corrected_scratch=is_corrected and search.peak_of(solution.block) > limit,
            )
            _log.info("%s", attempt)
            attempts.append(attempt)
            missed = [] if any(item.fits for item in attempts) else [*missed, solution][:_MOST_UNFUSED]
            best = _faster(best, plan, budget)
            del plan  # it is large
            if attempt.is_repeated:
                search = self._search(has_arena)
        # A native kernel can take more scratch than ATen's, so those go before the arena does.
        for solution in missed if self.options.native else ():
            if best and self.estimator.work - began > effort.total:
                break
            plan, packed_bytes = self._realise(search, solution, budget, fusing=False)
            _log.info("without native kernels: packed %d bytes", packed_bytes)
            if packed_bytes <= budget:
                return _faster(best, plan, budget)
        return best

    def _inherited(self, search: Search, ratio: float) -> Decisions | None:
        """The decisions of an earlier plan, if its program was of about this size."""
        earlier, now = self.options.decisions, search.start.peak - search.result_bytes
        is_near = earlier and max(now, earlier.bytes_before) <= ratio * min(now, earlier.bytes_before)
        return earlier if is_near else None

    def _smallest(
        self, first: _Leanest, slowdown: Slowdown, effort: Effort, budget: int | None = None
    ) -> Plan:
        """The smallest plan found, or the first that fits in `budget`.

        A refusal names its peak, which must then work as a budget. So the solutions that are tried here do
        not depend on the budget. Their peaks do, since a probe may have been stopped, but a higher budget
        only lowers them, unless the kernel's scratch then joins the arena. So a plan without one is tried.
        """
        self.operators.forget(repeatably=budget is not None)
        plans: list[Plan] = []
        for number in range(_ROUNDS):
            search, solution = self._leanest(slowdown, effort) if number else first
            corrections = self.operators.corrections
            plan = self._realise(search, solution, int(_ABOUT * solution.peak)).plan
            if budget is not None and budget < plan.peak_bytes:
                heap = on_heap(plan.layout.trace, _ARENA_TOO_LARGE)
                plan = replace(plan, layout=heap) if heap.peak_bytes <= budget else plan
            plans.append(plan)
            if plan.peak_bytes <= (budget or 0) or self.operators.corrections == corrections:
                break
            if search.peak_of(solution.block) <= _ABOUT * solution.peak:
                break
        return min(plans, key=lambda plan: plan.peak_bytes)

    def _by_default(self, search: Search) -> Plan:
        """The least memory in unnoticed time; or half of eager's, if the arena wins that time back."""
        if self._is_lean(search):
            return self._unbudgeted(search, search.start)
        unnoticed, half = UNNOTICED.of(search.start.seconds), self.eager.peak_bytes // 2
        if solution := self._as_before(search, unnoticed * WITHOUT_ARENA):
            return replace(self._unbudgeted(search, solution), decisions=self.options.decisions)
        with _timed("search"):
            solution = search.leanest(unnoticed, FOR_NO_BUDGET)
        limit, plans = int(_MODELLED_SHARE * half), list[Plan]()
        while search.means.arena and len(plans) < _TRIES_FOR_HALF:
            with _timed("search"):
                goal = Goal(limit, unnoticed * WITHOUT_ARENA, favourite=solution.policy)
                smaller = solution if solution.peak <= limit else search.fastest(goal, FOR_HALF)
            if smaller is None:
                break
            plans.append(self._unbudgeted(search, solution := smaller))
            if plans[-1].peak_bytes <= half:
                break
            limit = solution.peak - (plans[-1].peak_bytes - half) - half // 64
        return min(plans or [self._unbudgeted(search, solution)], key=lambda plan: plan.peak_bytes)

    def _as_before(self, search: Search, most_seconds: float) -> Solution | None:
        """By an earlier plan's policy, to the same share of the temporaries."""
        if (earlier := self._inherited(search, _NEAR_BY_DEFAULT)) is None:
            return None
        share = _SLACK * earlier.bytes_after / max(earlier.bytes_before, 1)
        limit = search.result_bytes + int(share * (search.start.peak - search.result_bytes))
        return search.fastest(Goal(limit, most_seconds, most_seconds, earlier.policy), FOR_NO_BUDGET)

    def _is_lean(self, search: Search) -> bool:
        """Whether the temporaries are so few beside the inputs that nobody would wait for a search."""
        inputs = sum(self.operators.held_bytes(var, self.sizes) for var in self.function.body.params)
        return search.start.peak - search.result_bytes <= min(_SMALL_ARENA, inputs * _NEGLIGIBLE)

    def _unbudgeted(self, search: Search, solution: Solution) -> Plan:
        """Beside large results, such as a cache, the arena must not take back much of what was saved."""
        allowance = max((self.eager.peak_bytes - solution.peak) // 3, _SMALL_ARENA)
        return self._realise(search, solution, min(solution.peak + allowance, self.eager.peak_bytes)).plan

    def _realise(self, search: Search, solution: Solution, most_bytes: int, fusing: bool = True) -> _Realised:
        """The arena is given up if it alone takes the plan over `most_bytes`."""
        block = self._fused(solution.block) if fusing else solution.block
        function = finish(self.function.with_body(block), self.operators)
        with _timed("trace"):
            traced = trace(function, self.operators, self.sizes)
        self.estimator.work += _WORK_TO_REALISE * len(traced.instructions)
        layout = packed = on_heap(traced, "arena=False")
        if self.options.arena:
            with _timed("layout"):
                packed = in_arena(traced, may_borrow=not self.sizes)
            is_waste = packed.peak_bytes > most_bytes and self._is_waste(packed, layout, most_bytes)
            layout = replace(layout, no_arena=_ARENA_TOO_LARGE) if is_waste else packed
        start, results = search.start, search.result_bytes
        slowdown = solution.seconds / start.seconds if start.seconds else 1.0
        decisions = None
        if solution.policy:
            unmodelled = packed.peak_bytes - solution.peak
            decisions = Decisions(solution.policy, start.peak - results, solution.peak - results, unmodelled)
        plan = Plan(function, layout, self.sizes, self.eager, slowdown, decisions=decisions)
        return _Realised(plan, packed.peak_bytes)

    def _is_waste(self, packed: Layout, heap: Layout, most_bytes: int) -> bool:
        """Whether to do without an arena that takes the plan over `most_bytes`."""
        helps = heap.peak_bytes <= most_bytes
        if isinstance(self.options.budget, int):
            return helps
        return packed.peak_bytes > (1.02 if helps else _ABOUT) * heap.peak_bytes + 4096


def _faster(best: Plan | None, plan: Plan, budget: int) -> Plan | None:
    """Of those that fit."""

    def slowdown(item: Plan) -> float:
        return item.slowdown * (WITHOUT_ARENA if item.layout.no_arena else 1)

    return min(
        (item for item in (best, plan) if item and item.peak_bytes <= budget), key=slowdown, default=None
    )


@contextmanager
def _timed(stage: str) -> Iterator[None]:
    start = perf_counter()
    yield
    _log.info("%s: %.1f ms", stage, 1e3 * (perf_counter() - start))
