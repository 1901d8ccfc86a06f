"""The attempts to meet a budget, and the choice of the limit for the next one.

The search meets a limit on modelled bytes. Measured scratch, packing and results can take the real plan over
that, so the best limit lies below the budget. Until a plan fits, the limit is lowered by what the last one
missed by. After that it is bisected, to win back speed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

MOST_ATTEMPTS = 5
_LAST_REPEATED = 2  # the number of the last attempt that a corrected model of scratch can repeat
_MARGIN_PARTS = (
    256  # the first cut goes one such part of the budget further than it must; each next, twice that
)
_RESOLUTION_PARTS = 16  # bisection ends when its interval is one such part of the budget
_AS_FAST = 1.02  # a plan within this ratio of the first is not worth bettering
_AS_FAST_AS_LAST = 1.03


@dataclass(frozen=True)
class Attempt:
    """One search under a limit, and the size of its solution once that was traced and packed."""

    number: int  # from 1
    limit_bytes: int
    modelled_bytes: int
    packed_bytes: int
    slowdown: float
    fits: bool  # the packed plan is within the budget
    corrected_scratch: bool  # the trace found more scratch than was modelled

    @property
    def is_repeated(self) -> bool:
        """Whether the miss is blamed on the model of scratch, so that the same limit is tried afresh."""
        return not self.fits and self.corrected_scratch and self.number <= _LAST_REPEATED

    def __str__(self) -> str:
        verdict = "fits" if self.fits else "over the budget"
        return (
            f"attempt {self.number}: limit {self.limit_bytes}, modelled {self.modelled_bytes}, "
            f"packed {self.packed_bytes} bytes, slowdown {self.slowdown:.3f}: {verdict}"
            + ("; the model of scratch was corrected" if self.corrected_scratch else "")
        )


def next_limit(
    attempts: Sequence[Attempt], budget: int, result_bytes: int, expected_miss: int = 0
) -> int | None:
    """Choose the limit to search under next, or None to stop. No limit below `result_bytes` can be met.

    `expected_miss` is what measured scratch and packing added to an earlier plan of the program.
    """
    if not attempts:
        return budget - max(min(expected_miss, (budget - result_bytes) // 4), 0)
    if len(attempts) >= MOST_ATTEMPTS:
        return None
    last = attempts[-1]
    if last.is_repeated:
        return last.limit_bytes
    low, high = _interval(attempts, budget)
    is_fast = last.slowdown <= _AS_FAST * _first_slowdown(attempts)
    if last.fits and (is_fast or high - low <= budget // _RESOLUTION_PARTS):
        return None
    if low:
        return (low + high) // 2
    margin = budget // _MARGIN_PARTS * 2 ** (last.number - 1)
    return high - min(last.packed_bytes - budget + margin, (high - result_bytes) // 2)


def enough_slowdown(attempts: Sequence[Attempt]) -> float:
    """Return the slowdown at which the next search may stop: about that of the last attempt."""
    return _AS_FAST_AS_LAST * attempts[-1].slowdown if attempts else 0.0


def _interval(attempts: Sequence[Attempt], budget: int) -> tuple[int, int]:
    """The latest limit that gave a fit, or 0, and the latest that is known to be too high."""
    low, high = 0, budget
    for attempt in attempts:
        if attempt.fits:
            low = attempt.limit_bytes
        elif not attempt.is_repeated:
            high = min(attempt.limit_bytes, attempt.modelled_bytes)
    return low, high


def _first_slowdown(attempts: Sequence[Attempt]) -> float:
    """Return the slowdown of the first attempt since the search began afresh, whose limit was highest."""
    repeated = max((attempt.number for attempt in attempts if attempt.is_repeated), default=0)
    return attempts[repeated].slowdown
