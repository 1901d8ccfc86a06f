"""A plan made ready to run."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch

from lastuse.devices.cpu.arena import Arena, Stats, new_counters, release
from lastuse.engines import build_runner
from lastuse.engines.driver import link, native_runner
from lastuse.engines.pinned import PinnedProducts
from lastuse.internals import no_autocast
from lastuse.ir.cut import find_cut, split
from lastuse.ir.nodes import Op, Program
from lastuse.ir.runner import Runner
from lastuse.jit.frozen import Frozen, Shared
from lastuse.jit.streaming import Streaming
from lastuse.plan.plan import Plan


class StatsRecorder(threading.local):
    """The counters of this thread's last call."""

    counters: Any = None

    @property
    def stats(self) -> Stats:
        """The counters, as users see them."""
        return Stats() if self.counters is None else Stats(*self.counters[1:])


class Executable:
    """A plan with its engine's runner and its arena. `for_ones` says that it is for masks of all ones.

    Of a plan with a cut it runs the forward half, or if it `resumes` the backward one.
    """

    def __init__(self, plan: Plan, engine: str, for_ones: bool, resumes: bool = False) -> None:
        self.plan, self.for_ones, self._engine, self._resumes = plan, for_ones, engine, resumes
        function, first = plan.function, 0
        self.halves = halves = None if find_cut(function.body.ops) is None else split(function)
        if halves:
            function, first = (halves.backward, halves.resumes_at) if resumes else (halves.forward, 0)
        self.program = Program({"main": function})
        self._pinned: tuple[PinnedProducts, Runner] | None = None
        self.arena = Arena(plan.layout, first)
        self.frozen: Frozen | None = None
        self.streaming: Streaming | None = None
        self.keeps_arena = True  # between calls

    @cached_property
    def linked(self) -> object | None:
        """The program as the native driver runs it. None for another engine, or if the driver cannot."""
        return self._link({})

    @cached_property
    def runner(self) -> Runner:
        """The runner that knows of no pinned weights."""
        return native_runner(self.linked) if self.linked else build_runner(self.program, self._engine)

    @cached_property
    def backward(self) -> Executable:
        """The executable of the backward half, for a plan with a cut."""
        half = Executable(self.plan, self._engine, self.for_ones, resumes=True)
        half.streaming, half.keeps_arena = self.streaming, self.keeps_arena
        return half

    def freeze(self, inputs: list[Any], shared: Shared) -> Executable:
        """Run the plan's constant program, if it has one, and count what that makes as resident."""
        if self.plan.constant_program is not None:
            self.frozen, context = Frozen(self.plan.constant_program, shared), self.plan.context
            resident = {**context.resident, "frozen weights": self.frozen.own_bytes(inputs)}
            self.plan = replace(self.plan, context=replace(context, resident=resident))
        return self

    def run(
        self, inputs: list[Any], recorder: StatsRecorder, runner: Runner | None = None
    ) -> tuple[Any, ...]:
        """Run the program, and empty `inputs`. It has its casts and its backward, so torch adds neither."""
        if self.streaming is None:
            return self._run(inputs, recorder, runner)
        with self.streaming.around(inputs, is_backward=self._resumes):
            return self._run(inputs, recorder, runner or self.runner_for(inputs))

    def runner_for(self, inputs: list[Any]) -> Runner:
        """Return a runner that knows where the stored weights among these inputs are pinned."""
        if (known := self._pinned) is None or not known[0].holds_for(inputs):
            products = PinnedProducts(self.program.functions["main"].body, inputs)
            linked = products.parts and self._link(products.parts)
            self._pinned = known = products, native_runner(linked) if linked else self.runner
        return known[1]

    def _link(self, pinned: Mapping[Op, Sequence[int]]) -> object | None:
        return link(self.program.functions["main"], pinned) if self._engine in ("auto", "aot") else None

    def _run(self, inputs: list[Any], recorder: StatsRecorder, runner: Runner | None) -> tuple[Any, ...]:
        counters = new_counters()
        if self.frozen:
            inputs += self.frozen.values(inputs)
        try:
            with torch.no_grad(), no_autocast():
                return self.arena.run(runner or self.runner, inputs, counters)
        finally:
            recorder.counters = counters
            if not self.keeps_arena:
                release()
