"""The plans of one capture, for calls of different sizes."""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple, Protocol

from lastuse.capture.capture import Capture
from lastuse.errors import BudgetError
from lastuse.ir.sizes import Sizes
from lastuse.jit.ahead import FAR, Ahead, Outlook
from lastuse.jit.executable import Executable
from lastuse.jit.streaming import StoredInputs
from lastuse.jit.thin_tiles import Tile, tile_of
from lastuse.plan.plan import Plan

_MOST_PLANS = 6
_THIN_CALLS = 4  # with thin tiles, after which one gets a plan of its own. It doubles each time.


class PlanKey(NamedTuple):
    """The key that tells apart the programs that are planned from one capture."""

    variant: Hashable  # a `Variant`
    for_ones: bool  # its padding masks hide nothing
    stored: StoredInputs = StoredInputs()
    copied: tuple[int, ...] = ()  # the positions of arguments with unexpected strides
    limit_bytes: int | None = None  # the limit on memory that it is planned for


class ExecutableMaker(Protocol):
    """A function that makes a plan for some sizes. It gives up soon on one that `is_optional`."""

    def __call__(self, sizes: Sizes, is_optional: bool) -> Executable: ...


class _Sized(NamedTuple):
    """A plan, with the most that it allows of each variable size in the program."""

    limits: list[int]
    executable: Executable
    tile: Tile | None

    def covers(self, wanted: list[int]) -> bool:
        return all(map(int.__le__, wanted, self.limits))


class PlanSet:
    """The plans of one program. Each serves every call in which no tensor is larger than planned for."""

    def __init__(self, capture: Capture) -> None:
        self._ahead = Ahead(capture)
        self._plans: list[_Sized] = []  # the smallest first
        self._last: Plan | None = None
        self._was_exact = False  # the last plan had no room for a longer cache
        self._thin_calls, self._most_thin_calls = 0, _THIN_CALLS

    def find(self, sizes: Sizes) -> Executable | None:
        """Return the smallest plan that serves these sizes, if there is one."""
        wanted = self._ahead.values(sizes)
        return next((item.executable for item in self._plans if item.covers(wanted)), None)

    def wants_smaller(self, found: Executable, sizes: Sizes) -> bool:
        """Count a call if the tiles of `found` are thin at its sizes, and say whether to plan for those."""
        tile = next((item.tile for item in self._plans if item.executable is found), None)
        if tile is None or not tile.is_thin(sizes):
            return False
        self._thin_calls += 1
        if self._thin_calls < self._most_thin_calls:
            return False
        self._thin_calls, self._most_thin_calls = 0, 2 * self._most_thin_calls
        return True

    def add_smaller(self, sizes: Sizes, make: ExecutableMaker) -> Executable:
        """Make and keep a plan for sizes that a larger plan serves already."""
        return self._insert(make(self._ahead.least(sizes), is_optional=False))

    def add(self, sizes: Sizes, make: ExecutableMaker, outlook: Outlook) -> Executable:
        """Make and keep a plan for these sizes, or for larger ones where they grow and there is room."""
        made = None
        for roomy in self._ahead.choices(sizes, self._last, outlook):
            try:
                made = make(roomy, is_optional=True)
                break
            except BudgetError as error:
                if not error.smallest:  # it is advice to make room, whatever the sizes
                    raise
        if made is None:
            made = make(self._ahead.least(sizes) if self._was_exact else sizes, is_optional=False)
        self._was_exact = all(made.plan.sizes[name] == sizes[name] for name in sizes)
        return self.keep(made)

    def keep(self, made: Executable) -> Executable:
        """Keep a plan, and take its sizes as those that later calls grow from."""
        self._last = made.plan
        return self._insert(made)

    def _insert(self, made: Executable) -> Executable:
        """Enter a plan, in place of those whose calls it can serve in about as little memory."""
        new = _Sized(self._ahead.values(made.plan.sizes), made, tile_of(made.plan))
        kept = [
            old for old in self._plans if not new.covers(old.limits) or self._is_far(old.executable, made)
        ]
        self._plans = sorted(
            [*kept[1 - _MOST_PLANS :], new], key=lambda item: item.executable.plan.peak_bytes
        )
        return made

    def _is_far(self, small: Executable, large: Executable) -> bool:
        return FAR * small.plan.peak_bytes < large.plan.peak_bytes
