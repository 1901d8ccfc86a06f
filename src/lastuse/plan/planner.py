"""From a captured function to a verified Plan.

The search works on models of scratch. Its answer is then traced with real kernels and packed, and if that
comes out over the budget, the search runs again with what it has learnt and a lower limit.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from time import perf_counter

from lastuse.errors import BudgetError, UsageError
from lastuse.ir.devices import HOST_SPACE, bounded_spaces
from lastuse.ir.fetching import Stored
from lastuse.ir.nodes import Block, Function, Var
from lastuse.ir.operators import Operators
from lastuse.ir.sizes import Sizes
from lastuse.passes.fetch import fetch_weights
from lastuse.passes.native.freeze import freeze
from lastuse.passes.native.products import Native
from lastuse.passes.native.selection import use_native_kernels
from lastuse.passes.pipeline import as_eager, canonicalise, finish, prepare
from lastuse.passes.stage import PassContext
from lastuse.plan.attempts import Attempt, enough_slowdown, next_limit
from lastuse.plan.eager import EagerUse, Recording, eager_use
from lastuse.plan.layout import Layout, in_arena, on_heap
from lastuse.plan.no_fit import explain_no_fit
from lastuse.plan.plan import Context, Plan
from lastuse.plan.search import FOR_A_TRY, FOR_HALF, FOR_NO_BUDGET, FOR_THE_LEAST, Effort, Search, Solution
from lastuse.plan.trace import trace
from lastuse.plan.verifier import verify
from lastuse.support.collector import collecting_only_new, collecting_rarely
from lastuse.support.units import parse_bytes

_log = logging.getLogger(__name__)

# Modelled time that a plan may take: a ratio to the program as captured, and seconds on top.
_UNNOTICED, _MINIMAL, _BEARABLE = (1.05, 0.0), (2.6, 2e-4), (8.0, 0.25)
_MINIMAL_ON_GPU = (2.6, 0.04)  # a small model there is all launches, so no tile would be allowed
_MODELLED_SHARE = 0.94  # of a plan's bytes, which measured scratch and packing add to
_TRIES_FOR_HALF = _TRIES_FOR_A_FIT = 3
_BETTER_THAN_NONE = (1.7, 0.01)  # about what scratch files make of a call that has no plan
_ROUNDS = 2  # of a search for the least memory; the second knows the scratch that the first has measured
_SMALL_ARENA = 16 << 20
_NEGLIGIBLE = 1 / 32  # of the inputs' bytes
_MOST_UNFUSED = 3  # solutions that are tried again without native kernels
# Under a limit the search's own memory counts. It makes no room for an arena that exceeds the budget by more
# than one part in this many, as beside what forward saves.
_ARENA_SHARE = 4
_NO_ARENA = 1.15  # what page faults make of a plan's time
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
    ones, given = tuple(ones), [var for var in function.body.params if var not in function.borrowed]
    recording = (context and context.recording) or Recording(function.body)
    operators.bound(function.body, options.budget if isinstance(options.budget, int) else None)
    with _timed("eager estimate"):
        eager = eager_use(recording, operators, sizes, given, ones)
    with collecting_only_new() if options.has_store else nullcontext():
        plan = _Planner(function, sizes, operators, options, ones, eager).plan()
    if plan.peak_bytes > eager.peak_bytes and operators.corrections:  # eager takes that scratch too
        plan = replace(plan, eager=eager_use(recording, operators, sizes, given, ones))
    with _timed("verify"):
        verify(plan.function, plan.layout)
    _log.info("planned a peak of %d bytes, at a modelled slowdown of %.3f", plan.peak_bytes, plan.slowdown)
    return replace(plan, budget=options.budget, context=context or Context())


class _Planner:
    """One planning of one function: its passes, its searches, and the layout of what they find."""

    def __init__(
        self,
        function: Function,
        sizes: Sizes,
        operators: Operators,
        options: Options,
        ones: tuple[Var, ...],
        eager: EagerUse,
    ) -> None:
        self._function, self._sizes, self._operators, self._options = function, sizes, operators, options
        self._given = [var for var in function.body.params if var not in function.borrowed]
        block = as_eager(canonicalise(function.body, operators), operators, ones)
        self._eager = eager
        self._block = prepare(block, operators, sizes, options.exact)
        if options.stored:
            known = PassContext(operators, sizes, options.exact, options.native)
            self._block = fetch_weights(self._block, dict(options.stored), known)
        self._recipe: Block | None = None
        if options.frozen is not None:
            self._block, self._recipe = freeze(
                self._block, options.frozen, operators, options.exact, options.native
            )
            self._function = replace(function, borrowed=function.borrowed.union(self._recipe.returned))
        self._search = self._new_search()

    def _new_search(self) -> Search:
        with _timed("schedule"):
            search = Search(
                self._block,
                self._operators,
                self._sizes,
                self._given,
                self._options.exact,
                self._options.has_store,
            )
            search.allow_for(self._with_native_kernels)
            return search

    def _search_afresh(self) -> Search:
        """With the present model of scratch, starting from the policy that did best."""
        search = self._new_search()
        search.favourite = self._search.favourite
        return search

    def _with_native_kernels(self, block: Block) -> Block:
        native = self._options.native
        return use_native_kernels(block, self._operators, self._sizes, native) if native else block

    def _seconds(self, allowance: tuple[float, float]) -> float:
        return self._search.start.seconds * allowance[0] + allowance[1]

    def plan(self) -> Plan:
        budget = self._options.budget
        if budget is None:
            return self._unbudgeted(self._search.start) if self._is_lean() else self._by_default()
        if isinstance(budget, str):
            on_host = bounded_spaces(self._block.walk()) == {HOST_SPACE}
            return self._smallest(_MINIMAL if on_host else _MINIMAL_ON_GPU)
        if self._options.is_optional:
            return self._first_fit(budget)
        plan = self._within(budget) or self._last_resort(budget)
        if plan.peak_bytes > budget:
            raise BudgetError(
                explain_no_fit(plan, self._operators, budget, self._search.result_bytes, self._options.exact),
                plan.peak_bytes,
            )
        return plan

    def _first_fit(self, budget: int) -> Plan:
        """The first plan that a brief search finds. A refusal names what the call takes as it is written."""
        limit, most_seconds = budget, self._seconds(_BETTER_THAN_NONE)
        for _ in range(_TRIES_FOR_A_FIT):
            with _timed("search"):
                solution = self._search.fastest(limit, most_seconds, self._seconds(_UNNOTICED), FOR_A_TRY)
            if solution is None:
                break
            plan, _ = self._realise(solution, budget)
            if plan.peak_bytes <= budget:
                return plan
            limit = int(_MODELLED_SHARE * solution.peak * budget / plan.peak_bytes)
        raise BudgetError(
            "a brief search has found no plan that fits", max(self._eager.peak_bytes, 2 * budget)
        )

    def _last_resort(self, budget: int) -> Plan:
        """A plan that fits in `budget`, or else the smallest, whose peak a refusal names.

        That peak must work as a budget. So the solutions that are tried here do not depend on the budget.
        Their peaks do, since a probe may have been stopped, but a higher budget only lowers them, unless the
        kernel's scratch then joins the arena. So a plan without an arena is tried too.
        """
        self._operators.forget(repeatably=True)
        self._search = self._new_search()
        plans: list[Plan] = []
        for _round in range(_ROUNDS):
            corrections = self._operators.corrections
            solution = self._leanest(_BEARABLE, FOR_THE_LEAST)
            plan, _ = self._realise(solution, int(1.1 * solution.peak))
            heap = on_heap(plan.layout.trace, _ARENA_TOO_LARGE)
            if heap.peak_bytes <= budget < plan.peak_bytes:
                plan = replace(plan, layout=heap)
            plans.append(plan)
            if plan.peak_bytes <= budget or self._operators.corrections == corrections:
                break
            self._search = self._new_search()
            if self._search.peak_of(solution.block) <= 1.1 * solution.peak:
                break
        return min(plans, key=lambda plan: plan.peak_bytes)

    def _by_default(self) -> Plan:
        """The least memory in unnoticed time; or half of eager's, if the arena wins that time back."""
        solution, half = self._leanest(_UNNOTICED, FOR_NO_BUDGET), self._eager.peak_bytes // 2
        if not self._options.arena or bounded_spaces(self._block.ops) != {HOST_SPACE}:
            return self._unbudgeted(solution)
        limit, plans = int(_MODELLED_SHARE * half), list[Plan]()
        while len(plans) < _TRIES_FOR_HALF and (smaller := self._unnoticed_under(limit, solution)):
            solution = smaller
            plans.append(self._unbudgeted(solution))
            if plans[-1].peak_bytes <= half:
                break
            limit = solution.peak - (plans[-1].peak_bytes - half) - half // 64
        return min(plans or [self._unbudgeted(solution)], key=lambda plan: plan.peak_bytes)

    def _unnoticed_under(self, limit: int, known: Solution) -> Solution | None:
        if known.peak <= limit:
            return known
        with _timed("search"):
            return self._search.fastest(limit, self._seconds(_UNNOTICED) * _NO_ARENA, effort=FOR_HALF)

    def _unbudgeted(self, solution: Solution) -> Plan:
        """Beside large results, such as a cache, the arena must not take back much of what was saved."""
        allowance = max((self._eager.peak_bytes - solution.peak) // 3, _SMALL_ARENA)
        return self._realise(solution, min(solution.peak + allowance, self._eager.peak_bytes))[0]

    def _is_lean(self) -> bool:
        """Whether the temporaries are so few beside the inputs that nobody would wait for a search."""
        inputs = sum(self._operators.held_bytes(var, self._sizes) for var in self._function.body.params)
        temporaries = self._search.start.peak - self._search.result_bytes
        return temporaries <= min(_SMALL_ARENA, inputs * _NEGLIGIBLE)

    def _within(self, budget: int) -> Plan | None:
        """The fastest plan found that fits in `budget`, with its arena or without."""
        attempts: list[Attempt] = []
        solutions: list[Solution] = []
        plans: list[Plan] = []
        while (limit := next_limit(attempts, budget, self._search.result_bytes)) is not None:
            enough_seconds = self._seconds((enough_slowdown(attempts), 0))
            with _timed("search"):
                solution = self._search.fastest(limit, self._seconds(_BEARABLE), enough_seconds)
            if solution is None:
                _log.info("attempt %d: nothing found under a limit of %d bytes", len(attempts) + 1, limit)
                if not attempts or not attempts[-1].is_repeated:
                    break
                # A correction holds for every call of its line, and can overshoot. Lower the limit instead.
                attempts[-1] = replace(attempts[-1], corrected_scratch=False)
                self._operators.forget()
                self._search = self._search_afresh()
                continue
            corrections = self._operators.corrections
            plan, packed_bytes = self._realise(solution, budget)
            attempt = Attempt(
                number=len(attempts) + 1,
                limit_bytes=limit,
                modelled_bytes=solution.peak,
                packed_bytes=packed_bytes,
                slowdown=plan.slowdown,
                fits=packed_bytes <= budget,
                corrected_scratch=self._operators.corrections != corrections,
            )
            _log.info("%s", attempt)
            attempts.append(attempt)
            solutions.append(solution)
            fitting = (item for item in (*plans, plan) if item.peak_bytes <= budget)
            plans = sorted(fitting, key=_real_slowdown)[:1]  # a plan is large, so only the best is kept
            del plan
            if attempt.is_repeated:
                self._search = self._search_afresh()
        # A native kernel can take more scratch than ATen's, so those go before the arena does.
        needs_less = self._options.native and not any(attempt.fits for attempt in attempts)
        if needs_less and (unfused := self._first_unfused(solutions[:_MOST_UNFUSED], budget)):
            plans.append(unfused)
        return min((plan for plan in plans if plan.peak_bytes <= budget), key=_real_slowdown, default=None)

    def _first_unfused(self, solutions: list[Solution], budget: int) -> Plan | None:
        for solution in solutions:
            plan, packed_bytes = self._realise(solution, budget, fusing=False)
            _log.info("without native kernels: packed %d bytes", packed_bytes)
            if packed_bytes <= budget:
                return plan
        return None

    def _leanest(self, allowance: tuple[float, float], effort: Effort) -> Solution:
        with _timed("search"):
            return self._search.leanest(self._seconds(allowance), effort)

    def _smallest(self, allowance: tuple[float, float]) -> Plan:
        plans: list[Plan] = []
        for _round in range(_ROUNDS):
            corrections = self._operators.corrections
            solution = self._leanest(allowance, FOR_THE_LEAST)
            plan, _ = self._realise(solution, int(1.1 * solution.peak))
            plans.append(plan)
            if self._operators.corrections == corrections or plan.peak_bytes <= 1.1 * solution.peak:
                break
            self._search = self._new_search()
        return min(plans, key=lambda plan: plan.peak_bytes)

    def _realise(self, solution: Solution, most_bytes: int, fusing: bool = True) -> tuple[Plan, int]:
        """The arena is given up if it alone takes the plan over `most_bytes`. Also gives the peak with it."""
        block = self._with_native_kernels(solution.block) if fusing else solution.block
        function = finish(self._function.with_body(block), self._operators)
        with _timed("trace"):
            traced = trace(function, self._operators, self._sizes)
        layout: Layout = on_heap(traced, "arena=False")
        packed_bytes = layout.peak_bytes
        if self._options.arena:
            with _timed("layout"):
                packed = in_arena(traced, may_borrow=not self._sizes)
            packed_bytes = packed.peak_bytes
            wasteful = packed_bytes > most_bytes and self._is_waste(packed, layout, most_bytes)
            if (
                self._options.has_store
                and packed_bytes - max(layout.peak_bytes, most_bytes) > most_bytes // _ARENA_SHARE
            ):
                wasteful, packed_bytes = True, layout.peak_bytes
            layout = on_heap(traced, _ARENA_TOO_LARGE) if wasteful else packed
        slowdown = solution.seconds / self._search.start.seconds if self._search.start.seconds else 1.0
        return Plan(function, layout, self._sizes, self._eager, slowdown, recipe=self._recipe), packed_bytes

    def _is_waste(self, packed: Layout, heap: Layout, most_bytes: int) -> bool:
        """Whether to do without an arena that takes the plan over `most_bytes`."""
        helps = heap.peak_bytes <= most_bytes
        if isinstance(self._options.budget, int):
            return helps
        return packed.peak_bytes > (1.02 if helps else 1.1) * heap.peak_bytes + 4096


def _real_slowdown(plan: Plan) -> float:
    return plan.slowdown * (_NO_ARENA if plan.layout.no_arena else 1)


@contextmanager
def _timed(stage: str) -> Iterator[None]:
    start = perf_counter()
    yield
    _log.info("%s: %.1f ms", stage, 1e3 * (perf_counter() - start))
