"""One planning task: what its searches share, and the steps from a solution to a plan."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import NamedTuple

from lastuse.analysis.profile import Estimator
from lastuse.ir.nodes import Block, Function, Var
from lastuse.ir.operators import Operators
from lastuse.ir.sizes import Sizes
from lastuse.passes.native.selection import use_native_kernels
from lastuse.passes.pipeline import finish
from lastuse.plan.eager import EagerUse
from lastuse.plan.layout import Layout, in_arena, on_heap
from lastuse.plan.options import Options
from lastuse.plan.plan import Plan
from lastuse.plan.policies import Decisions
from lastuse.plan.search import Means, Search, Solution
from lastuse.plan.trace import trace

_log = logging.getLogger(__name__)

ABOUT = 1.1  # peaks within this ratio count as alike
ARENA_TOO_LARGE = "beside the results, it would raise the peak"
_WORK_TO_REALISE = 40  # for each instruction: its fusion, its trace and its layout


class Realised(NamedTuple):
    """A solution turned into a plan, which has no arena if one would waste memory."""

    plan: Plan
    packed_bytes: int  # its peak with an arena


@dataclass(frozen=True)
class Task:
    """A prepared function, with the sizes and the options that it is planned for."""

    function: Function
    given: tuple[Var, ...]  # the inputs that it may free
    sizes: Sizes
    estimator: Estimator
    options: Options
    eager: EagerUse
    _last_fused: dict[Block, Block] = field(default_factory=dict, init=False)  # a memo of one block

    @property
    def operators(self) -> Operators:
        """The source of all answers about kernels."""
        return self.estimator.operators

    def search(self, has_arena: bool) -> Search:
        """Start a new search, with the present model of scratch."""
        means = Means(
            tiles=not self.options.exact,
            store=self.options.has_store,
            arena=has_arena,
            bytes=self.options.search_bytes,
        )
        with timed("schedule"):
            return Search(self.function.body, self.estimator, self.sizes, self.given, means, self._fused)

    def _fused(self, block: Block) -> Block:
        if not (native := self.options.native):
            return block
        if block not in self._last_fused:  # the search's start is often the solution too
            self._last_fused.clear()
            self._last_fused[block] = use_native_kernels(block, self.operators, self.sizes, native)
        return self._last_fused[block]

    def inherited(self, search: Search, ratio: float) -> Decisions | None:
        """Return the decisions of an earlier plan, if its program was of about this size."""
        earlier, now = self.options.decisions, search.start.peak - search.result_bytes
        is_near = earlier and max(now, earlier.bytes_before) <= ratio * min(now, earlier.bytes_before)
        return earlier if is_near else None

    def realise(self, search: Search, solution: Solution, most_bytes: int, fusing: bool = True) -> Realised:
        """Turn a solution into a plan: select kernels, place drops, trace it and lay it out.

        The arena is given up if it alone takes the plan over `most_bytes`.
        """
        block = self._fused(solution.block) if fusing else solution.block
        function = finish(self.function.with_body(block), self.operators)
        with timed("trace"):
            traced = trace(function, self.operators, self.sizes)
        self.estimator.work += _WORK_TO_REALISE * len(traced.instructions)
        layout = packed = on_heap(traced, "arena=False")
        if self.options.arena:
            with timed("layout"):
                packed = in_arena(traced, may_borrow=not self.sizes)
            is_waste = packed.peak_bytes > most_bytes and self._is_waste(packed, layout, most_bytes)
            layout = replace(layout, no_arena=ARENA_TOO_LARGE) if is_waste else packed
        start, results = search.start, search.result_bytes
        slowdown = solution.seconds / start.seconds if start.seconds else 1.0
        decisions = None
        if solution.policy:
            unmodelled = packed.peak_bytes - solution.peak
            decisions = Decisions(solution.policy, start.peak - results, solution.peak - results, unmodelled)
        plan = Plan(function, layout, self.sizes, self.eager, slowdown, decisions=decisions)
        return Realised(plan, packed.peak_bytes)

    def _is_waste(self, packed: Layout, heap: Layout, most_bytes: int) -> bool:
        """Whether to do without an arena that takes the plan over `most_bytes`."""
        helps = heap.peak_bytes <= most_bytes
        if isinstance(self.options.budget, int):
            return helps
        return packed.peak_bytes > (1.02 if helps else ABOUT) * heap.peak_bytes + 4096


@contextmanager
def timed(stage: str) -> Iterator[None]:
    """Log how long the enclosed stage takes."""
    start = perf_counter()
    yield
    _log.info("%s: %.1f ms", stage, 1e3 * (perf_counter() - start))
