"""A plan made ready to run, and the plans of one capture."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from lastuse.engines import Runner, build_runner
from lastuse.errors import BudgetError
from lastuse.ir.nodes import Block, Program
from lastuse.ir.sizes import Size, Sizes, depends_on_data, evaluate, is_symbolic
from lastuse.plan.plan import Plan
from lastuse.runtime.arena import Arena, Stats, new_counters

_MOST_PLANS = 6
_CREEP, _HEADROOM = 1.25, 1.5  # a size that grows by less than the first is planned for at the second
_UNION = 4


class Recorder(threading.local):
    """The counters of this thread's last call."""

    counters: Any = None

    @property
    def stats(self) -> Stats:
        return Stats() if self.counters is None else Stats(*self.counters[1:])


class Executable:
    def __init__(self, plan: Plan, engine: str) -> None:
        self.plan = plan
        self.program = Program({"main": plan.function})
        self.runner = build_runner(self.program, engine)
        self._arena = Arena(plan.layout)

    def run(self, inputs: list[Any], recorder: Recorder, runner: Runner | None = None) -> tuple[Any, ...]:
        """Empties `inputs`. The program has its casts and its backward in it, so torch adds neither."""
        counters = new_counters()
        try:
            with torch.no_grad(), torch._C._DisableAutocast():
                return self._arena.run(runner or self.runner, inputs, counters)
        finally:
            recorder.counters = counters


class Plans:
    """A plan serves every call in which no tensor is larger than it was planned for."""

    def __init__(self, block: Block) -> None:
        types = {var.type for var in (*block.params, *(var for op in block.walk() for var in op.results))}
        sizes = {size for type_ in types for size in getattr(type_, "shape", ())}
        self._sizes: list[Size] = [size for size in sizes if is_symbolic(size) and not depends_on_data(size)]
        self._inputs = [var.type for var in block.params if hasattr(var.type, "shape")]
        self._plans: list[tuple[list[int], Executable]] = []  # the smallest first

    def find(self, sizes: Sizes) -> Executable | None:
        wanted = [evaluate(size, sizes) for size in self._sizes]
        return next((plan for limits, plan in self._plans if all(map(int.__le__, wanted, limits))), None)

    def add(self, sizes: Sizes, make: Callable[[Sizes], Executable]) -> Executable:
        """Plans ahead of a size that creeps up, as a cache's length does, where the budget allows."""
        roomy = self._roomy(sizes)
        try:
            made = make(roomy)
        except BudgetError:
            if roomy == sizes:
                raise
            made = make(sizes)
        limits = [evaluate(size, made.plan.sizes) for size in self._sizes]
        kept = [
            item
            for item in self._plans
            if not all(map(int.__le__, item[0], limits)) or self._is_far(item[1], made)
        ]
        self._plans = sorted(
            [*kept[1 - _MOST_PLANS :], (limits, made)], key=lambda item: item[1].plan.peak_bytes
        )
        return made

    def _is_far(self, small: Executable, large: Executable) -> bool:
        return _UNION * small.plan.peak_bytes < large.plan.peak_bytes

    def _roomy(self, sizes: Sizes) -> Sizes:
        if not self._plans:
            return sizes
        last = self._plans[-1][1].plan.sizes
        roomy = {
            name: int(size * _HEADROOM)
            if last[name] < size <= last[name] * _CREEP + 1
            else max(size, last[name])
            for name, size in sizes.items()
        }
        covers = all(evaluate(size, sizes) <= evaluate(size, roomy) for size in self._sizes)
        return (
            roomy
            if covers and self._bytes(roomy) <= _UNION * max(self._bytes(sizes), self._bytes(last))
            else sizes
        )

    def _bytes(self, sizes: Sizes) -> int:
        return sum(type_.bytes_at(sizes) for type_ in self._inputs if not type_.is_static)
