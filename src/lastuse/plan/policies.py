"""The strategies that the search tries, in their order, and how much work and slowdown it may spend.

`docs/architecture.md` has a worked example.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import StrEnum
from math import inf
from typing import NamedTuple


class Method(StrEnum):
    """A way to choose the values that are recomputed."""

    CHEAPEST = "cheapest"  # one by one, at the least cost a byte, and more than once if need be
    CHECKPOINTS = "checkpoints"  # all between the narrowest points of forward, once
    PHASES = "phases"  # all that would otherwise live from one loop to the next


@dataclass(frozen=True)
class Policy:
    """One strategy for combining tiling and recomputation."""

    method: Method = Method.CHEAPEST
    # The part of the limit that recomputation leaves free for tiles. With None, values are made again only
    # where tiling is not enough.
    tile_share: float | None = None
    # Which of the widest loops, such as one over the batch, goes outermost. 0 is the widest of all.
    outer_loop: int | None = None
    puts_away: bool = False  # what is still idle after recomputation waits in a store

    @property
    def copies_program(self) -> bool:
        """Whether it tries loops around most of the program, each of which is a copy of that."""
        return self.outer_loop is not None or self.method is Method.PHASES

    def __str__(self) -> str:
        text = f"{self.method}, tile share {self.tile_share}, outer loop {self.outer_loop}"
        return text + ", puts away" * self.puts_away


def _with_shares(method: Method, *shares: float, outer_loop: int | None = None) -> tuple[Policy, ...]:
    return tuple(Policy(method, share, outer_loop) for share in shares)


class Policies(NamedTuple):
    """The policies for one kind of program."""

    simple: Policy  # what people do by hand; it takes a time that is linear in the program
    quick: tuple[Policy, ...]  # those that slow a program little, for a search without a budget
    first: tuple[Policy, ...]  # one of each kind, which a thorough search tries before `others`
    others: tuple[Policy, ...]


_TILING = tuple(Policy(outer_loop=rank) for rank in (0, None, 1, 2))
_MICRO_BATCHES = _with_shares(Method.CHEAPEST, 0.3, 0.5, 0.12, 0.0, outer_loop=0)
_CHECKPOINTS = _with_shares(Method.CHECKPOINTS, 0.0, 0.15, 0.4)
_PHASES = _with_shares(Method.PHASES, 0.12, 0.4, 0.9)
_CHECKPOINTS_IN_MICRO_BATCHES = _with_shares(Method.CHECKPOINTS, 0.0, 0.15, 0.4, outer_loop=0)
_EVICTING = _with_shares(Method.CHEAPEST, 0.3, 0.5, 0.12, 0.0)

FOR_INFERENCE = Policies(
    simple=Policy(),
    quick=(*_TILING[:3], _EVICTING[0]),
    first=(*_TILING, *_MICRO_BATCHES[:1], *_PHASES),
    others=(*_MICRO_BATCHES, *_CHECKPOINTS, *_CHECKPOINTS_IN_MICRO_BATCHES, *_EVICTING),
)
FOR_TRAINING = Policies(
    simple=_CHECKPOINTS[0],
    quick=(_MICRO_BATCHES[0], _CHECKPOINTS[0], _EVICTING[2], Policy()),
    first=(*_MICRO_BATCHES, _TILING[0], *_CHECKPOINTS),
    others=(*_PHASES, *_CHECKPOINTS_IN_MICRO_BATCHES, *_EVICTING, *_TILING),
)
# A thorough search that has no good answer tries these however much work the others have taken.
BY_HAND = (_CHECKPOINTS[0], _PHASES[-1])
WITH_A_STORE = (
    Policy(Method.CHECKPOINTS, tile_share=0.6, puts_away=True),
    Policy(Method.CHEAPEST, tile_share=0.4, puts_away=True),
    Policy(Method.CHECKPOINTS, tile_share=0.95, puts_away=True),
)


class Slowdown(NamedTuple):
    """The modelled time that a plan may take: a ratio to the program as captured, and seconds on top."""

    ratio: float
    seconds: float = 0.0

    def of(self, seconds: float) -> float:
        """Return the time allowed to a program that took `seconds` as captured."""
        return seconds * self.ratio + self.seconds


AS_FAST = Slowdown(1.02)  # not worth bettering
FOR_ANY_SAVING = Slowdown(1.05)  # without a budget, this much is spent on whatever memory it saves
BY_DEFAULT = Slowdown(1.17)  # it leaves the model of time some room below the 1.2 that is promised
FOR_LESS_THAN_HALF = Slowdown(1.14)  # in training, on going below half of eager's memory
AS_CHECKPOINTING = Slowdown(1.4)  # about one more forward
AS_THE_NET = Slowdown(1.7, 0.01)  # about what scratch files make of a call that has no plan
MINIMAL = Slowdown(2.6, 2e-4)  # for budget="min"
MINIMAL_ON_GPU = Slowdown(2.6, 0.04)  # a small model there is all launches, so no tile would be allowed
MOST_FOR_A_BUDGET = Slowdown(8.0, 0.25)  # a budget that needs more than this is refused
WITHOUT_ARENA = 1.15  # what page faults make of a plan's time


@dataclass(frozen=True)
class SearchEffort:
    """The limits on a search's work. Work counts operations visited, and a million take about a second."""

    policy: int  # for one policy at one limit, with `per_operation` more for each operation of the program
    per_operation: int
    bettering: int  # for one limit; after that, a search that has an answer takes it
    hopeless: float = inf  # for one limit; after that, a search that has none gives up
    total: int = 0  # for all limits; after that, a search that has an answer tries no other limit
    steps: int = 0  # of a bisection on the limit
    is_thorough: bool = True  # it tries every policy, and not only the quick ones
    keeps_misses: bool = False  # a block that stays above its limit counts if it is the smallest yet


FOR_A_BUDGET = SearchEffort(
    policy=300_000, per_operation=100, bettering=400_000, hopeless=1_500_000, total=1_200_000
)
FOR_THE_LEAST = SearchEffort(
    policy=100_000,
    per_operation=100,
    bettering=200_000,
    hopeless=600_000,
    total=1_050_000,
    steps=7,
    keeps_misses=True,
)
FOR_A_FIRST_LOOK = replace(FOR_A_BUDGET, hopeless=400_000)
FOR_A_REFUSAL = replace(FOR_THE_LEAST, hopeless=300_000, total=600_000)
FOR_A_TRY = SearchEffort(policy=100_000, per_operation=60, bettering=250_000, hopeless=350_000)
FOR_A_SHARE = SearchEffort(policy=50_000, per_operation=40, bettering=100_000, hopeless=250_000)
FOR_NO_BUDGET = SearchEffort(
    policy=30_000, per_operation=20, bettering=60_000, total=160_000, steps=5, is_thorough=False
)

# Of a policy that copies the program: the memory that a unit of its work takes, and its least work for each
# operation. Under a limit it is cut short or left out by these. The others take about what the plan does.
BYTES_PER_WORK, WORK_TO_COPY = 100, 40


class Decisions(NamedTuple):
    """The choices of a search for one plan, which the plan for similar sizes takes over."""

    policy: Policy
    bytes_before: int  # the modelled temporaries of the program as it was captured
    bytes_after: int
    unmodelled_bytes: int  # what measured scratch and packing then added
