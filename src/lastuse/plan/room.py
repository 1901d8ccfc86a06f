"""The derivation of one plan's budget from a limit on the whole process."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from lastuse.errors import BudgetError
from lastuse.plan.plan import Plan
from lastuse.plan.process import MARGIN_BYTES
from lastuse.support.units import format_bytes

_MiB = 1 << 20
_HEADROOM_BYTES = 32 * _MiB  # a plan leaves this for the next capture, where it can
_WARM_MARGIN_BYTES = 8 * _MiB
_BUDGET_STEP = 4 * _MiB  # budgets are rounded down to this, so that plans repeat
_SLOW = 1.5  # weights leave memory sooner than a plan is slowed this much
_WORTH_SPILLING = 8  # if that adds at least one part in this many to its room
_LEAST_SEARCH_BYTES, _MOST_SEARCH_BYTES = 8 * _MiB, 64 * _MiB

Maker = Callable[[int | str, int], Plan]  # from a budget, and the bytes that the search may take


class NoRoom(BudgetError):
    """The error that a limit leaves too little room for a good plan, as opposed to the user's own budget."""


class Room(NamedTuple):
    """A limit, and what else counts against it while a plan runs."""

    limit_bytes: int
    held_bytes: int
    growth_bytes: int = 0  # what the process has yet to gain outside the plan, such as an optimizer's state
    movable_bytes: int = 0  # of weights that could leave memory for a scratch file
    gradient_bytes: int = 0  # of the gradients of those
    others_bytes: int = 0  # of other tensors that could
    spare_share: float = 0.0  # of the limit, for what grows with it
    is_warm: bool = False  # a plan has run, so most of what the margin is for is among the held bytes
    buffer_bytes: int = 0  # what reading ahead would take

    @property
    def free_bytes(self) -> int:
        """What the limit leaves, after a margin, for a plan's working memory. It may be negative."""
        margin = _WARM_MARGIN_BYTES if self.is_warm else MARGIN_BYTES
        return int(self.limit_bytes * (1 - self.spare_share)) - margin - self.held_bytes - self.growth_bytes

    @property
    def budget_bytes(self) -> int:
        """What a plan gets of the free bytes. It leaves some for buffers, and for the next capture."""
        free = self.free_bytes
        wanted = free - min(free // 4, max(_HEADROOM_BYTES, self.buffer_bytes + _WARM_MARGIN_BYTES))
        return wanted - wanted % _BUDGET_STEP if wanted > 4 * _BUDGET_STEP else wanted

    @property
    def search_bytes(self) -> int:
        """What the search for a plan may take. It is a power of two, so that plans repeat."""
        share = min(max(self.free_bytes // 2, _LEAST_SEARCH_BYTES), _MOST_SEARCH_BYTES)
        return 1 << share.bit_length() - 1

    def refusal(self, peak_bytes: int, details: str = "") -> NoRoom:
        """Build the error for a plan of `peak_bytes` that does not fit, naming a limit that would work."""
        needed = self.held_bytes + self.growth_bytes + peak_bytes + MARGIN_BYTES + _HEADROOM_BYTES
        smallest = int(needed / (1 - self.spare_share))
        smallest += -smallest % _MiB
        held = format_bytes(self.held_bytes)
        if self.growth_bytes >= _MiB:
            held += f" and will keep {format_bytes(self.growth_bytes)} more"
        message = (
            f"the process does not fit in {format_bytes(self.limit_bytes)}: it holds {held}, and the "
            f'smallest plan needs {format_bytes(peak_bytes)}. With a margin, memory="{smallest // _MiB}MiB" '
            f"works.\n{details}"
        )
        return NoRoom(message.rstrip(), smallest)


def plan_in_room(make: Maker, budget: int | str | None, measure: Callable[[], Room]) -> Plan:
    """Make a plan that fits under the limit and in `budget`. Planning takes memory, so it measures again.

    Where there are movable weights, `NoRoom` also says that the plan would do better without them.
    """
    room = measure()
    if room.movable_bytes and room.free_bytes < max(
        room.movable_bytes // _WORTH_SPILLING, room.gradient_bytes
    ):
        raise NoRoom("the weights must leave memory")
    while True:
        plan, free = _within(make, budget, room, measure), room.free_bytes
        movable = room.movable_bytes + room.others_bytes
        if plan.slowdown > _SLOW and budget is None and movable * _WORTH_SPILLING > max(free, 0):
            raise NoRoom("the weights had better leave memory")
        room = measure()
        if plan.layout.peak_bytes <= room.free_bytes:
            return plan
        if room.free_bytes >= free or isinstance(budget, str):
            raise room.refusal(plan.layout.peak_bytes)


def _within(make: Maker, budget: int | str | None, room: Room, measure: Callable[[], Room]) -> Plan:
    free, wanted = room.free_bytes, max(room.budget_bytes, 0)
    if isinstance(budget, str) or (budget is not None and budget <= wanted):
        return make(budget, room.search_bytes)
    try:
        return make(wanted, room.search_bytes)
    except BudgetError as error:
        smallest, details = error.smallest, error.details
    if budget is not None and budget < smallest:
        return make(budget, room.search_bytes)
    if smallest <= free or smallest <= (room := measure()).free_bytes:  # the process may have shrunk since
        return make(smallest, room.search_bytes)
    raise room.refusal(smallest, details if free > 0 else "")
