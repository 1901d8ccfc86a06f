"""The search over policies and limits. It counts its effort in work, so it ends the same way on every run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from lastuse.analysis.profile import Estimator
from lastuse.ir.nodes import Block, Var
from lastuse.ir.operators import Operators
from lastuse.ir.sizes import Sizes
from lastuse.passes.schedule import schedule
from lastuse.plan.fitting import Fitter, Policy

_WIDE = (0, None, 1, 2)
_SHARES = (0.25, 0.45, 0.12, 0.0)
_GOOD_ENOUGH = 1.01
_WORK = 1_500_000  # after this much, a search that has some answer takes it
_FINEST = 64 << 10


@dataclass(frozen=True)
class Found:
    block: Block
    peak: int
    seconds: float


class Search:
    def __init__(
        self, block: Block, operators: Operators, sizes: Sizes, given: Iterable[Var], exact: bool
    ) -> None:
        self._estimator, self._sizes = Estimator(operators), sizes
        self._fitter = Fitter(self._estimator, given, may_tile=not exact)
        self._favourite: Policy | None = None
        as_written = self._fitter.terrain(block, sizes)
        reordered = self._fitter.terrain(schedule(as_written.liveness, sizes), sizes)
        # Of two orders with one peak, the scheduled one has its views and masks next to their readers.
        best = reordered if reordered.profile.peak <= as_written.profile.peak else as_written
        self.start = self._found(best.block)
        self.result_bytes = max(best.profile.before[-1], 0)

    def _found(self, block: Block) -> Found:
        peak = self._fitter.terrain(block, self._sizes).profile.peak
        return Found(block, peak, self._estimator.seconds(block.ops, self._sizes))

    def _attempts(self, limit: int) -> Iterator[tuple[Policy, Found | None]]:
        def attempt(policy: Policy) -> tuple[Policy, Found | None]:
            block = self._fitter.fit(self.start.block, self._sizes, limit, policy)
            return policy, block and self._found(block)

        favourite = self._favourite
        if favourite:
            yield attempt(favourite)
        yield from (attempt(Policy(wide)) for wide in _WIDE if Policy(wide) != favourite)
        for wide in _WIDE[:2]:
            for share in _SHARES:
                yield attempt(Policy(wide, share))
                if not self._fitter.could_evict:
                    break

    def fastest(self, limit: int, most_seconds: float, first: bool = False) -> Found | None:
        """The fastest plan found under `limit`, or with `first` any that is fast enough."""
        if self.start.peak <= limit:
            return self.start
        best, work = None, self._estimator.work
        for policy, found in self._attempts(limit) if limit > self.result_bytes else ():
            if found and found.seconds <= (best.seconds if best else most_seconds):
                best, self._favourite = found, policy
            spent = self._estimator.work - work
            if best and (first or spent > _WORK or best.seconds <= _GOOD_ENOUGH * self.start.seconds):
                break
            if first and spent > _WORK // 3:
                break
        return best

    def leanest(self, most_seconds: float, steps: int) -> list[Found]:
        """Plans within `most_seconds`, each with a lower peak than the last, by bisecting on the limit."""
        self._favourite = None
        plans, work = [self.start], self._estimator.work
        floor = self.result_bytes
        low = max((self.start.peak - floor) / 2 ** (steps + 2), _FINEST / 2)
        for _ in range(steps):
            high = plans[-1].peak - floor
            if high <= max(1.1 * low, _FINEST) or self._estimator.work - work > _WORK * steps // 4:
                break
            middle = (low * high) ** 0.5
            if found := self.fastest(floor + int(middle), most_seconds, first=True):
                plans.append(found)
            else:
                low = middle
        return plans
