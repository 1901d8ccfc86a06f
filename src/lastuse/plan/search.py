"""The search over policies and limits. It counts its effort in work, so it ends the same way on every run."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from math import inf

from lastuse.analysis.profile import Estimator
from lastuse.ir.nodes import Block, Var
from lastuse.ir.operators import Operators
from lastuse.ir.sizes import Sizes
from lastuse.passes.schedule import schedule
from lastuse.plan.candidates import ProfiledBlock
from lastuse.plan.fitting import Fitter, Method, Policy
from lastuse.support.collector import collect_new

_log = logging.getLogger(__name__)

_WIDE = (0, None, 1, 2)
_SHARES = {
    Method.CHEAPEST: (0.3, 0.5, 0.12, 0.0),
    Method.CHECKPOINTS: (0.0, 0.15, 0.4),
    Method.PHASES: (0.12, 0.4, 0.9),
}
_LIKELY = (Policy(0), Policy(), Policy(1), Policy(None, 0.3))
_LIKELY_WITH_BACKWARD = (Policy(0, 0.3), Policy(None, 0.0, Method.CHECKPOINTS), Policy(None, 0.12), Policy())
# What people do by hand. A thorough search tries these however much work the others have taken.
_BY_HAND = (Policy(None, 0.0, Method.CHECKPOINTS), Policy(None, 0.9, Method.PHASES))
_STORING = (
    Policy(None, 0.4, Method.CHEAPEST, True),
    Policy(None, 0.6, Method.CHECKPOINTS, True),
    Policy(None, 0.95, Method.CHECKPOINTS, True),
)
_GOOD_ENOUGH = 1.02
_REACH = 32  # until a limit has failed, the next is looked for down to this share of the last peak
_FINEST = 64 << 10


@dataclass(frozen=True)
class Effort:
    """How much work a search may take. That for a policy grows with the program, by `per_operation`."""

    policy: int  # for one policy at one limit
    limit: int  # for one limit; after that a search that has some answer takes it
    per_operation: int
    steps: int = 0  # of a bisection on the limit
    total: int = 0  # for a bisection; after that one that has had a success stops
    hopeless: float = inf  # for one limit; after that the search ends, with an answer or without
    is_thorough: bool = True  # it tries every policy, and not only those that cost little time to run


FOR_A_BUDGET = Effort(policy=300_000, limit=600_000, per_operation=150)
FOR_THE_LEAST = Effort(policy=100_000, limit=200_000, per_operation=150, steps=7, total=1_050_000)
FOR_A_TRY = Effort(policy=100_000, limit=100_000, per_operation=60, hopeless=250_000)
FOR_HALF = Effort(policy=50_000, limit=100_000, per_operation=40, hopeless=250_000)
FOR_NO_BUDGET = Effort(
    policy=30_000, limit=60_000, per_operation=20, steps=5, total=160_000, is_thorough=False
)


@dataclass(frozen=True)
class Solution:
    """A block that the search has found, with its modelled peak bytes and time."""

    block: Block
    peak: int
    seconds: float


class Search:
    """The search for rewrites of one block that trade time for memory."""

    def __init__(
        self,
        block: Block,
        operators: Operators,
        sizes: Sizes,
        given: Iterable[Var],
        exact: bool,
        has_store: bool = False,
    ) -> None:
        self._storing = _STORING if has_store else ()
        self._estimator, self._sizes = Estimator(operators), sizes
        self._fitter = Fitter(self._estimator, given, may_tile=not exact)
        self.favourite: Policy | None = None
        as_written = self._fitter.start(block, sizes)
        reordered = self._fitter.start(schedule(as_written.liveness, sizes), sizes)
        # Loops need the scheduled order, in which each addition to a gradient stands beside its term.
        accumulates = any(facts.accumulates for facts in as_written.liveness.aliases.facts)
        is_lower = reordered.profile.peak <= as_written.profile.peak
        self._profiled = reordered if accumulates or is_lower else as_written
        # Backward reads what forward made long before, so there recomputation is tried first.
        self._holds_much = accumulates
        self.start = self._solution(self._profiled)
        self.result_bytes = max(self._profiled.profile.before[-1], 0)

    def allow_for(self, fuse: Callable[[Block], Block]) -> None:
        """Have the start count only what fusion leaves in memory, so that nothing is tiled without need.

        Fusion frees nothing that is held for backward.
        """
        if not self._holds_much:
            fused = self._profiled.changed(fuse(self._profiled.block)).profile.peak
            self.start = replace(self.start, peak=min(self.start.peak, fused))

    def peak_of(self, block: Block) -> int:
        """The modelled peak of a block, such as one that another search has found."""
        return self._fitter.start(block, self._sizes).profile.peak

    def _solution(self, profiled: ProfiledBlock) -> Solution:
        seconds = self._estimator.seconds(profiled.block.ops, self._sizes)
        return Solution(profiled.block, profiled.profile.peak, seconds)

    def _policies(self, is_thorough: bool) -> Iterator[Policy]:
        if self.favourite:
            yield self.favourite
        if not is_thorough:
            yield from _LIKELY_WITH_BACKWARD if self._holds_much else _LIKELY
            return
        plain = list(map(Policy, _WIDE))
        if not self._holds_much:
            yield from plain
        yield from self._with_shares(0, Method.CHEAPEST)
        yield Policy(0)
        yield from self._with_shares(None, Method.CHECKPOINTS)
        yield from self._with_shares(None, Method.PHASES)
        yield from self._with_shares(0, Method.CHECKPOINTS)
        yield from self._with_shares(None, Method.CHEAPEST)
        yield from plain
        yield from _BY_HAND
        yield from self._storing

    def _with_shares(self, wide: int | None, method: Method) -> Iterator[Policy]:
        for share in _SHARES[method]:
            yield Policy(wide, share, method)
            if not self._fitter.could_evict:
                break

    def fastest(
        self, limit: int, most_seconds: float, enough_seconds: float = 0, effort: Effort = FOR_A_BUDGET
    ) -> Solution | None:
        """The fastest plan found under `limit`, or the first that takes no more than `enough_seconds`."""
        if self.start.peak <= limit:
            return self.start
        if limit <= self.result_bytes:
            return None
        each = effort.policy + effort.per_operation * len(self.start.block.ops)
        best, tried, start = None, set(), self._estimator.work
        enough_seconds = max(enough_seconds, _GOOD_ENOUGH * self.start.seconds)
        for policy in self._policies(effort.is_thorough):
            if (work := self._estimator.work - start) > effort.hopeless:
                break
            is_spent = work > effort.limit and (best is not None or enough_seconds >= most_seconds)
            is_due = effort.is_thorough and policy in (*_BY_HAND, *_STORING)
            if policy in tried or (is_spent and not is_due):
                continue
            tried.add(policy)
            profiled = self._fitter.fit(
                self._profiled, limit, policy, most_seconds - self.start.seconds, each
            )
            if profiled and (solution := self._solution(profiled)).seconds <= most_seconds:
                best, most_seconds, self.favourite = solution, solution.seconds, policy
                _log.info("limit %d, %s: peak %d, modelled %.3g s", limit, policy, best.peak, best.seconds)
            else:
                _log.info("limit %d, %s: nothing within %.3g s", limit, policy, most_seconds)
            del profiled
            if self._storing:  # the process has a limit
                collect_new()
            if best and best.seconds <= enough_seconds:
                break
        return best

    def leanest(self, most_seconds: float, effort: Effort) -> Solution:
        """The lowest peak found within `most_seconds`, by bisecting on the limit."""
        self.favourite = None
        best, work = self.start, self._estimator.work
        floor = self.result_bytes
        failed = 0.0
        for _ in range(effort.steps):
            high = best.peak - floor
            low = failed or max(high / _REACH, _FINEST / 2)
            # In a large program one failure can take all the work, so there is no stop before a success.
            is_spent = best is not self.start and self._estimator.work - work > effort.total
            if high <= max(1.1 * low, _FINEST) or is_spent:
                break
            middle = (low * high) ** 0.5
            if solution := self.fastest(floor + int(middle), most_seconds, most_seconds, effort):
                best = solution
            else:
                failed = middle
        return best
