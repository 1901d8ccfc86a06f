"""The plans of one capture, for calls of different sizes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from math import ceil
from typing import NamedTuple, Protocol

from lastuse.capture.capture import Capture
from lastuse.errors import BudgetError
from lastuse.ir.sizes import Size, Sizes, depends_on_data, evaluate, holds, is_symbol, is_symbolic, symbols_of
from lastuse.ir.types import TensorType
from lastuse.jit.executable import Executable
from lastuse.jit.streaming import StoredInputs
from lastuse.plan.plan import Plan

_MOST_PLANS = 6
_CREEP = 2  # without a bound on memory, a size that grows by less than this is expected to go on growing
# The shares of a size that are planned ahead, as far as there is room.
_FOR_A_CACHE, _FOR_A_TIGHT_CACHE, _LEAST_FOR_A_CACHE, _FOR_A_SIZE = 1 / 2, 1 / 8, 1 / 32, 1 / 4
_BISECTIONS = 6
_ROUNDEST = 64  # the largest multiple that a size is taken to be held to
_SHORTEST_CACHE = 256
_UNION = 4
_LEAPS = (16, 4)  # the factors by which sizes are planned ahead, while every tensor stays small
_SMALL = 4 << 20


class PlanKey(NamedTuple):
    """What tells apart the programs that are planned from one capture."""

    variant: Hashable  # a `Variant`
    for_ones: bool  # its padding masks hide nothing
    stored: StoredInputs = StoredInputs()
    copied: tuple[int, ...] = ()  # the positions of arguments with unexpected strides
    limit_bytes: int | None = None  # the limit on memory that it is planned for


class Outlook(NamedTuple):
    """How far ahead of a call's sizes it is worth planning."""

    may_leap: bool  # far ahead of any size, where that takes little memory
    is_bounded: bool  # a budget or a limit holds, so a plan for larger sizes takes no more memory
    has_example: bool  # the first call has the largest sizes, by `dynamic=True`
    # Whether a limit has room for the arguments at some sizes, beside a plan with some peak.
    has_room: Callable[[Sizes, int], bool] | None


class Maker(Protocol):
    """What makes a plan. It gives up soon on one that `is_optional`."""

    def __call__(self, sizes: Sizes, is_optional: bool) -> Executable: ...


class _Sized(NamedTuple):
    """A plan, with the most that it allows of each variable size in the program."""

    limits: list[int]
    executable: Executable

    def covers(self, wanted: list[int]) -> bool:
        return all(map(int.__le__, wanted, self.limits))


