"""The order of the passes that add reference counting to a program with calls and data structures."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from lastuse.ir.count_checker import check_counts
from lastuse.ir.nodes import Program
from lastuse.ir.ownership import is_released
from lastuse.passes.counting.borrow import borrow
from lastuse.passes.counting.inline import inline
from lastuse.passes.counting.overwrite import overwrite
from lastuse.passes.counting.reuse import reuse
from lastuse.passes.counting.suspects import mark_suspects
from lastuse.passes.release import release
from lastuse.support.recursion import room_for_nesting

STAGES: dict[str, Callable[[Program], Program]] = {
    "suspects": mark_suspects,
    "inline": inline,
    "borrow": borrow,
    "release": lambda program: program.map_functions(lambda function: release(function, program.functions)),
    "reuse": lambda program: program.map_functions(reuse),
    "overwrite": lambda program: program.map_functions(overwrite),
}


def stages(program: Program) -> Iterator[tuple[str, Program]]:
    """Yield each pass's name and the program after it. A program that has its releases is left as it is."""
    finished = is_released(program)
    for name, run in STAGES.items():
        with room_for_nesting():
            program = program if finished else run(program)
        yield name, program


def count_references(program: Program) -> Program:
    """Run all the passes, and check that the resulting counts are exact."""
    *_, (_, counted) = stages(program)
    with room_for_nesting():
        check_counts(counted)
    return counted
