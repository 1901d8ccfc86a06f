"""A single run of a program as it is written, with all its objects and tensors counted."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from lastuse.engines import load
from lastuse.engines.linker import Linker
from lastuse.errors import ProgramError
from lastuse.ir.nodes import Program
from lastuse.passes.counting.pipeline import count_references
from lastuse.refcount import heap
from lastuse.refcount.calls import enter
from lastuse.refcount.cycles import COLLECTOR, garbage_cycles
from lastuse.refcount.json_text import json_text
from lastuse.refcount.meter import TensorMeter
from lastuse.refcount.turns import TURN


@dataclass(frozen=True)
class RunReport:
    """The result and the counts of one run.

    `result` is JSON. `cycles` has, for the lines of the refs in a garbage cycle, how many there were.
    """

    result: str
    stats: dict[str, Any]
    cycles: Counter[tuple[int, ...]]


def run_counted(program: Program, engine: str, collects: bool = True) -> RunReport:
    """Run a `@main` that takes nothing. Without `collects`, garbage cycles are listed and not freed."""
    if program.main.body.params:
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
        return RunReport(text, _stats(before, heap.TALLY, meter), cycles)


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
