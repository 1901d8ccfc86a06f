"""The plans of one capture, for calls of different sizes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

from lastuse.capture.capture import Capture
from lastuse.errors import BudgetError
from lastuse.ir.sizes import Size, Sizes, depends_on_data, evaluate, holds, is_symbol, is_symbolic, symbols_of
from lastuse.ir.types import TensorType
from lastuse.jit.executable import Executable
from lastuse.jit.streaming import StoredInputs

_MOST_PLANS = 6
_CREEP = 1.25  # a size that grows by less than this is expected to go on growing
_HEADROOMS = (1 / 2, 1 / 8, 1 / 32)  # the shares of it that are added, as far as the budget allows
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
        self._last: Sizes = {}

    def find(self, sizes: Sizes) -> Executable | None:
        wanted = [evaluate(size, sizes) for size in self._sizes]
        return next((item.executable for item in self._plans if item.covers(wanted)), None)

    def add(self, sizes: Sizes, make: Callable[[Sizes], Executable], may_leap: bool = False) -> Executable:
        """Plans ahead of a size that creeps up, as a cache's length does, where the budget allows.

        With `may_leap` it plans far ahead of any size, where that takes little memory.
        """
        made = None
        for roomy in [*(self._leaps(sizes) if may_leap else ()), *self._roomy(sizes)]:
            try:
                made = make(roomy)
                break
            except BudgetError as error:
                if not error.smallest:  # it is advice to make room, whatever the sizes
                    raise
        made = made or make(sizes)
        self._last = made.plan.sizes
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
        ahead = self._ahead(sizes, self._growing, _HEADROOMS[0])
        leaps = [{name: max(size * factor, ahead[name]) for name, size in sizes.items()} for factor in _LEAPS]
        return [
            leap
            for leap in leaps
            if self._covers(leap, sizes) and all(type_.bytes_at(leap) <= _SMALL for type_ in self._varying)
        ]

    def _roomy(self, sizes: Sizes) -> list[Sizes]:
        """Larger sizes that are worth planning for, the best first. Some cover the last plan's too."""
        last = self._last or sizes
        creeping = {name for name, size in sizes.items() if last[name] < size or not self._last}
        found: list[Sizes] = []
        for share in _HEADROOMS:
            ahead = self._ahead(sizes, creeping | self._growing, share)
            union = {name: max(size, last[name]) for name, size in ahead.items()}
            is_near = self._bytes(union) <= _UNION * max(self._bytes(ahead), self._bytes(last))
            for roomy in (union, ahead) if is_near else (ahead,):
                if roomy != sizes and roomy not in found and self._covers(roomy, sizes):
                    found.append(roomy)
        return found

    def _ahead(self, sizes: Sizes, names: set[str], share: float) -> Sizes:
        """Sizes that a condition relates grow by the same amount, as a mask does with a cache."""
        least = dict.fromkeys(self._growing, _SHORTEST_CACHE)
        extras = {name: int(share * max(sizes[name], least.get(name, 0))) for name in names}
        ahead = {name: size + extras.get(name, 0) for name, size in sizes.items()}
        for condition in self._conditions:
            if not holds(condition, ahead):
                related = symbols_of(condition)
                extra = max(ahead[name] - sizes[name] for name in related)
                ahead.update({name: sizes[name] + extra for name in related})
        return ahead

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