class PlanSet:
    """The plans of one program. Each serves every call in which no tensor is larger than planned for."""

    def __init__(self, capture: Capture) -> None:
        block = capture.block
        types = {var.type for var in (*block.params, *(var for op in block.walk() for var in op.results))}
        sizes = {size for type_ in types for size in getattr(type_, "shape", ())}
        self._sizes: list[Size] = [size for size in sizes if is_symbolic(size) and not depends_on_data(size)]
        self._varying = [
            item
            for item in types
            if isinstance(item, TensorType) and not (item.is_static or item.depends_on_data)
        ]
        self._inputs = [var.type for var in block.params if isinstance(var.type, TensorType)]
        self._conditions = list(capture.symbols.conditions)
        self._growing = _growing_symbols(capture)
        self._plans: list[_Sized] = []  # the smallest first
        self._last: Plan | None = None
        self._was_exact = False  # the last plan had no room for a longer cache

    def find(self, sizes: Sizes) -> Executable | None:
        wanted = [evaluate(size, sizes) for size in self._sizes]
        return next((item.executable for item in self._plans if item.covers(wanted)), None)

    def add(self, sizes: Sizes, make: Maker, outlook: Outlook) -> Executable:
        """Plans ahead of the sizes that grow, as far as there is room."""
        made = None
        for roomy in [*(self._leaps(sizes) if outlook.may_leap else ()), *self._roomy(sizes, outlook)]:
            try:
                made = make(roomy, is_optional=True)
                break
            except BudgetError as error:
                if not error.smallest:  # it is advice to make room, whatever the sizes
                    raise
        if made is None:
            # A cache with room for one more token at a time would be planned at each, so it is refused.
            least = self._ahead(sizes, dict.fromkeys(self._growing, _LEAST_FOR_A_CACHE))
            made = make(least if self._was_exact and self._covers(least, sizes) else sizes, is_optional=False)
        self._was_exact = all(made.plan.sizes[name] == sizes[name] for name in sizes)
        return self.keep(made)

    def keep(self, made: Executable) -> Executable:
        """It takes the place of those whose calls it can serve in about as little memory."""
        self._last = made.plan
        new = _Sized([evaluate(size, made.plan.sizes) for size in self._sizes], made)
        kept = [
            old for old in self._plans if not new.covers(old.limits) or self._is_far(old.executable, made)
        ]
        self._plans = sorted(
            [*kept[1 - _MOST_PLANS :], new], key=lambda item: item.executable.plan.peak_bytes
        )
        return made

    def _is_far(self, small: Executable, large: Executable) -> bool:
        return _UNION * small.plan.peak_bytes < large.plan.peak_bytes

    def _leaps(self, sizes: Sizes) -> list[Sizes]:
        ahead = self._ahead(sizes, dict.fromkeys(self._growing, _FOR_A_CACHE))
        leaps = [{name: max(size * factor, ahead[name]) for name, size in sizes.items()} for factor in _LEAPS]
        return [
            leap
            for leap in leaps
            if self._covers(leap, sizes) and all(type_.bytes_at(leap) <= _SMALL for type_ in self._varying)
        ]

    def _roomy(self, sizes: Sizes, outlook: Outlook) -> list[Sizes]:
        """Larger sizes that are worth planning for, the best first. Some cover the last plan's too."""
        last = self._last.sizes if self._last else sizes
        grown = [
            name
            for name, size in sizes.items()
            if last[name] < size and (outlook.is_bounded or size <= last[name] * _CREEP + 1)
        ]
        if self._last is None and outlook.is_bounded and not (outlook.has_example or self._growing):
            grown = list(sizes)
        shares = dict.fromkeys(grown, _FOR_A_SIZE / max(len(grown), 1))
        found: list[Sizes] = []
        for share in self._cache_shares(sizes, outlook):
            ahead = self._ahead(sizes, shares | dict.fromkeys(self._growing, share))
            union = {name: max(size, last[name]) for name, size in ahead.items()}
            is_near = self._bytes(union) <= _UNION * max(self._bytes(ahead), self._bytes(last))
            for roomy in (union, ahead) if is_near else (ahead,):
                if roomy != sizes and roomy not in found and self._covers(roomy, sizes):
                    found.append(roomy)
        return found

    def _cache_shares(self, sizes: Sizes, outlook: Outlook) -> list[float]:
        """By how much to plan a cache ahead. Under a limit, the first is as far as there seems to be room."""
        if not self._growing or outlook.has_room is None:
            return [_FOR_A_CACHE, _FOR_A_TIGHT_CACHE]
        low, high, share = 0.0, _FOR_A_CACHE, _FOR_A_CACHE
        for _ in range(_BISECTIONS):
            ahead = self._ahead(sizes, dict.fromkeys(self._growing, share))
            scale = self._bytes(ahead) / max(self._bytes(self._last.sizes), 1) if self._last else 0
            if outlook.has_room(ahead, int(self._last.peak_bytes * scale) if self._last else 0):
                low = share
            else:
                high = share
            share = (low + high) / 2
        if low < _LEAST_FOR_A_CACHE:
            return [_FOR_A_TIGHT_CACHE]
        return [low, low / 4]

    def _ahead(self, sizes: Sizes, shares: Mapping[str, float]) -> Sizes:
        """Sizes that a condition relates grow by the same amount, as a mask does with a cache."""
        ahead = dict(sizes)
        for name, share in shares.items():
            if name in self._growing:
                ahead[name] += int(share * max(sizes[name], _SHORTEST_CACHE))
            else:  # a model may require it to be a multiple, as one that halves an image does
                ahead[name] += ceil(share * sizes[name] / (step := self._step(name, sizes))) * step
        for condition in self._conditions:
            if not holds(condition, ahead):
                related = symbols_of(condition)
                extra = max(ahead[name] - sizes[name] for name in related)
                ahead.update({name: sizes[name] + extra for name in related})
        return ahead

    def _step(self, name: str, sizes: Sizes) -> int:
        """The least power of two by which a size can grow without breaking a condition on it alone."""
        own = [condition for condition in self._conditions if symbols_of(condition) == {name}]
        steps = (1 << power for power in range(_ROUNDEST.bit_length()))
        return next(
            (step for step in steps if all(holds(item, {name: sizes[name] + step}) for item in own)), 1
        )

    def _covers(self, roomy: Sizes, sizes: Sizes) -> bool:
        allowed = all(holds(condition, roomy) for condition in self._conditions)
        return allowed and all(evaluate(size, sizes) <= evaluate(size, roomy) for size in self._sizes)

    def _bytes(self, sizes: Sizes) -> int:
        return sum(type_.bytes_at(sizes) for type_ in self._inputs if not type_.is_static)


def _growing_symbols(capture: Capture) -> set[str]:
    """Those that a call raises for the next, by replacing a tensor in its arguments with a longer one."""
    block, found = capture.block, set[str]()
    for donation in capture.donations:
        old, new = block.params[donation.param].tensor, block.results[donation.result].tensor
        for before, after in zip(old.shape, new.shape, strict=False):
            if is_symbol(before) and is_symbolic(after) and (after - before).is_positive:
                found.add(before.name)
    return found
