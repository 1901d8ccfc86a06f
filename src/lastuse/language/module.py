"""A parsed program as a module that Python calls."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from lastuse.devices.cpu import arena
from lastuse.engines import load
from lastuse.engines.linker import Linker
from lastuse.errors import ProgramError, UsageError
from lastuse.ir.nodes import Argument, Function, Program, Var
from lastuse.ir.ownership import Counting, counting, is_released
from lastuse.ir.types import FunctionType, TupleType, Type, TypeVariable
from lastuse.jit.dispatcher import Dispatcher
from lastuse.jit.dropped import Trainable
from lastuse.jit.settings import Settings, example_call
from lastuse.language.stretches import PlannedStretch, can_plan
from lastuse.passes.counting.pipeline import count_references
from lastuse.passes.counting.stretches import cut_stretches
from lastuse.plan.plan import Plan
from lastuse.support.recursion import room_for_nesting


class CompiledProgram(torch.nn.Module):
    """A module that calls `@main`. `program` is what runs; externs that are modules are submodules."""

    def __init__(self, program: Program, settings: Settings, example: tuple[Any, ...] | None) -> None:
        super().__init__()
        self.externs = torch.nn.ModuleList(
            [function for function in program.supplied.values() if isinstance(function, torch.nn.Module)]
        )
        self._trainable = Trainable(self.externs.named_parameters(prefix="externs"))
        self._last: list[Dispatcher] = []
        self._stretches: dict[str, PlannedStretch] = {}
        self.program = count_references(self._with_planned_stretches(program, settings, example))
        linker = Linker(self.program)
        self._main, self._boundary = load(linker, settings.engine), linker.boundary
        self._type = _signature(self.program.main)

    def _with_planned_stretches(
        self, program: Program, settings: Settings, example: tuple[Any, ...] | None
    ) -> Program:
        """A stretch of `@main` that reads only its arguments is planned at once, if there is an example."""
        if is_released(program):
            return program
        has_budget = settings.budget is not None
        with room_for_nesting():
            program, stretches = cut_stretches(program, can_plan, everywhere=has_budget)
        given = dict(zip(program.main.body.params, example or (), strict=False))
        for name, stretch in stretches.items():
            always, inputs = has_budget or stretch.home == "main", stretch.function.body.params
            self._stretches[name] = PlannedStretch(stretch.function, settings, always, self._last)
            if example is not None and stretch.home == "main" and all(var in given for var in inputs):
                self._stretches[name].prepare([given[var] for var in inputs])
        return replace(program, supplied={**program.supplied, **self._stretches})

    def forward(self, *args: Any) -> Any:
        """Call `@main` on these arguments."""
        if torch.is_grad_enabled():
            self._trainable.drop()
        return self._boundary.call(self._main, self._type, args)

    def value(self, data: Any) -> Any:
        """Build data such as `{"Cons": [1, {"Nil": []}]}` once, to pass it to many calls."""
        return self._boundary.value(data)

    @property
    def plan(self) -> Plan | None:
        """The plan of the stretch that was last planned or run."""
        return self._last[0].plan if self._last else None

    @property
    def stats(self) -> arena.Stats:
        """The allocations of this thread's last run of that stretch."""
        return self._last[0].recorder.stats if self._last else arena.Stats()

    def save(self, path: object) -> None:
        """Raise `UsageError`: a program is saved as its text."""
        raise UsageError(
            "a program is saved as its text, which lastuse.parse reads; only models have a file format"
        )

    def profile(self, *args: Any, **kwargs: Any) -> None:
        """Raise `UsageError`: only models can be profiled."""
        raise UsageError("only models can be profiled; `lastuse run --json` counts what a program allocates")

    def release(self) -> None:
        """Give idle arenas back to the system."""
        arena.release()

    def reset(self) -> None:
        """Forget all plans, and release."""
        for stretch in self._stretches.values():
            stretch.dispatcher.reset()
        self.release()


def compile_program(program: Program, args: Any = None, **options: Any) -> CompiledProgram:
    """Make a parsed program callable.

    `options` are those of `lastuse.compile`. All but `engine` apply to each planned stretch.
    """
    settings = Settings.read(**options)
    if settings.keep:
        raise UsageError("keep names submodules, and a program has none; return the value from @main")
    if settings.train:
        raise UsageError(
            "programs run without autograd, so they cannot take train=True; train the externs alone"
        )
    return CompiledProgram(program, settings, None if args is None else example_call(args, None)[0])


def _signature(function: Function) -> FunctionType:
    body = function.body
    if any(counting(param.type) >= Counting.OBJECT for param in function.borrowed.intersection(body.params)):
        raise ProgramError("@main may borrow only tensors")
    result = _type_of(body.results[0] if len(body.results) == 1 else body.results)
    return FunctionType(tuple(param.type for param in body.params), result)


def _type_of(argument: Argument) -> Type:
    if isinstance(argument, tuple):
        return TupleType(tuple(map(_type_of, argument)))
    return argument.type if isinstance(argument, Var) else TypeVariable("_")
