"""The sizes to plan for, ahead of a call's own, so that the calls after it need no new plan."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from math import ceil
from typing import NamedTuple

from lastuse.capture.capture import Capture
from lastuse.ir.sizes import Size, Sizes, depends_on_data, evaluate, holds, is_symbol, is_symbolic, symbols_of
from lastuse.ir.types import TensorType
from lastuse.plan.plan import Plan

_CREEP = 2  # without a bound on memory, a size that grows by less than this is expected to go on growing
# The shares of a size that are planned ahead, as far as there is room.
_FOR_A_CACHE, _FOR_A_TIGHT_CACHE, _LEAST_FOR_A_CACHE, _FOR_A_SIZE = 1 / 2, 1 / 8, 1 / 32, 1 / 4
_BISECTIONS = 6
_ROUNDEST = 64  # the largest multiple that a size is taken to be held to
_SHORTEST_CACHE = 256
_CALLS_AHEAD = 8  # a cache is taken to be at least as long as it grows in so many calls
FAR = 4  # sizes or plans that differ by this factor in bytes are not served by one plan
_LEAPS = (16, 4)  # the factors by which sizes are planned ahead, while every tensor stays small
_SMALL = 4 << 20


class Outlook(NamedTuple):
    """How far ahead of a call's sizes it is worth planning."""

    may_leap: bool  # far ahead of any size, where that takes little memory
    is_bounded: bool  # a budget or a limit holds, so a plan for larger sizes takes no more memory
    has_example: bool  # the first call has the largest sizes, by `dynamic=True`
    # Whether a limit has room for the arguments at some sizes, beside a plan with some peak.
    has_room: Callable[[Sizes, int], bool] | None


class Ahead:
    """The variable sizes of one capture, and how far each may be expected to grow."""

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

    def values(self, sizes: Sizes) -> list[int]:
        """Of each variable size in the program, for these values of its symbols."""
        return [evaluate(size, sizes) for size in self._sizes]

    def choices(self, sizes: Sizes, last: Plan | None, outlook: Outlook) -> list[Sizes]:
        """Larger sizes that are worth planning for, the best first."""
        return [*(self._leaps(sizes) if outlook.may_leap else ()), *self._roomy(sizes, last, outlook)]

    def least(self, sizes: Sizes) -> Sizes:
        """With room for a cache to grow a little. With none it would be planned again at each token."""
        least = self._ahead(sizes, dict.fromkeys(self._growing, _LEAST_FOR_A_CACHE))
        return least if self._covers(least, sizes) else sizes

    def _leaps(self, sizes: Sizes) -> list[Sizes]:
        ahead = self._ahead(sizes, dict.fromkeys(self._growing, _FOR_A_CACHE))
        leaps = [{name: max(size * factor, ahead[name]) for name, size in sizes.items()} for factor in _LEAPS]
        return [
            leap
            for leap in leaps
            if self._covers(leap, sizes) and all(type_.bytes_at(leap) <= _SMALL for type_ in self._varying)
        ]

    def _roomy(self, sizes: Sizes, plan: Plan | None, outlook: Outlook) -> list[Sizes]:
        """Some of them cover the last plan's sizes too."""
        last = plan.sizes if plan else sizes
        grown = [
            name
            for name, size in sizes.items()
            if last[name] < size and (outlook.is_bounded or size <= last[name] * _CREEP + 1)
        ]
        if plan is None and outlook.is_bounded and not (outlook.has_example or self._growing):
            grown = list(sizes)
        shares = dict.fromkeys(grown, _FOR_A_SIZE / max(len(grown), 1))
        found: list[Sizes] = []
        for share in self._cache_shares(sizes, plan, outlook):
            ahead = self._ahead(sizes, shares | dict.fromkeys(self._growing, share))
            union = {name: max(size, last[name]) for name, size in ahead.items()}
            is_near = self._bytes(union) <= FAR * max(self._bytes(ahead), self._bytes(last))
            for roomy in (union, ahead) if is_near else (ahead,):
                if roomy != sizes and roomy not in found and self._covers(roomy, sizes):
                    found.append(roomy)
        return found

    def _cache_shares(self, sizes: Sizes, plan: Plan | None, outlook: Outlook) -> list[float]:
        """By how much to plan a cache ahead. Under a limit, the first is as far as there seems to be room."""
        if not self._growing or outlook.has_room is None:
            return [_FOR_A_CACHE, _FOR_A_TIGHT_CACHE]
        low, high, share = 0.0, _FOR_A_CACHE, _FOR_A_CACHE
        for _ in range(_BISECTIONS):
            ahead = self._ahead(sizes, dict.fromkeys(self._growing, share))
            scale = self._bytes(ahead) / max(self._bytes(plan.sizes), 1) if plan else 0
            if outlook.has_room(ahead, int(plan.peak_bytes * scale) if plan else 0):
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
                added = evaluate(self._growing[name], sizes)
                ahead[name] += int(share * max(sizes[name], _SHORTEST_CACHE, _CALLS_AHEAD * added))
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


def _growing_symbols(capture: Capture) -> dict[str, Size]:
    """Return by how much a call raises each symbol for the next, by making a cache longer."""
    block, found = capture.block, dict[str, Size]()
    for donation in capture.donations:
        old, new = block.params[donation.param].tensor, block.results[donation.result].tensor
        for before, after in zip(old.shape, new.shape, strict=False):
            if not (is_symbol(before) and is_symbolic(after)) or depends_on_data(after):
                continue
            if after != before and (added := after - before).is_nonnegative:
                found[before.name] = added if added.free_symbols else int(added)
    return found
