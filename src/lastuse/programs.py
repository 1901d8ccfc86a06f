"""Running a parsed program: as a module that Python calls, or once with every count taken."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from lastuse.engines import check_engine, load
from lastuse.engines.linker import Linker
from lastuse.errors import ProgramError, UsageError
from lastuse.ir.nodes import Argument, Function, Program, Var
from lastuse.ir.ownership import Counting, counting
from lastuse.ir.types import FunctionType, TupleType, Type, TypeVariable
from lastuse.passes.counting import count_references
from lastuse.runtime import heap
from lastuse.runtime.calls import enter
from lastuse.runtime.cycles import COLLECTOR, garbage_cycles
from lastuse.runtime.json_text import json_text
from lastuse.runtime.meter import TensorMeter
from lastuse.runtime.turns import TURN


class CompiledProgram(torch.nn.Module):
    """Calls `@main`. `program` is what runs, with its releases; externs that are modules are submodules."""

    def __init__(self, program: Program, engine: str) -> None:
        super().__init__()
        self.program = count_references(program)
        linker = Linker(self.program)
        self._main, self._boundary = load(linker, engine), linker.boundary
        self._type = _signature(self.program.main)
        modules = [
            function for function in program.supplied.values() if isinstance(function, torch.nn.Module)
        ]
        self.externs = torch.nn.ModuleList(modules)

    def forward(self, *args: Any) -> Any:
        return self._boundary.call(self._main, self._type, args)

    def value(self, data: Any) -> Any:
        """Build data such as `{"Cons": [1, {"Nil": []}]}` once, to pass it to many calls."""
        return self._boundary.value(data)


def compile_program(
    program: Program,
    args: Any = None,
    *,
    budget: int | str | None = None,
    dynamic: bool | None = None,
    exact: bool = False,
    freeze: bool = False,
    engine: str = "auto",
    arena: bool = True,
    keep: Sequence[str] = (),
) -> CompiledProgram:
    check_engine(engine)
    _require_main(program)
    if keep:
        raise UsageError("keep names submodules, and a program has none; return the value from @main")
    return CompiledProgram(program, engine)


@dataclass(frozen=True)
class Outcome:
    """`result` is JSON. `cycles` has, for the lines of the refs in a garbage cycle, how many there were."""

    result: str
    stats: dict[str, Any]
    cycles: Counter[tuple[int, ...]]


def run_counted(program: Program, engine: str, collects: bool = True) -> Outcome:
    """Run a `@main` that takes nothing. Without `collects`, garbage cycles are listed and not freed."""
    if _require_main(program).body.params:
        raise ProgramError(
            "@main takes arguments, so it can only be called from Python, with lastuse.compile"
        )
    meter = TensorMeter()
    main = load(Linker(count_references(program), meter, collects), engine)
    with TURN:
        COLLECTOR.collect()
        before = replace(heap.TALLY)
        result = enter(main, [], [0], may_cycle=False)
        text = json_text(result)
        heap.drop(result)
        if collects:
            COLLECTOR.collect()
        cycles = Counter(tuple(sorted({source.line for source in cycle})) for cycle in garbage_cycles())
        return Outcome(text, _stats(before, heap.TALLY, meter), cycles)


def _stats(before: heap.Tally, after: heap.Tally, meter: TensorMeter) -> dict[str, Any]:
    return {
        "peak_tensor_bytes": meter.peak_bytes,
        "objects_allocated": after.allocated - before.allocated,
        "objects_reused": after.reused - before.reused,
        "allocated_by_kind": {
            "cells": after.cells - before.cells,
            "closures": after.closures - before.closures,
            "refs": after.refs - before.refs,
            "tensors": meter.allocated,
        },
        "cycles_collected": after.collected - before.collected,
        "leaked_objects": after.alive - before.alive,
    }


def _require_main(program: Program) -> Function:
    if "main" not in program.functions:
        raise ProgramError("the program has no @main to run; add `def @main() { ... }`")
    return program.main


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
