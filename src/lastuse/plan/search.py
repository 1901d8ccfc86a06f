"""The search over policies and limits. It counts its effort in work, so it ends the same way on every run."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from lastuse.analysis.profile import Estimator
from lastuse.ir.nodes import Block, Var
from lastuse.ir.sizes import Sizes
from lastuse.passes.schedule import schedule
from lastuse.plan import policies
from lastuse.plan.candidates import Loops
from lastuse.plan.fitting import FitAllowance, Fitter
from lastuse.plan.phases import Phaser
from lastuse.plan.policies import AS_CHECKPOINTING, AS_FAST, Method, Policy, SearchEffort
from lastuse.plan.profiled import ProfiledBlock

_log = logging.getLogger(__name__)

_REACH = 32  # until a limit has failed, the next is looked for down to this share of the last peak
_SIMPLE_SHARE = 12  # the simple plan aims at one such part of the temporaries
_FINEST = 64 << 10


@dataclass(frozen=True)
class Solution:
    """A block that the search has found, with its modelled peak bytes and time."""

    block: Block
    peak: int
    seconds: float
    policy: Policy | None = None  # None for the block as it was


class Goal(NamedTuple):
    """The target of a search under one limit."""

    limit: int
    most_seconds: float
    enough_seconds: float = 0  # a solution that is this fast ends the search
    favourite: Policy | None = None  # it is tried first


class Means(NamedTuple):
    """The means that a search may use, besides recomputation."""

    tiles: bool
    store: bool  # in which activations may wait
    arena: bool
    bytes: int | None = None  # for the search itself


class Search:
    """The search for rewrites of one block that trade time for memory.

    `given` are the inputs that the block may free. `fuse` brings in the kernels that will be fused.
    """

    def __init__(
        self,
        block: Block,
        estimator: Estimator,
        sizes: Sizes,
        given: Iterable[Var],
        means: Means,
        fuse: Callable[[Block], Block],
    ) -> None:
        self._estimator, self.means, self._phaser = estimator, means, Phaser()
        self._failed: set[tuple[Policy, int, float]] = set()  # a memo: by limit and most seconds
        profiled = ProfiledBlock(estimator, block, tuple(given), sizes, has_arena=means.arena)
        reordered = profiled.inner(schedule(profiled.liveness, sizes), sizes, 0)
        # Loops need the scheduled order, in which each addition to a gradient stands beside its term.
        self.trains = trains = any(facts.accumulates for facts in profiled.liveness.aliases.facts)
        if trains or reordered.profile.peak <= profiled.profile.peak:
            profiled = reordered
        self._start, self._policies = (
            Loops(profiled),
            policies.FOR_TRAINING if trains else policies.FOR_INFERENCE,
        )
        self.start, self.result_bytes = self._solution(profiled), profiled.result_bytes
        if not trains:  # nothing is tiled for the sake of a value that fusion keeps out of memory
            self.start = replace(self.start, peak=min(self.start.peak, self.peak_of(fuse(profiled.block))))

    @property
    def saves_beside_arena(self) -> bool:
        """Whether values cross a cut, and so count beside the arena and not in it."""
        return self._start.profiled.cut_beside_arena is not None

    def peak_of(self, block: Block) -> int:
        """Return the modelled peak of a block, with what has been learnt of scratch by now."""
        start = self._start.profiled
        return start.inner(block, start.sizes, 0).profile.peak

    def fastest(self, goal: Goal, effort: SearchEffort) -> Solution | None:
        """Find the fastest solution under the limit, or the first that is fast enough."""
        if self.start.peak <= goal.limit:
            return self.start
        best = None
        for found in self._tries(goal, effort):
            best = found if found.peak <= goal.limit else best
        return best

    def leanest(self, most_seconds: float, effort: SearchEffort) -> Solution:
        """Find the lowest peak within `most_seconds`, by bisecting on the limit.

        An effort that `keeps_misses` starts from the simple plan, so it has an answer however little it may
        work.
        """
        best, began, floor, failed = self.start, self._estimator.work, self.result_bytes, 0.0
        if effort.keeps_misses:
            goal = Goal(floor + (best.peak - floor) // _SIMPLE_SHARE, most_seconds, most_seconds)
            simple = self._fitted(self._policies.simple, goal, effort, set())[0]
            best = simple if simple.peak < best.peak and simple.seconds <= most_seconds else best
        for _ in range(effort.steps):
            high = best.peak - floor
            low = failed or max(high / _REACH, _FINEST / 2)
            # In a large program one failure can take all the work, so there is no stop before a success.
            is_spent = best is not self.start and self._estimator.work - began > effort.total
            if high <= max(1.1 * low, _FINEST) or is_spent:
                break
            limit = floor + int(middle := (low * high) ** 0.5)
            for found in self._tries(Goal(limit, most_seconds, most_seconds, best.policy), effort):
                if found.peak <= limit or (effort.keeps_misses and found.peak < best.peak):
                    best = found
            failed = failed if best.peak <= limit else middle
        return best

    def _tries(self, goal: Goal, effort: SearchEffort) -> Iterator[Solution]:
        """Yield each policy's result, unless that is slower than the best so far under the limit."""
        if goal.limit <= self.result_bytes:
            return
        best: Solution | None = None
        began, skipped, tiled = self._estimator.work, set[Policy](), set[Hashable]()
        enough_seconds = max(goal.enough_seconds, AS_FAST.of(self.start.seconds))
        order = self._order(goal.favourite, effort)
        for policy in order:
            aim = goal._replace(most_seconds=best.seconds) if best else goal
            if policy in skipped or (policy, aim.limit, aim.most_seconds) in self._failed:
                continue
            if not self._is_worth_trying(policy, best, goal, effort, began):
                continue
            found, used_share = self._fitted(policy, aim, effort, tiled)
            if found.seconds <= aim.most_seconds:
                best = found if found.peak <= goal.limit else best
                yield found
            if best is not found:
                self._failed.add((policy, aim.limit, aim.most_seconds))
            elif found.seconds <= enough_seconds:
                return
            if not used_share and effort.is_thorough:
                skipped.update(other for other in order if _differs_by_share(policy, other))

    def _order(self, favourite: Policy | None, effort: SearchEffort) -> list[Policy]:
        table, storing = self._policies, policies.WITH_A_STORE if self.means.store else ()
        listed = (*table.first, *storing[:1], *table.others, *storing) if effort.is_thorough else table.quick
        order = dict.fromkeys((favourite, *listed) if favourite else listed)
        # Phases serve loops, and their forms in two passes round differently.
        return [policy for policy in order if self.means.tiles or policy.method is not Method.PHASES]

    def _is_worth_trying(
        self, policy: Policy, best: Solution | None, goal: Goal, effort: SearchEffort, began: int
    ) -> bool:
        work = self._estimator.work - began
        takes_any = goal.enough_seconds >= goal.most_seconds
        if best is None and work > effort.hopeless:
            return False
        if work <= effort.bettering or not (best or takes_any):
            return True
        is_slow = best is None or best.seconds > AS_CHECKPOINTING.of(self.start.seconds)
        return effort.is_thorough and is_slow and (policy in policies.BY_HAND or policy.puts_away)

    def _fitted(
        self, policy: Policy, goal: Goal, effort: SearchEffort, tiled: set[Hashable]
    ) -> tuple[Solution, bool]:
        """Run one policy, and return its result and whether its `tile_share` made a difference."""
        operations, limit, began = len(self.start.block.ops), goal.limit, self._estimator.work
        work = effort.policy + effort.per_operation * operations
        if self.means.bytes is not None and policy.copies_program:
            work = min(work, self.means.bytes // policies.BYTES_PER_WORK)
            if work < policies.WORK_TO_COPY * operations:
                return self.start, False
        allowance = FitAllowance(self._estimator, goal.most_seconds - self.start.seconds, work)
        fitter = Fitter(
            self._start, policy, allowance, self._phaser, self.means.tiles, effort.keeps_misses, tiled
        )
        fitted = fitter.fit(limit)
        is_unchanged = fitted.profiled is self._start.profiled
        found = self.start if is_unchanged else self._solution(fitted.profiled, policy)
        _log.info(
            "limit %d, %s: peak %d, modelled %.3g s, work %d",
            *(limit, policy, found.peak, found.seconds, self._estimator.work - began),
        )
        return found, fitted.used_share

    def _solution(self, profiled: ProfiledBlock, policy: Policy | None = None) -> Solution:
        seconds = self._estimator.seconds(profiled.block.ops, profiled.sizes)
        return Solution(profiled.block, profiled.profile.peak, seconds, policy)


def _differs_by_share(policy: Policy, other: Policy) -> bool:
    has_shares = policy.tile_share is not None and other.tile_share is not None
    return (
        has_shares
        and other not in policies.BY_HAND
        and replace(other, tile_share=policy.tile_share) == policy
    )
